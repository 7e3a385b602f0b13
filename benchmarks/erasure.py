"""How long scrubbing a journal takes, and how long another session's commits wait meanwhile.

python -m benchmarks.erasure 14 100 900     # the journal's sizes, in MB
"""

from __future__ import annotations

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from registry import Registry
from runtime.journal import Accept, Add, Append, EraseRuns, Journal, JournalSettings, open_journal
from supervisors import supervise


async def fill(journal: Journal, megabytes: int) -> None:
    for session in range(megabytes // 2):
        runs = [f"r{session}-{n}" for n in range(100)]
        entries = (Append(run, "0", seq, "x" * 1750) for run in runs for seq in range(10))
        await journal.commit(None, *(Accept(run, f"s{session}", "{}") for run in runs), *entries)


async def measure(megabytes: int, folder: Path) -> None:
    registry = Registry()
    opening = open_journal(JournalSettings(max_size=4 * 10**9), folder, registry)
    async with opening as journal, supervise(journal.child_spec(), registry):
        await fill(journal, megabytes)
        await journal.commit(None, EraseRuns(("r0-0",)))
        size = (folder / "journal.sqlite3").stat().st_size
        began, waits = time.monotonic(), list[float]()
        scrubbing = asyncio.ensure_future(journal.scrub())
        while not scrubbing.done():
            asked = time.monotonic()
            await journal.commit(None, Add("other", "commits", 1))
            waits.append(time.monotonic() - asked)
        await scrubbing
        took = time.monotonic() - began
        assert await journal.value("other", "commits") == str(len(waits))
    print(f"{size / 1e6:.0f} MB: {took:.1f} s; {len(waits):,} commits meanwhile, the slowest {max(waits):.2f} s")


if __name__ == "__main__":
    for size in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(int(size), Path(folder)))
