"""Runs seeds until enough processes have died, and prints what happened and each seed that failed."""

import argparse
import os
import pickle
import resource
import selectors
import signal
import sys
import traceback
from collections import Counter
from functools import partial
from time import monotonic

from .outcome import Outcome
from .planted import PLANTED
from .simulate import NAMES, simulate, warm_up

_MOST_CPU_SECONDS = 60
_MOST_BYTES = 3 * 2**30


def main():
    if "PYTHONHASHSEED" not in os.environ:  # or the order of a set of strings would differ from run to run
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", help="run these, and print the end of any trace that fails")
    parser.add_argument("--trace", action="store_true", help="print their whole traces")
    parser.add_argument("--deaths", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="how many seeds run at once")
    parser.add_argument("--only", choices=NAMES, nargs="+", default=(), help="the workloads or faults for every seed")
    parser.add_argument("--replicas", type=int, help="how many processes share the journal, for every seed")
    parser.add_argument("--plant", choices=PLANTED, help="put this fault into the runtime, and stop once it is caught")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first_seed, sys.maxsize)
    counts, began = Counter(), monotonic()

    def is_enough():
        return not options.seeds and (counts["fault: death"] >= options.deaths or (options.plant and counts["failed"]))

    if len(options.seeds) != 1:
        warm_up()
    if options.plant:
        PLANTED[options.plant].plant()
    run = partial(simulate, only=options.only, replicas=options.replicas)
    for outcome in in_forks(run, seeds, options.jobs, is_enough):
        counts.update(outcome.counts, seeds=1, failed=bool(outcome.rule))
        shown = outcome.lines if options.trace else outcome.lines[-40:] if outcome.rule and options.seeds else []
        if outcome.rule or options.seeds:
            print(*shown, outcome.verdict, sep="\n", flush=True)
    for what, count in sorted(counts.items()) if not options.seeds else ():
        print(f"{count:9,} {what}")
    print(f"{counts['failed']} of {counts['seeds']} seeds failed, in {monotonic() - began:.0f} s", flush=True)
    os._exit(bool(counts["failed"]))


def in_forks(run, seeds, jobs, is_enough):
    """The outcome of each seed, as it comes."""
    seeds, running = iter(seeds), selectors.DefaultSelector()
    while True:
        while len(running.get_map()) < jobs and not is_enough() and (seed := next(seeds, None)) is not None:
            reading, writing = os.pipe()
            if not os.fork():
                _run_seed(run, seed, writing)
            os.close(writing)
            running.register(reading, selectors.EVENT_READ, seed)
        if not running.get_map():
            return
        for key, _ in running.select():
            running.unregister(key.fd)
            with os.fdopen(key.fd, "rb") as pipe:
                yield pickle.loads(data) if (data := pipe.read()) else Outcome(key.data, "simulator", "it crashed")
            os.wait()


def _run_seed(run, seed, pipe):
    try:
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)  # for code that spins within one turn
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
        with os.fdopen(pipe, "wb") as file:
            pickle.dump(run(seed), file)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


main()
