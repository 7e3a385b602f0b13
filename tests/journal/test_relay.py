"""Several clients share one journal through a relay that carries plain data, and may lose it."""

import asyncio
import pickle

import pytest

from runtime.journal import Accept, Add, Put, _outbox, relayed_journal
from tests.journal.rig import failure, outcomes, refused
from tests.support.waiting import until


class Relay:
    def __init__(self, journal):
        self.journal = journal
        self.answers_to_lose = 0
        self.sent = []
        self.passable = asyncio.Event()
        self.passable.set()

    async def send(self, batch):
        self.sent.append(batch)
        await self.passable.wait()
        answer = await self.journal.run_batch(pickle.loads(pickle.dumps(batch)))
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            raise ConnectionResetError("the relay broke")
        return pickle.loads(pickle.dumps(answer))


async def test_a_worker_whose_session_has_moved_can_commit_nothing(journal):
    async with relayed_journal(Relay(journal).send) as one, relayed_journal(Relay(journal).send) as two:
        lease = (await one.open_session("s", "one")).lease
        await one.commit(lease, Put("s", "x", "1"))
        assert await two.open_session("s", "two") is None
        await journal.expire("one")
        assert (await two.open_session("s", "two")).values == {"x": "1"}
        assert await failure(one.commit(lease, Put("s", "x", "2"))) == "fenced"


async def test_a_batch_whose_answer_was_lost_is_applied_once_and_answered_truly(journal):
    relay = Relay(journal)
    relay.answers_to_lose = 2
    async with relayed_journal(relay.send) as worker:
        writes = [Add("s", "n", 1), Accept("r", "s", "1"), Accept("r", "s", "2")]
        assert await outcomes(worker.commit(None, write) for write in writes) == [None, None, "run_exists"]
    assert len(relay.sent) == 3
    assert await journal.value("s", "n") == "1"


async def test_a_batch_that_turns_up_late_changes_nothing(journal):
    relay = Relay(journal)
    async with relayed_journal(relay.send) as worker:
        lease = (await worker.open_session("s", "me")).lease
        await worker.commit(lease, Add("s", "n", 1))
        await worker.commit(lease, Add("s", "n", 1))
        for batch in relay.sent:
            await journal.run_batch(batch)
        await worker.commit(lease, Add("s", "n", 1))
    assert await journal.value("s", "n") == "3"


@pytest.mark.slow
async def test_storage_that_says_nothing_refuses_new_work_and_keeps_the_rest(journal, monkeypatch):
    monkeypatch.setattr(_outbox, "_SILENT_SECONDS", 1)
    relay = Relay(journal)
    relay.passable.clear()
    async with relayed_journal(relay.send) as worker:
        waiting = worker.commit(None, Add("s", "n", 1))
        await until(lambda: relay.sent)
        with refused("storage_unavailable", "has not answered"):
            await worker.commit(None, Accept("r", "s", ""))
        relay.passable.set()
        await waiting
        assert (await worker.value("s", "n"), await worker.run("r")) == ("1", None)
