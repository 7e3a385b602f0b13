"""Runs seeds until enough processes have died, and prints what happened and each seed that failed."""

import argparse
import gc
import itertools
import multiprocessing
import sys
import time
from collections import Counter

from .simulate import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--deaths", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1, help="how many seeds run at once")
    parser.add_argument("--trace", action="store_true", help="run the first seed alone, and print all that happens")
    arguments = parser.parse_args()
    gc.freeze()
    if arguments.trace:
        outcome = simulate(arguments.seed)
        print(outcome.report(last=0) if outcome.rule else "\n".join(outcome.lines))
        print(f"digest {outcome.digest}")
        return bool(outcome.rule)

    counts, failures, began = Counter(), 0, time.monotonic()
    seeds = range(arguments.seed, arguments.seed + arguments.deaths)  # each has several deaths
    with multiprocessing.Pool(arguments.jobs, _warm_up) as pool:
        for outcome in itertools.takewhile(lambda _: counts["fault: death"] < arguments.deaths, pool.imap(_run, seeds)):
            counts.update(outcome.counts, seeds=1)
            if outcome.rule:
                failures += 1
                print(f"seed {outcome.seed} broke {outcome.rule}: {outcome.why:.300}", flush=True)
    for what, count in sorted(counts.items()):
        print(f"{count:9,} {what}")
    print(f"{failures} seeds failed, in {time.monotonic() - began:.0f} s")
    return bool(failures)


def _warm_up():
    simulate(0)
    gc.freeze()  # what it has imported and cached need not be looked at again


def _run(seed):
    outcome = simulate(seed)
    outcome.lines.clear()
    return outcome


if __name__ == "__main__":
    sys.exit(main())
