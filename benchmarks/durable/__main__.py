"""Durable code: CPU for each step beside DBOS and LangGraph, if installed; memory at rest; and the cost of waking.

Prints JSON to stdout and a table to stderr. The exit status is 1 if a goal is missed. Memory needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.durable import resting
from benchmarks.goals import Goals
from benchmarks.peers import ENVIRONMENT, PEERS, install
from benchmarks.waiting import in_new_process

FRAMEWORKS = {
    "dbos": ["dbos==3.9.0"],
    "langgraph_sqlite": ["langgraph==1.3.6", "langgraph-checkpoint-sqlite==3.2.0"],
}
OURS = ("plain", "idempotent")
AGAINST_DBOS = {"crowd": 0.1, "alone": 0.5}


def run(name):
    if name in OURS:
        command = [sys.executable, "-m", "benchmarks.durable.on_beamtree", name]
    else:
        command = [PEERS / name / "bin" / "python", "-m", f"benchmarks.durable.on_{name}"]
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(subprocess.check_output(command, cwd=folder, env=ENVIRONMENT, timeout=600))


def steps(goals, options):
    runs = {name: [] for name in (*OURS, *FRAMEWORKS) if name in OURS or (PEERS / name).exists()}
    for _ in range(options.rounds):  # they take turns, so that a slow spell hits them all
        for name, figures in runs.items():
            figures.append(run(name))
    costs = {name: {key: median(one[key] for one in each) for key in each[0]} for name, each in runs.items()}
    for name, figures in costs.items():
        goals.note(name, **figures)
    if "dbos" not in costs:
        print("not compared: DBOS is not installed; add --install", file=sys.stderr)
        return
    for name in OURS:
        for shape, limit in AGAINST_DBOS.items():
            key = f"{shape}_step_ms"
            goals.at_most(f"{name} step against DBOS's, {shape}", costs[name][key] / costs["dbos"][key], limit)


def at_rest(goals, options, name, kind):
    with tempfile.TemporaryDirectory() as folder:
        seen = in_new_process(resting.memory, Path(folder), kind, options.count)
        journal = Path(folder, "journal.sqlite3").stat().st_size / 1e6
    goals.note(f"{options.count:,} {name}", before_mb=seen["before_mb"], journal_mb=journal)
    goals.at_most(f"{name}: extra memory, MB", seen["extra_mb"], 30)
    goals.at_most(f"{name}: not as they were left", seen["wrong"], 0)


def sleeping(goals, options):
    at_rest(goals, options, "sleeping workflows", resting.Workflows)


def idle(goals, options):
    at_rest(goals, options, "idle actors", resting.Actors)


def waking(goals, options):
    with tempfile.TemporaryDirectory() as folder:
        short, long = in_new_process(resting.waking, Path(folder), (1000, 10_000), options.rounds)
    goals.note("waking, ms of CPU", steps_1000=short, steps_10000=long)
    goals.at_most("waking 10,000 steps against 1,000", long / short, 10)


def main():
    parts = {"steps": steps, "sleeping": sleeping, "idle": idle, "waking": waking}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.durable", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--count", type=int, default=100_000, help="sleeping workflows, and idle actors")
    parser.add_argument("--install", action="store_true", help=f"first install the frameworks, in {PEERS.name}")
    options, goals = parser.parse_args(), Goals()
    for name in FRAMEWORKS if options.install else ():
        install(name, *FRAMEWORKS[name])
    for name in [options.only] if options.only else parts:
        parts[name](goals, options)
    return goals.finish()


if __name__ == "__main__":
    sys.exit(main())
