"""A lead agent answers "how did X change between two periods?" over a SQLite archive, and cites its sources.

It delegates the digging to a query agent, and the comparison to an analyst that has no tools. Rows stay in the query
agent's context: the lead sees only summaries. The local model is poor with tools, and tends to invent an answer; the
program then says that the archive was never read.

python examples/archive_research.py [PROVIDER/MODEL ["QUESTION"]]      # the local model by default
"""

import asyncio
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from runtime import Role, Runtime, tool

QUESTION = "How did the causes of incidents change between 2023 and 2025?"
MAX_ROWS = 100
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}

INCIDENTS = [  # invented
    ("2023-02-11", "deploy", 95, "A release went out with no canary and broke checkout."),
    ("2023-05-03", "deploy", 140, "A migration locked the orders table during a release."),
    ("2023-08-19", "capacity", 60, "The queue's disk filled up during a sale."),
    ("2023-11-27", "deploy", 75, "A config change reached every region at once."),
    ("2025-01-14", "provider", 35, "The payment provider timed out, and retries made it worse."),
    ("2025-04-22", "provider", 20, "The model provider rate-limited support replies."),
    ("2025-09-08", "deploy", 10, "A canary caught a bad release, which rolled back by itself."),
]


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.was_read = False
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(
                "CREATE TABLE incidents (id INTEGER PRIMARY KEY, day TEXT, cause TEXT, minutes INT, report TEXT)"
            )
            db.executemany("INSERT INTO incidents VALUES (NULL, ?, ?, ?, ?)", INCIDENTS)

    @tool(idempotent=True)
    def schema(self) -> list[dict]:
        """The archive's tables and columns."""
        return self._select("SELECT sql FROM sqlite_master")

    @tool(idempotent=True)
    def query(self, sql: str) -> list[dict]:
        """Run one read-only SELECT. At most 100 rows come back."""
        return self._select(sql)

    @tool(idempotent=True)
    def search(self, words: str) -> list[dict]:
        """The incidents whose report holds this text."""
        return self._select("SELECT * FROM incidents WHERE instr(lower(report), lower(?))", words)

    def _select(self, sql: str, *parameters: str) -> list[dict]:
        """The SQL is a model's, so SQLite itself is told to allow only reading, for at most five seconds."""
        self.was_read = True
        deadline = time.monotonic() + 5
        with closing(sqlite3.connect(self.path)) as db:
            db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
            db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(sql, parameters).fetchmany(MAX_ROWS)]


def roles(archive: Archive) -> dict[str, Role]:
    return {
        "lead": Role(
            prompt="Have each period looked up in parallel, then have the findings compared. In your answer, cite "
            "every claim with the incidents behind it, as [#id].",
            can_delegate=True,
            delegates=["query", "analysis"],
            level=10,
        ),
        "query": Role(
            description="Looks things up in the incident archive.",
            prompt="Read the schema, then query the archive. Report figures, each with its incidents as [#id].",
            tools=[archive.schema, archive.query, archive.search],
            cacheable=True,
        ),
        "analysis": Role(
            description="Compares the findings that it is given. It cannot see the archive.",
            prompt="Say what changed, and by how much. Keep each [#id] with its claim.",
            tools=[],
        ),
    }


async def main(model=None, question=QUESTION):
    with tempfile.TemporaryDirectory() as folder:
        archive = Archive(Path(folder, "archive.db"))
        async with Runtime(model=model, roles=roles(archive)) as rt:
            run = await rt.submit(question, role="lead")
            async for event in run.events(["agent_started"]):
                print(f"{'  ' * event.depth}{event.data['role']}: {event.data['task'][:80]!r}", file=sys.stderr)
            result = await run.result()
    print(result.output or f"No answer: {result.error.message}", flush=True)
    for warning in result.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if result.output and not archive.was_read:
        print("Warning: no agent read the archive, so this answer is invented; try a larger model", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:3]))
