"""Runs every benchmark in turn, beside whichever peers are installed. Run it on an otherwise idle machine.

Tables go to stderr, and a line of JSON for each benchmark to stdout. The exit status is 1 if any goal is missed.
"""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

from tests.support.postgres import server_programs

ROOT = Path(__file__).parents[1]
QUICK = [
    "actors",
    "actors.scale",
    "fanout",
    "scaling",
    "dump",
    "overload",
    "waiting",
    "durable",
    "isolated",
    "endpoint",
    "cluster",
    "replicas.latency",
]
LONG = ["chaos", "replicas", "soak"]


def has_postgres():
    return importlib.util.find_spec("psycopg") is not None and server_programs() is not None


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--long", action="store_true", help="add the 200 kills, the replicas' faults and the 20-minute soak"
    )
    missed = []
    for name in QUICK + LONG * parser.parse_args().long:
        print(f"\n== {name}", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if name == "cluster" and importlib.util.find_spec("ray") is None:
            print("not run: Ray is not installed", file=sys.stderr)
            continue
        if name.startswith("replicas") and not has_postgres():
            print("not run: psycopg or PostgreSQL's server is not installed", file=sys.stderr)
            continue
        if subprocess.run(command, cwd=ROOT).returncode:
            missed.append(name)
    return f"\nMissed a goal: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
