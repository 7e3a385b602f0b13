"""The fan-out job on beamtree, the bare SDK, and whichever frameworks are installed.

Prints JSON to stdout and a table to stderr. The exit status is 1 if a goal is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile

from benchmarks.goals import Goals
from benchmarks.peers import ENVIRONMENT, PEERS, install
from tests.support.faultline import Faultline

FRAMEWORKS = {
    "autogen": ["autogen-agentchat==0.7.5", "autogen-ext[openai]==0.7.5"],
    "openai_agents": ["openai-agents==0.28.0"],
    "langgraph": ["langgraph==1.3.6", "langchain==1.7.1", "langchain-openai==1.8.11"],
    "pydantic_ai": ["pydantic-ai-slim[openai]==2.82.0"],
}
STORM = {"rps": 50, "p500": 0.05, "p529": 0.05, "p_reset": 0.03, "p_truncate": 0.02, "p_stall": 0.01}


def run(contender, subagents, *options, **service_options):
    python = PEERS / contender / "bin" / "python" if contender in FRAMEWORKS else sys.executable
    with Faultline(tool_rounds=1, latency=0.1) as service, tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", f"benchmarks.fanout.on_{contender}", service.openai_url, str(subagents), *options]
        environment = ENVIRONMENT | {"OPENAI_BASE_URL": service.openai_url}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
            try:
                process.stdout.readline()
                service.control(reset=True, **service_options)
                return json.loads(process.communicate("\n", timeout=500)[0]) | {"server": service.stats()}
            finally:
                process.kill()


def cost(goals, rounds):
    installed = [name for name in FRAMEWORKS if (PEERS / name).exists()]
    contenders = [("beamtree", 1000), ("beamtree", 10_000), ("floor", 1000), ("bare", 1000), ("bare_tuned", 1000)]
    runs = {each: [] for each in contenders + [(name, 1000) for name in installed]}
    for turn in range(rounds):  # they take turns, so that a slow spell hits them all
        for name, subagents in runs if turn == 0 else contenders:
            figures = run(name, subagents)
            assert figures["right"] == subagents, (name, figures)
            runs[name, subagents].append(figures)
    cpu, memory = (
        {each: statistics.median(one[key] for one in runs[each]) for each in runs} for key in ("cpu_ms_each", "peak_mb")
    )
    for name, subagents in runs:
        goals.note(
            f"{name}, {subagents:,} subagents", cpu_ms_each=cpu[name, subagents], peak_mb=memory[name, subagents]
        )
    ours = cpu["beamtree", 1000]
    goals.at_most("CPU against the bare SDK", ours / cpu["bare", 1000], 0.33)
    if installed:
        goals.at_most("CPU against the best framework", ours / min(cpu[name, 1000] for name in installed), 0.25)
    goals.at_most("peak memory against the bare SDK", memory["beamtree", 1000] / memory["bare", 1000], 1.05)
    goals.at_most("CPU each at 10,000 against 1,000", cpu["beamtree", 10_000] / ours, 1.2)


def against_bare(goals, name, figure, limit, rounds, subagents, *options, **service_options):
    """The median of each round's ratio. The two take turns, so that a slow spell hits both."""
    costs = {"beamtree": [], "bare": []}
    for _ in range(rounds):
        for contender, each in costs.items():
            figures = run(contender, subagents, *options, **service_options)
            assert figures["right"] == subagents, (contender, figures)
            each.append(figures[figure])
    goals.note(f"{name}, CPU ms", **{contender: statistics.median(each) for contender, each in costs.items()})
    ratios = [ours / theirs for ours, theirs in zip(*costs.values(), strict=True)]
    goals.at_most(f"{name}, against the bare SDK", statistics.median(ratios), limit)


def lone(goals, rounds):
    """One run at a time, as a quiet daemon has. A model's chunks come apart, unless a proxy buffers them."""
    against_bare(goals, "a lone run, in one read", "cpu_ms_each", 0.8, rounds, 30, "--rest=0.1")
    against_bare(goals, "a lone run, chunks apart", "cpu_ms_each", 0.8, rounds, 10, "--rest=0.1", chunk_delay=0.02)


def start(goals, rounds):
    against_bare(goals, "start to first answer", "first_answer_cpu_ms", 1.25, rounds, 1)


def storm(goals, rounds):
    for seed in range(1, rounds + 1):
        ours = run("beamtree", 200, "--stream-idle=2", seed=seed, **STORM)
        glue = run("bare", 200, "--glue", seed=seed, **STORM)
        for name, figures in (("beamtree", ours), ("hand-tuned glue", glue)):
            server = {key: figures["server"][key] for key in ("requests", "early_requests", "invalid")}
            goals.note(
                f"{name}, seed {seed}", **{key: figures[key] for key in ("right", "tool_calls", "wall_s")}, **server
            )
        goals.at_most(f"wrong or missing answers, seed {seed}", 200 - ours["right"], 0)
        goals.at_most(f"requests before a Retry-After was over, seed {seed}", ours["server"]["early_requests"], 5)
        goals.at_most(f"wall time against the glue, seed {seed}", ours["wall_s"] / glue["wall_s"], 1.0)


def paced(goals, rounds):
    """The most streams, at up to 50 chunks a second each, that keep the loop's 99th-percentile lag under 100 ms."""
    for name in ("beamtree", "bare"):
        carried, too_many, best = 0, None, {}
        while too_many is None or too_many - carried > max(10, carried // 10):
            streams = max(50, carried * 2) if too_many is None else (carried + too_many) // 2
            figures = run(name, streams, "--ramp=1", "--repeat=5", chunk_delay=0.02, tool_rounds=0, latency=0.0)
            # A reader that falls behind gets several chunks in one read, so lag alone would flatter it.
            if figures["lag_ms"] < 100 and figures["wall_s"] < 1.5 * (1 + 5 * 53 * 0.02):
                carried, best = streams, figures
            else:
                too_many = streams
        load = best["cpu_ms_each"] * carried / 1000 / best["wall_s"]
        goals.note(
            name,
            live_streams=carried,
            lag_ms=best["lag_ms"],
            own_core_used=load,
            server_core_used=best["server"]["cpu_s"] / best["wall_s"],
        )


def install_frameworks():
    for name, requirements in FRAMEWORKS.items():
        install(name, "openai==3.76.1", *requirements)


def main():
    parts = {"lone": lone, "start": start, "cost": cost, "storm": storm, "paced": paced}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fanout", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of; seeds for the storm")
    parser.add_argument("--install", action="store_true", help=f"first install the frameworks, in {PEERS.name}")
    options = parser.parse_args()
    if options.install:
        install_frameworks()
    goals = Goals()
    for name in [options.only] if options.only else parts:
        parts[name](goals, options.rounds)
    return goals.finish()


if __name__ == "__main__":
    sys.exit(main())
