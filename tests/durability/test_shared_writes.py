"""Commits that share a write to disk, which must leave each effect behind its intent."""

import asyncio

import pytest

from runtime import Role, tool
from runtime.errors import BeamtreeError
from runtime.journal import Append
from runtime.journal._batch import StorageFailure
from runtime.journal._store import JournalStore
from runtime.testing import ScriptedModel, tool_call
from tests.support.faults import FaultyJournal, runtime_on, storage

pytestmark = pytest.mark.virtual_time


def cashier(pay):
    model = ScriptedModel([tool_call("pay"), "Paid."])
    return {"model": model, "roles": {"cashier": Role(tools=[tool(pay, name="pay")])}, "shared": False}


async def test_a_lone_run_takes_six_transactions_and_its_tool_follows_the_one_with_its_intent(monkeypatch):
    seen, run_batch = [], JournalStore.run

    def noting(store, batch):
        writes = (write for operation in batch.operations for write in getattr(operation, "writes", [operation]))
        seen.append([each.data.split('"')[3] if type(each) is Append else type(each).__name__ for each in writes])
        return run_batch(store, batch)

    async def pay():
        seen.append("paid")

    async with storage() as journal, runtime_on(FaultyJournal(journal), **cashier(pay)) as rt:
        await asyncio.sleep(1)
        monkeypatch.setattr(JournalStore, "run", noting)
        assert (await rt.run("go", role="cashier")).output == "Paid."
        await asyncio.sleep(1)
        assert seen == [
            ["Accept", "OpenSession"],
            ["started"],
            ["replied", "Keep", "intended"],
            "paid",
            ["returned"],
            ["replied", "finished"],
            ["Finish", "Put"],
        ]


@pytest.mark.parametrize("shared", [False, True])
async def test_a_release_waits_for_the_next_write_unless_another_runtime_may_want_the_session(shared):
    options = cashier(lambda: "paid") | {"shared": shared}
    async with storage() as journal, runtime_on(FaultyJournal(journal), **options) as rt:
        result = await rt.run("go", role="cashier")
        await asyncio.sleep(1)
        assert len(journal._outbox._queued) == (0 if shared else 1)
        assert await journal.owner(result.session) is None


async def test_a_run_that_is_refused_leaves_no_lease_on_the_session_that_it_would_have_had(monkeypatch):
    async with storage() as journal, runtime_on(faulty := FaultyJournal(journal), **cashier(lambda: "paid")) as rt:
        monkeypatch.setattr(faulty, "commit", lambda *args: journal.commit(*args, "no write"))
        monkeypatch.setattr("runtime.sessions._submissions.new_name", lambda prefix: prefix)
        with pytest.raises(BeamtreeError, match="cannot take this"):
            await rt.submit("go", role="cashier")
        assert await journal.owner("s") is not None
        await asyncio.sleep(1)
        assert (await journal.owner("s"), rt.registry.select(role="_state")) == (None, {})


async def test_an_owner_that_leaves_keeps_no_lease_that_it_asked_for_in_the_same_write():
    async with storage() as journal:
        await asyncio.gather(journal.open_session("s", "leaving"), journal.expire("leaving"))
        assert await journal.owner("s") is None


class RefusingJournal(FaultyJournal):
    """Cannot store a reply that has the words."""

    words = ""

    def commit(self, lease, *writes):
        entries = (each.data for each in writes if type(each) is Append)
        is_refused = any('"kind":"replied"' in each and self.words in each for each in entries)
        return super().commit(lease, *writes, *["no write"] * is_refused)


@pytest.mark.parametrize(("words", "paid"), [('"pay"', 0), ("Paid.", 1)])
async def test_a_reply_that_the_journal_refuses_fails_the_run_and_calls_no_tool(words, paid):
    payments = []

    async def pay():
        payments.append(1)

    async with storage() as journal, runtime_on(refusing := RefusingJournal(journal), **cashier(pay)) as rt:
        refusing.words = words
        run = await rt.submit("go", role="cashier")
        result = await run.result()
        assert (result.status, result.error.kind, len(payments)) == ("failed", "unstorable", paid)
        assert [each.kind for each in await run.steps()].count("model") == paid
        assert [each.type async for each in run.events(after=0)][-1] == "run_finished"


async def test_a_drain_waits_until_a_reply_is_stored(monkeypatch):
    run_batch = JournalStore.run

    async def reply_as_storage_goes_away(request):
        monkeypatch.setattr(JournalStore, "run", lambda *_: StorageFailure("the disk is full"))
        await asyncio.sleep(2)
        asyncio.get_running_loop().call_later(10, setattr, JournalStore, "run", run_batch)
        return tool_call("pay")

    options = cashier(lambda: "paid") | {"model": ScriptedModel(reply_as_storage_goes_away)}
    async with storage() as journal, runtime_on(FaultyJournal(journal), **options) as rt:
        await rt.submit("go", role="cashier")
        await asyncio.sleep(1)
        assert not await rt.drain(5)
        assert await rt.drain(30)
