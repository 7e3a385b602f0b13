"""Much data, or damaged data, is the trouble of its own run alone."""

import asyncio
import pickle
import random

import pytest

from runtime.journal import (
    Accept,
    Append,
    Finish,
    Keep,
    Park,
    Put,
    Waiter,
    _batch,
    _pages,
    read_journal,
    relayed_journal,
)
from tests.journal.rig import Place, outcomes, refused, running


@pytest.fixture
def small_pages(monkeypatch):
    for name, value in {"_PAGE_ROWS": 7, "_BATCH_ROWS": 20, "_INLINE_BYTES": 10, "_FETCHED_ALONE_BYTES": 100}.items():
        monkeypatch.setattr(_pages, name, value)
    for module in _pages, _batch:
        monkeypatch.setattr(module, "BATCH_BYTES", 300)
    _pages._cells.cache_clear(), _pages._shared_statement.cache_clear()
    yield
    _pages._cells.cache_clear(), _pages._shared_statement.cache_clear()


async def test_every_read_gives_the_same_in_many_parts_as_in_one(durable, small_pages):
    dice = random.Random(0)

    def text():
        return "".join(dice.choices('a"é\0\ud800\uffff', k=dice.choice([0, 3, 20, 200])))

    runs = {f"r{n}": text() for n in range(23)}
    steps = {
        run: [(task, seq, text()) for task in ("", "a", "é") for seq in range(dice.choice([0, 1, 7, 11]))]
        for run in runs
    }
    values = {f"v{n:02}": text() for n in range(21)}
    waiters = tuple(Waiter(f"k{n}", "role", dice.random() * 2e9, text()) for n in range(16))
    async with running(durable) as rig:
        journal = rig.journal
        await journal.commit(
            None,
            *(Accept(run, "s", request) for run, request in runs.items()),
            *(Append(run, *step) for run in runs for step in steps[run]),
            *(Keep(run, "b", run.encode() * 50) for run in runs),
            *(Put("s", *each) for each in values.items()),
            Park("r0", 0, waiters),
        )
        opened, listed, newest, parked, *entries = await asyncio.gather(
            journal.open_session("s", "me"),
            journal.runs(),
            journal.runs(session="s", unfinished=True, limit=16),
            journal.parked(limit=15),
            *map(journal.entries, runs),
        )
        assert [[(e.task, e.seq, e.data) for e in each] for each in entries] == list(steps.values())
        assert list(opened.values.items()) == list(values.items())
        assert [(run.id, run.request) for run in opened.unfinished] == list(runs.items())
        assert (listed, newest) == (opened.unfinished[::-1], listed[:16])
        assert await asyncio.gather(*map(journal.run, runs)) == opened.unfinished
        assert await asyncio.gather(*(journal.value("s", name) for name in values)) == list(values.values())
        assert await asyncio.gather(*(journal.blob(run, "b") for run in runs)) == [run.encode() * 50 for run in runs]
        assert [Waiter(each.key, each.role, each.since, each.data) for each in parked] == list(waiters[:15])
        of_one_task = await asyncio.gather(*(journal.entries(run, "a") for run in runs))
        assert of_one_task == [[e for e in each if e.task == "a"] for each in entries]
    with read_journal(durable.settings(), durable.folder) as reader:
        assert (await reader.runs(), await reader.values("s")) == (listed, values)
        assert [await reader.entries(run) for run in runs] == entries


async def test_large_reads_and_writes_go_in_bounded_batches_and_let_commits_in_between(place):
    large, sizes, order = "x" * 3_000_000, [], []

    async def send(batch):
        answer = await rig.journal.run_batch(batch)
        sizes.extend(len(pickle.dumps(each)) for each in (batch, answer))
        return answer

    async def small_commits():
        for n in range(3):
            await journal.commit(None, Put("other", "n", str(n)))
        order.append("commits")

    async def noted(read):
        found = await read
        order.append("read")
        return found

    async with running(place, max_size="1GB") as rig, relayed_journal(send) as journal:
        writes = [Accept("r", "s", large + "q"), Finish("r", "ok", large + "a"), Put("s", "v", large + "v")]
        writes += [Append("r", "t", n, large + str(n)) for n in range(4)]
        await asyncio.gather(*(journal.commit(None, write) for write in writes))
        entries, run, value, _ = await asyncio.gather(
            noted(journal.entries("r")), journal.run("r"), journal.value("s", "v"), small_commits()
        )
    texts = [*(entry.data for entry in entries), run.request, run.result, value]
    assert [text.removeprefix(large) for text in texts] == list("0123qav")
    assert max(sizes) < 2 * _batch.BATCH_BYTES
    assert order == ["commits", "read"]


@pytest.mark.parametrize("length", [1, 5000, 100_000])
async def test_text_that_is_not_utf_8_fails_only_the_reads_of_its_own_run(folder, length):
    async with running(folder) as rig:
        journal = rig.journal
        for run in "bad", "good":
            await journal.commit(None, Accept(run, "s", "\ufffd"), Append(run, "t", 0, "é"), Put(run, "v", "1"))
        damage = f"CAST(x'{'ff' * length}' AS TEXT)"
        rig.sql(f"UPDATE entries SET data = {damage} WHERE run = 'bad'")
        rig.sql(f"UPDATE runs SET request = {damage} WHERE id = 'bad'")
        rig.sql(f"UPDATE session_values SET value = x'{'ff' * length}' WHERE session = 'bad'")
        kinds = journal.entries, journal.run, journal.values, lambda name: journal.open_session(name, "me")
        reads = [read(name) for read in kinds for name in ("bad", "good")]
        assert await outcomes([*reads, journal.commit(None, Put("s", "x", "1"))]) == ["unreadable", None] * 4 + [None]
        assert await journal.owner("bad") is None
        assert [run.request for run in (await journal.open_session("s", "me")).unfinished] == ["", "\ufffd"]
        assert rig.describe()["trouble"] is None
    with read_journal(folder.settings(), folder.folder) as reader:
        assert [run.id for run in await reader.runs()] == ["good", "bad"]
        with refused("unreadable", "run 'bad'.*not UTF-8"):
            await reader.entries("bad")


@pytest.mark.parametrize("sessions", [1, 3000])
async def test_parked_runs_add_nothing_to_the_work_for_others(sessions):
    async def instructions():
        counted = []
        store.db._connection.set_progress_handler(lambda: counted.append(1), 1)
        await journal.orphans("me")
        lease = (await journal.open_session("s0", "me")).lease
        await asyncio.gather(journal.renew("me"), journal.parked(key="k0", session="s0"), journal.parked(run="0"))
        await journal.release(lease)
        store.retention.due = True
        store.sweep()
        store.db._connection.set_progress_handler(None, 1)
        return len(counted)

    async def park(numbers):
        for n in numbers:
            journal.commit(None, Accept(str(n), f"s{n % sessions}", ""))
            last = journal.commit(None, Park(str(n), None, (Waiter(f"k{n}", "role", 1.0, ""),)))
        await last

    now = [1e9]
    async with running(Place(None), now=lambda: now[0], threaded=False) as rig:
        journal, store = rig.journal, rig.journal._store
        await park([0])
        with_one = await instructions()
        await park(range(1, 3000))
        now[0] += 1e8  # so that every session is old enough for retention
        assert await instructions() < with_one * 1.5
