import asyncio

import pytest
from pydantic import BaseModel

from registry import Key
from runtime import DurableActor, Limits, UsageError
from runtime.config import Config
from runtime.journal import Accept, Put
from runtime.testing import ScriptedModel, hang
from tests.support.agents import task_of
from tests.support.deployments import deployed
from tests.support.faults import FaultyJournal, runtime_on, storage

pytestmark = pytest.mark.usefixtures("deployment")
STRANGERS = [("acme", "beta"), ("acme", None), (None, "beta")]


async def refusal(submitting):
    with pytest.raises(UsageError) as caught:
        await submitting
    assert "acme" not in caught.value.message
    return caught.value.kind


def counting():
    return ScriptedModel(lambda request: str(len(request.messages)))


async def test_a_session_and_an_id_are_refused_to_every_other_account():
    async with deployed(model=counting()) as rt:
        for n, (owner, other) in enumerate(STRANGERS):
            first = await rt.run("secret", role="writer", id=f"r{n}", account=owner)
            assert (
                await refusal(rt.submit("go", role="writer", session=first.session, account=other)) == "session_taken"
            )
            assert await refusal(rt.submit("go", role="writer", id=first.id, account=other)) == "id_taken"
            assert await rt.run("again", role="writer", id=first.id, account=owner) == first
            assert await rt.ask("writer", "more", session=first.session, account=owner) == "3"


@pytest.mark.one_process
@pytest.mark.virtual_time
@pytest.mark.parametrize("on_busy", ["queue", "steer", "interrupt", "reject"])
async def test_a_run_at_work_hears_nothing_from_another_account(on_busy):
    model = ScriptedModel(task_of, delay=10)
    async with deployed(model=model) as rt:
        run = await rt.submit("mine", role="writer", session="s", account="acme")
        intruding = rt.submit("theirs", role="writer", session="s", account="beta", on_busy=on_busy)
        assert await refusal(intruding) == "session_taken"
        assert ((await run.result()).output, len(model.requests)) == ("mine", 1)


async def test_only_its_account_reads_or_forgets_a_session_and_its_spending_stays():
    async with deployed(model=counting()) as rt:
        for session, owner in (("s", "acme"), ("t", None)):
            await rt.ask("writer", "secret", session=session, account=owner)
            assert await refusal(rt.transcript(session, account="beta")) == "session_taken"
            assert await refusal(rt.forget(session, account="beta")) == "session_taken"
            assert len((await rt.transcript(session, account=owner)).turns) == 1
        before = await rt.spending()
        for _ in range(2):
            await rt.forget("s", account="acme")
        assert (await rt.spending(), before[0].steps) == (before, 1)
        assert await rt.ask("writer", "go", session="s", account="beta") == "1"


async def test_of_accounts_that_race_for_a_session_or_an_id_one_gets_it():
    async with deployed(model=counting()) as rt:
        for options in ({"session": "s"}, {"id": "r"}):
            runs = (rt.ask("writer", "go", account=each, **options) for each in ("acme", None, "beta"))
            answers = await asyncio.gather(*runs, return_exceptions=True)
            assert sorted(getattr(each, "kind", each)[-5:] for each in answers) == ["1", "taken", "taken"]


@pytest.mark.one_process
@pytest.mark.virtual_time
@pytest.mark.parametrize(("owner", "other"), STRANGERS)
async def test_an_unfinished_run_is_its_accounts_alone_after_a_restart(owner, other):
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), model=ScriptedModel([hang()])) as rt:
            await rt.submit("secret", role="writer", id="r", session="s", account=owner)
        async with runtime_on(FaultyJournal(journal), model=ScriptedModel([hang()])) as rt:
            for _ in ("as it is read back", "at work"):
                assert await refusal(rt.submit("go", role="writer", id="r", account=other)) == "id_taken"
                assert await refusal(rt.submit("go", role="writer", session="s", account=other)) == "session_taken"
                assert await refusal(rt.attach("r", account="beta")) == "unknown_run"
                assert (await rt.attach("r", account=owner)).session == "s"
                await asyncio.sleep(1)
            assert await refusal(rt.attach("none", account="beta")) == "unknown_run"


@pytest.mark.one_process
@pytest.mark.virtual_time
@pytest.mark.parametrize(("owner", "other"), STRANGERS)
async def test_a_conversation_that_outlasts_its_runs_is_still_its_accounts(owner, other):
    config = Config(journal={"max_age": "1h"})
    async with deployed(config, model=counting(), limits=Limits(session_idle="3h")) as rt:
        await rt.ask("writer", "secret", session="s", account=owner)
        await asyncio.sleep(2 * 3600)
        assert await rt.runs() == []
        assert await refusal(rt.submit("go", role="writer", session="s", account=other)) == "session_taken"
        await asyncio.sleep(4 * 3600)
        assert await rt.ask("writer", "go", session="s", account=other) == "1"


@pytest.mark.one_process
@pytest.mark.virtual_time
async def test_a_run_that_another_runtime_accepted_as_the_session_was_claimed_sees_none_of_it():
    model = counting()
    async with storage() as journal:
        request = '{"task": "go", "role": "writer", "session": "s"}'
        await journal.commit(None, Accept("r", "s", request), Put("s", "account", "acme"))
        async with runtime_on(FaultyJournal(journal), model=model) as rt:
            assert (await (await rt.attach("r")).result()).error.kind == "session_taken"
    assert not model.requests


class Count(BaseModel):
    calls: int = 0


class Clerk(DurableActor[Count]):
    async def consult(self) -> str:
        self.state.calls += 1
        return f"{self.ctx.account}: {await self.ctx.ask('writer', 'go')}"


@pytest.mark.one_process
@pytest.mark.virtual_time
async def test_a_durable_actor_works_for_the_account_that_has_its_session():
    async with deployed(model=ScriptedModel(lambda _: "ok"), actors={"clerk": Clerk}) as rt:
        clerk = rt.actor(Key("s", "clerk", 0), Clerk)
        assert await clerk.call(Clerk.consult) == "None: ok"
        await rt.ask("writer", "go", session="s", account="acme")
        assert await clerk.call(Clerk.consult) == "acme: ok"
        assert [each.steps for each in await rt.spending("acme")] == [2]
