"""How long searches of many runs take, and how long another session's commits wait meanwhile.

python -m benchmarks.search 100000 [POSTGRES_URL]     # the database must be empty
"""

from __future__ import annotations

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from registry import Registry
from runtime import Result
from runtime.journal import Accept, Add, Finish, Journal, JournalSettings, Write, open_journal
from runtime.model import Failure
from runtime.sessions import Filters, RunRequest, find_runs
from supervisors import supervise

WORDS = "Please look into the customer's order, and tell them when it will arrive. "
SEARCHES = {  # only the oldest run passes those that are rare
    "no filter": (Filters(), 50),
    "a common role": (Filters(role="clerk"), 50),
    "a rare role": (Filters(role="auditor"), 1),
    "a rare error": (Filters(error="quota"), 1),
    "a rare account": (Filters(account="rare"), 1),
    "a rare status": (Filters(status="failed"), 1),
    "a time with no runs": (Filters(until="1d"), 0),
    "a rare text": (Filters(text="NEEDLE"), 1),
    "a rare text, not ASCII": (Filters(text="ÉTÉ"), 1),
    "a key of every result": (Filters(text="usage"), 0),
    "a rare text in a large account": (Filters(text="needle", account="large"), 0),
    "a rare text in a large session": (Filters(text="needle", session="large"), 0),
}


def run(n: int) -> list[Write]:
    id, session = f"r{n}", "large" if n % 2 else f"s{n}"
    role, account, task = ("clerk", "large", WORDS * 3) if n else ("auditor", "rare", "A needle, en été.")
    request = RunRequest(task=task, role=role, account=account)
    error = None if n else Failure(kind="quota", message="out of credit")
    result = Result(id=id, session=session, status="failed" if error else "completed", output=WORDS * 4, error=error)
    return [
        Accept(id, session, request.to_json(), account=account, target=request.target),
        Finish(id, result.status, result.model_dump_json(), error.kind if error else None),
    ]


async def slowest_commit(journal: Journal, work: asyncio.Future[object]) -> str:
    """Also in this process's CPU time, which a busy machine does not stretch."""
    waits = []
    while not work.done():
        asked, cpu = time.monotonic(), time.process_time()
        await journal.commit(None, Add("other", "commits", 1))
        waits.append((time.monotonic() - asked, time.process_time() - cpu))
    seconds, cpu = map(max, zip(*waits, strict=True))
    return f"the slowest commit {seconds * 1e3:.0f} ms, {cpu * 1e3:.0f} of CPU"


async def measure(runs: int, folder: Path, url: str | None) -> None:
    registry = Registry()
    opening = open_journal(JournalSettings(url=url), folder, registry)
    async with opening as journal, supervise(journal.child_spec(), registry):
        for first in range(0, runs, 1000):
            await journal.commit(None, *(write for n in range(first, min(first + 1000, runs)) for write in run(n)))
        idle = await slowest_commit(journal, asyncio.ensure_future(asyncio.sleep(1)))
        print(f"{'no search':<32} {'':>8}     {idle}")
        for name, (filters, expected) in SEARCHES.items():
            began, cpu = time.monotonic(), time.process_time()
            matches, _ = await find_runs(journal, filters, 50, None, time.time(), None)
            took, cpu = time.monotonic() - began, time.process_time() - cpu
            assert len(matches) == expected, name
            again = asyncio.ensure_future(find_runs(journal, filters, 50, None, time.time(), None))
            slowest = await slowest_commit(journal, again)
            print(f"{name:<32} {took * 1e3:>8.0f} ms, {cpu * 1e3:.0f} of CPU; {slowest}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(measure(int(sys.argv[1]), Path(temporary), sys.argv[2] if sys.argv[2:] else None))
