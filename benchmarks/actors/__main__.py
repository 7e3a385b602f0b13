"""Run the actor workloads on beamtree, plain asyncio, pykka and (if `elixir` is installed) BEAM.

Prints JSON to stdout and a table to stderr. The exit status is 1 if a goal is missed.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PEERS = ("beamtree", "asyncio", "beam", "pykka")
# label, measure, and the goal as the most that beamtree may take relative to a peer
ROWS = (
    ("call, µs", "call_cpu_us", "asyncio", 0.7),
    ("call, µs", "call_cpu_us", "beam", 2.0),
    ("cast, µs", "cast_cpu_us", "asyncio", 1.0),
    ("ring hop, µs", "ring_cpu_us", "asyncio", None),
    ("idle actor, bytes", "rss_bytes_per_actor", "beam", 0.75),
    ("spawn, µs", "spawn_cpu_us", "beam", 3.0),
    ("spawn with init, µs", "spawn_init_cpu_us", "beam", 3.0),
    ("crash to answer, µs", "restart_cpu_us", "beam", 3.0),
    ("stop 10,000, ms", "stop_all_cpu_ms", "beam", 0.5),
)


def run(peer, quick):
    command = [sys.executable, "-m", f"benchmarks.actors.on_{peer}"]
    if peer == "beam":
        command = ["elixir", "--erl", "+S 1 +P 2000000", HERE / "on_beam.exs"]
    done = subprocess.run(command + ["--quick"] * quick, cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def medians(runs):
    measures = [measure for _, measure, _, _ in ROWS if runs[0].get(measure) is not None]
    return {"runtime": runs[0]["runtime"]} | {name: statistics.median(run[name] for run in runs) for name in measures}


def goals(results):
    for _, measure, peer, limit in ROWS:
        if peer in results:
            ratio = results["beamtree"][measure] / results[peer][measure.replace("_init", "")]  # BEAM always runs one.
            met = None if limit is None else ratio <= limit
            yield f"{measure} against {peer}", {"ratio": round(ratio, 3), "limit": limit, "met": met}


def table(results, judged):
    yield f"{'CPU or memory':<22}" + "".join(f"{peer:>11}" for peer in results) + "   ratio"
    for label, measure, peer, limit in ROWS:
        cells = (f"{result[measure]:>11,.1f}" if measure in result else " " * 11 for result in results.values())
        verdict = f"not judged: {peer} did not run"
        if goal := judged.get(f"{measure} against {peer}"):
            verdict = f"{goal['ratio']:.2f} x {peer}"
            verdict += f" (goal {limit}: {'met' if goal['met'] else 'MISSED'})" if limit else ""
        yield f"{label:<22}{''.join(cells)}   {verdict}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.actors", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round of each workload")
    parser.add_argument("--without", action="append", default=[], choices=PEERS[1:], help="leave a peer out")
    args = parser.parse_args()
    peers = [peer for peer in PEERS if peer not in args.without and (peer != "beam" or shutil.which("elixir"))]
    runs = {peer: [] for peer in peers}
    for turn in range(1 if args.quick else 7):  # The peers take turns, so that a slow spell hits them all.
        for peer in peers:
            if peer != "pykka" or turn == 0:
                runs[peer].append(run(peer, args.quick))
    results = {peer: medians(runs[peer]) for peer in peers}
    judged = dict(goals(results))
    print(json.dumps({"peers": results, "goals": judged}))
    print("\n".join(table(results, judged)), file=sys.stderr)
    return 1 if any(goal["met"] is False for goal in judged.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
