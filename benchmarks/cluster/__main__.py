"""Throughput with one and two workers, and CPU per run against the single process. Linux only.

    python -m benchmarks.cluster            # JSON on stdout, a table on stderr
    python -m benchmarks.cluster --failover # how long runs wait when one of two heads is killed, or paused
    python -m benchmarks.cluster --upkeep   # what heartbeats and renewals cost PostgreSQL at 100,000 sessions

A run is two streamed requests and a tool call. Each arrangement is a real `serve`, driven through its socket. Its CPU
is that of all its processes, Ray's and PostgreSQL's included; the client and the fake service are not counted, though
they compete for the cores. It moves itself into a network namespace with no way out.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from benchmarks.cluster.failover import FAULTS, report_failovers
from benchmarks.cluster.upkeep import report_upkeep
from runtime.control import Client
from runtime.control import operations as ops
from tests.support.cli import Project
from tests.support.faultline import Faultline, answer
from tests.support.postgres import PostgresServer, postgres_server
from tests.support.ray import ISOLATED, family_of, is_isolated, stat_of

MOST_RATIO = 1.5
WAITING = 1000
TOOL = 'async def lookup() -> str:\n    """Look it up."""\n    return "found"\n'


class Processes:
    """A daemon's processes, by the part that they play."""

    def __init__(self, head: int, workers: list[int], database: int | None) -> None:
        self._head, self._workers, self._database = head, workers, database

    def _parts(self) -> dict[int, str]:
        parts = dict.fromkeys(family_of(self._head), "ray") | dict.fromkeys(self._workers, "workers")
        return parts | {self._head: "head"} | dict.fromkeys(family_of(self._database) if self._database else (), "db")

    def cpu_seconds(self) -> Counter[str]:
        seconds: Counter[str] = Counter()
        for pid, part in self._parts().items():
            seconds[part] += sum(map(int, stat_of(pid)[11:15])) / os.sysconf("SC_CLK_TCK")
        return seconds

    def resident_bytes(self) -> Counter[str]:
        size: Counter[str] = Counter()
        for pid, part in self._parts().items():
            size[part] += sum(map(int, stat_of(pid)[21:22])) * os.sysconf("SC_PAGE_SIZE")
        return size


async def drive(client: Client, runs: int, concurrency: int, chunks: int) -> None:
    tasks = (uuid.uuid4().hex for _ in range(runs))

    async def user() -> None:
        for task in tasks:
            await client.perform(ops.Submit(task, role="clerk", id=task))
            result = await client.perform(ops.Wait(task))
            assert result["output"] == answer(task, chunks), result

    await asyncio.gather(*(user() for _ in range(concurrency)))


def transactions(database: str | None) -> int:
    """How many have written to PostgreSQL so far."""
    if database is None:
        return 0
    import psycopg

    with psycopg.connect(database) as connection:
        return connection.execute("SELECT txid_current()").fetchone()[0]


async def measure(
    client: Client, processes: Processes, service: Faultline, database: str | None, args: argparse.Namespace
) -> dict:
    await drive(client, 20, 20, args.chunks)
    memory = await measure_memory(client, processes, service) if args.memory else {}
    rounds, written = [], transactions(database)
    for _ in range(args.rounds):
        before, began = processes.cpu_seconds(), time.perf_counter()
        await drive(client, args.runs, args.concurrency, args.chunks)
        rounds.append((time.perf_counter() - began, processes.cpu_seconds() - before))
    spent = sorted((cpu for _, cpu in rounds), key=Counter.total)[len(rounds) // 2]
    return {
        "runs_per_s": round(args.runs / statistics.median(seconds for seconds, _ in rounds), 1),
        "cpu_ms_per_run": round(spent.total() / args.runs * 1e3, 2),
        "cpu_ms_per_run_by_part": {part: round(seconds / args.runs * 1e3, 2) for part, seconds in spent.items()},
        "transactions_per_run": database and round((transactions(database) - written) / args.runs / args.rounds, 1),
        **memory,
    }


async def measure_memory(client: Client, processes: Processes, service: Faultline) -> dict:
    """With many agents waiting for their model's first byte."""
    before, ids = processes.resident_bytes(), [f"waiting-{n}" for n in range(WAITING)]
    service.control(latency=600)
    await asyncio.gather(*(client.perform(ops.Submit(id, role="clerk", id=id)) for id in ids))
    waits = asyncio.gather(*(client.perform(ops.Wait(id)) for id in ids))
    async with asyncio.timeout(120):
        while service.stats()["in_flight"] < WAITING:
            await asyncio.sleep(0.2)
    grown = processes.resident_bytes() - before
    await asyncio.gather(waits, *(client.perform(ops.Cancel(id)) for id in ids))
    service.control(latency=0)
    return {
        "resident_mb": {part: round(size / 1e6) for part, size in before.items()},
        "kb_per_waiting_agent": {part: round(size / WAITING / 1e3, 1) for part, size in grown.items()},
    }


async def arrangement(workers: int, postgres: PostgresServer | None, args: argparse.Namespace) -> dict:
    with (
        tempfile.TemporaryDirectory() as folder,
        Faultline(tool_rounds=1, chunks=args.chunks, chunk_delay=args.chunk_delay, lifetime=3600) as service,
    ):
        project = Project(Path(folder))
        project.write("desk.py", TOOL)
        database = postgres and postgres.new_database()
        journal = f"[journal]\nurl = {json.dumps(database)}" if database else ""
        project.configure(service, f'[roles.clerk]\ntools = ["desk:lookup"]\n{journal}', max_concurrent=WAITING)
        with project.daemon("serve", *(["--workers", workers] if workers else [])) as daemon:
            async with Client(project.state_dir) as client:
                members = (await client.perform(ops.Dump(role="_worker")))["actors"]
                processes = Processes(daemon.popen.pid, [row["pid"] for row in members], postgres and postgres.pid)
                figures = await measure(client, processes, service, database, args)
            daemon.popen.terminate()
            daemon.wait()
    return {"workers": workers, **figures}


def table(rows: list[dict]) -> str:
    lines = [f"{'':<15}{'runs/s':>8}{'CPU ms/run':>12}{'ratio':>7}  of which"]
    for row in rows:
        name = f"--workers {row['workers']}" if row["workers"] else "single process"
        parts = ", ".join(f"{part} {ms}" for part, ms in row["cpu_ms_per_run_by_part"].items())
        lines.append(f"{name:<15}{row['runs_per_s']:>8}{row['cpu_ms_per_run']:>12}{row['cpu_ratio']:>7}  {parts}")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=2000, help="in each round")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--concurrency", type=int, default=400, help="runs at once")
    parser.add_argument("--chunks", type=int, default=50, help="in each answer")
    parser.add_argument("--chunk-delay", type=float, default=0.0, help="seconds between chunks; 0 sends all at once")
    parser.add_argument("--postgres", action="store_true", help="keep the journal in PostgreSQL")
    parser.add_argument("--memory", action="store_true", help=f"first measure it, with {WAITING} agents waiting")
    parser.add_argument("--failover", nargs="*", choices=FAULTS, help="only measure the pause after these; or all")
    parser.add_argument("--upkeep", action="store_true", help="only measure that")
    args = parser.parse_args()
    if not is_isolated():
        os.execv(ISOLATED, [ISOLATED, *sys.orig_argv])
    os.environ["RAY_USE_UVLOOP"] = "0"  # or, where it is installed, workers would get a faster loop than `serve` has
    if args.upkeep:
        return report_upkeep()
    if args.failover is not None:
        return report_failovers(args.failover or list(FAULTS))
    with postgres_server() if args.postgres else nullcontext() as postgres:
        rows = [asyncio.run(arrangement(workers, postgres, args)) for workers in (0, 1, 2)]
    for row in rows:
        row["cpu_ratio"] = round(row["cpu_ms_per_run"] / rows[0]["cpu_ms_per_run"], 2)
    print(table(rows), file=sys.stderr)
    print(json.dumps({**vars(args), "cores": os.cpu_count(), "most_cpu_ratio": MOST_RATIO, "results": rows}, indent=2))
    return int(any(row["cpu_ratio"] > MOST_RATIO for row in rows))


if __name__ == "__main__":
    sys.exit(main())
