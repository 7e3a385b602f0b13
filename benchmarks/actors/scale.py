"""Memory and collector pauses as the number of actors grows, and memory under a producer that outruns its consumer.

Prints JSON. A million actors need about 2.5 GB. The exit status is 1 if memory is not linear, or not flat.
"""

import argparse
import asyncio
import gc
import json
import sys
import time

from actors import Actor
from benchmarks.actors.measure import rss
from benchmarks.actors.on_beamtree import Counter, populate, supervisor
from registry import Key, Registry
from supervisors import ChildSpec, start_child

SLOWDOWN = 100
PAYLOAD = 1000


def cpu_ms(action):
    began = time.process_time()
    action()
    return round((time.process_time() - began) * 1e3, 1)


async def crowd(actors):
    registry, stages, done = Registry(), [], 0
    async with supervisor(registry) as root:
        before = rss()
        for size in (actors // 10, actors // 2, actors):
            began = time.process_time()
            await populate(root, range(done, size))
            spawn_us, done = (time.process_time() - began) / (size - done) * 1e6, size
            stages.append(
                {
                    "actors": size,
                    "bytes_per_actor": round((rss() - before) / size),
                    "spawn_cpu_us": round(spawn_us, 1),
                    "full_collection_ms": cpu_ms(gc.collect),
                }
            )
        gc.freeze()
        frozen = cpu_ms(gc.collect)
        gc.unfreeze()
        assert await registry.via(Key("session", "worker", actors - 1), Counter).call(Counter.get) == 0
        began = time.process_time()
        await root.stop(timeout=None)
        stop_s = round(time.process_time() - began, 1)
    linear = stages[-1]["bytes_per_actor"] <= 1.15 * stages[0]["bytes_per_actor"]
    return {"stages": stages, "full_collection_after_freeze_ms": frozen, "stop_cpu_s": stop_s, "linear": linear}


class Consumer(Actor):
    async def consume(self, payload, seconds):
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass


async def produce(consumer, messages, seconds):
    for _ in range(messages):
        await consumer.cast(Consumer.consume, bytes(PAYLOAD), seconds)


async def flood(messages):
    async with supervisor() as root:
        consumer = await start_child(root, ChildSpec(Consumer, Key("session", "consumer")))
        began = time.process_time()
        await produce(consumer, 1000, 0)  # They all fit, so this is the producer's own pace.
        seconds = SLOWDOWN * (time.process_time() - began) / 1000
        sizes = []
        for _ in range(10):
            await produce(consumer, messages // 10, seconds)
            sizes.append(rss())
    growth, sent = max(sizes) - sizes[0], messages * PAYLOAD
    return {"bytes_sent": sent, "rss_growth_bytes": growth, "flat": growth < sent / 100}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.actors.scale", description=__doc__)
    parser.add_argument("--actors", type=int, default=1_000_000)
    parser.add_argument("--messages", type=int, default=100_000)
    args = parser.parse_args()
    producer = asyncio.run(flood(args.messages))  # First, while there is no freed memory to hide growth in.
    population = asyncio.run(crowd(args.actors))
    print(json.dumps({"population": population, "fast_producer": producer}))
    return 0 if population["linear"] and producer["flat"] else 1


if __name__ == "__main__":
    sys.exit(main())
