"""`--upkeep`: what PostgreSQL does for a large cluster besides its runs' commits, in ms of its CPU for each time.

The rows of the replicas, sessions and runs are made up. The operations on them are the journal's own.
"""

from __future__ import annotations

import asyncio
import json
import os
import time

import psycopg

from runtime._runtime import HostedRuntime
from runtime.config import Config
from tests.support.postgres import postgres_server
from tests.support.ray import family_of, stat_of

WORKERS = 90
SESSIONS = 100_000
ROUNDS = 30


def fill(database: str) -> None:
    facts = json.dumps({"name": "worker", "host": "host", "pid": 1, "started_at": 0})
    later, each = time.time() + 3600, f"FROM generate_series(0, {SESSIONS - 1}) AS i"
    with psycopg.connect(database, autocommit=True, options="-c search_path=beamtree") as db:
        db.execute(f"INSERT INTO replicas SELECT 'w' || i, {later}, %s {each} WHERE i < {WORKERS}", [facts])
        db.execute(
            f"""INSERT INTO sessions (session, owner, epoch, expires_at, last_used_at)
            SELECT 's' || i, 'w' || mod(i, {WORKERS}), 1, {later}, {later} {each}"""
        )
        db.execute(
            f"""INSERT INTO runs (id, session, status, accepted_at, request)
            SELECT 'r' || i, 's' || i, 'running', {later}, '{{}}' {each}"""
        )
        db.execute("VACUUM ANALYZE")


def cpu_ms(server: int) -> float:
    return (
        sum(int(ticks) for pid in family_of(server) for ticks in stat_of(pid)[11:15]) * 1e3 / os.sysconf("SC_CLK_TCK")
    )


async def measure(database: str, server: int) -> dict[str, float]:
    async with HostedRuntime(Config(journal={"url": database, "lease": 3600}), resume=False) as runtime:
        await asyncio.to_thread(fill, database)
        journal, own = runtime.tree.services.journal, runtime.tree.services.replicas.own
        operations = {
            "heartbeat": lambda: journal.heartbeat(own.name, own.model_dump_json(exclude_defaults=True)),
            "renewal": lambda: journal.renew("w0"),
            "own_runs": lambda: journal.owned("w0"),
            "due_runs": lambda: journal.due("w0", time.time()),
            "orphans": lambda: journal.orphans(own.name),
        }
        figures = {}
        for name, operation in operations.items():
            before = cpu_ms(server)
            for _ in range(ROUNDS):
                await operation()
            figures[name] = round((cpu_ms(server) - before) / ROUNDS, 1)
        return figures


def report_upkeep() -> int:
    with postgres_server() as postgres:
        figures = asyncio.run(measure(postgres.new_database(), postgres.pid))
    print(json.dumps({"workers": WORKERS, "sessions": SESSIONS, "cpu_ms": figures}, indent=2))
    return 0
