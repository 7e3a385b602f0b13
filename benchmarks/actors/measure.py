"""What the Python peers share: options, timers, and a report in the form that on_beam.exs prints. Linux only."""

import argparse
import contextlib
import gc
import json
import os
import platform
import statistics
import time
from collections import defaultdict
from pathlib import Path

RING_SIZE = 1000


def rss():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Bench:
    def __init__(self, peer):
        parser = argparse.ArgumentParser(description=f"The actor workloads on {peer}.")
        parser.add_argument("--quick", action="store_true", help="one round, with fewer messages")
        parser.add_argument("--actors", type=int, default=10_000, help="idle actors to spawn")
        args = parser.parse_args()
        self.peer, self.actors = peer, args.actors
        self.rounds = range(1 if args.quick else 3)
        self.messages = 20_000 if args.quick else 50_000
        self.samples = defaultdict(list)

    @contextlib.contextmanager
    def timed(self, name, operations):
        began = time.process_time()
        yield
        self.samples[name].append((time.process_time() - began) / operations * (1e3 if name.endswith("ms") else 1e6))

    @contextlib.contextmanager
    def spawning(self):
        before = rss()
        with self.timed("spawn_cpu_us", self.actors):
            yield
        # Later rounds reuse freed memory, so only the first one counts.
        self.samples.setdefault("rss_bytes_per_actor", [(rss() - before) / self.actors])

    def report(self):
        medians = {name: round(statistics.median(values), 3) for name, values in self.samples.items()}
        runtime = f"CPython {platform.python_version()}"
        print(json.dumps({"peer": self.peer, "runtime": runtime, "actors": self.actors, **medians}))
