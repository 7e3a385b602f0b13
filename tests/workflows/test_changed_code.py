"""A run resumes on new code, and never acts twice for that."""

import asyncio
import random
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from runtime import Context, Role, UsageError, tool
from runtime.config import Config
from runtime.testing import ScriptedModel
from tests.support.faults import NOON, storage
from tests.workflows.rig import is_parked, life, settled, start

pytestmark = pytest.mark.virtual_time

calls = []


@pytest.fixture(autouse=True)
def _forget_calls():
    calls.clear()


async def pay(amount: int, currency: str = "USD") -> str:
    calls.append(f"{amount} {currency}")
    return f"receipt {len(calls)}"


@tool(idempotent=True)
async def look_up(what: str) -> str:
    calls.append(what)
    return what


async def old(task, ctx: Context):
    await ctx.step(look_up, "rate")
    receipt = await ctx.step(pay, 7)
    await ctx.sleep(100)
    return receipt


async def in_euros(task, ctx: Context):
    receipt = await ctx.step(pay, 7, "EUR")
    await ctx.sleep(100)
    return receipt


async def began(journal, body=old):
    async with life(journal, body) as rt:
        await settled(await start(rt))


async def test_steps_that_match_are_reused_new_ones_run_and_a_sleep_keeps_its_end():
    async def new(task, ctx: Context):
        await ctx.step(look_up, "tax")
        await ctx.step(look_up, "fee")
        receipt = await ctx.step(pay, 7)
        await ctx.step(look_up, "address")
        await ctx.sleep(random.uniform(500, 600))
        return [receipt, await ctx.step(pay, 1)]

    async with storage() as journal:
        await began(journal)
        async with life(journal, new) as rt:
            run = await rt.attach("r")
            assert (await run.result()).output == '["receipt 2","receipt 6"]'
            assert (await run.report()).finished_at - NOON == pytest.approx(100, abs=1)
    assert calls == ["rate", "7 USD", "tax", "fee", "address", "1 USD"]


async def returns_early(task, ctx: Context):
    return "nothing"


async def raises(task, ctx: Context):
    raise NameError("typo")


async def asks_first(task, ctx: Context):
    return await ctx.receive(prompt="Pay?")


async def listens(task, ctx: Context):
    return await ctx.receive()


async def asks_a_role(task, ctx: Context):
    return await ctx.ask("writer", "Hello")


@pytest.mark.parametrize(
    ("new", "now"),
    [
        (in_euros, 'calls pay(7, "EUR")'),
        (returns_early, "ends"),
        (raises, "raises NameError('typo')"),
        (asks_first, "calls receive()"),
        (listens, "calls receive()"),
        (asks_a_role, 'calls ask("writer", "Hello")'),
    ],
)
async def test_a_diverged_run_does_nothing_until_its_code_is_mended(new, now):
    async with storage() as journal:
        await began(journal)
        async with life(journal, new) as rt:
            report = await settled(await rt.attach("r"), 200)
            [waiting] = report.waiting_for
            assert (report.status, waiting.kind, is_parked(rt), len(report.agents)) == ("waiting", "diverged", True, 1)
            assert waiting.message == f"the run recorded pay(7), but its code now {now}"
        async with life(journal, old) as rt:
            await asyncio.sleep(1)  # nobody asks for it
            assert (await (await rt.attach("r")).report()).output == "receipt 2"
    assert calls == ["rate", "7 USD"]


@pytest.mark.parametrize("seconds", [1, 60])
async def test_a_reload_that_mends_the_code_moves_the_run_on(seconds):
    async with storage() as journal:
        await began(journal)
        async with life(journal, in_euros) as rt:
            assert (await settled(run := await rt.attach("r"), seconds)).status == "waiting"
            await rt.tree.reconfigure(Config(roles={"flow": Role(body=old)}, providers=rt.config.providers))
            assert (await settled(run)).waiting_for == ()
            assert (await run.result()).output == "receipt 2"


@pytest.mark.parametrize("seconds", [1, 60])
@pytest.mark.parametrize(
    ("decision", "output", "paid"),
    [(("reuse",), "receipt 2", []), (("result", "by hand"), "by hand", []), (("retry",), "receipt 3", ["7 EUR"])],
)
async def test_an_operator_decides_a_divergence_for_good(decision, output, paid, seconds):
    async with storage() as journal:
        await began(journal)
        async with life(journal, in_euros) as rt:
            await settled(run := await rt.attach("r"), seconds)
            await run.resolve(*decision)
            assert (await settled(run)).status == "running"
        async with life(journal, in_euros) as rt:
            assert (await (await rt.attach("r")).result()).output == output
    assert calls[2:] == paid


@pytest.mark.parametrize(
    ("decision", "currency", "status", "made"),
    [
        (("retry",), (), "completed", ["audit"]),
        (("result", None), (), "completed", []),
        (("retry",), ("EUR",), "waiting", ["audit"]),
    ],
)
async def test_letting_an_inserted_effect_pass_repeats_no_other(decision, currency, status, made):
    async def audit():
        await asyncio.sleep(0.1)
        calls.append("audit")

    async def new(task, ctx: Context):
        await ctx.step(audit)
        return await ctx.step(pay, 7, *currency)

    async with storage() as journal:
        await began(journal)
        async with life(journal, new) as rt:
            await settled(run := await rt.attach("r"))
            await run.resolve(*decision)
            assert ((await settled(run)).status, calls[2:]) == (status, made)


async def ship() -> None:
    calls.append("ship")


@pytest.mark.parametrize("recorded", [(pay, 7), (ship,)])
async def test_after_a_rollback_a_supplied_result_does_not_take_the_place_of_a_later_call(recorded):
    async def before(task, ctx: Context):
        await ctx.step(*recorded)
        await ctx.sleep(100)
        return await ctx.step(pay, 8)

    async def after(task, ctx: Context):
        await ctx.step(pay, 7, "EUR")
        return await before(task, ctx)

    async with storage() as journal:
        await began(journal, before)
        async with life(journal, after) as rt:
            await settled(run := await rt.attach("r"))
            await run.resolve("result", "by hand")
            assert (await settled(run)).status == "running"
        async with life(journal, before) as rt:
            assert (await (await rt.attach("r")).result()).output == "receipt 2"
    assert calls[1:] == ["8 USD"]


async def pay_slowly(amount: int, currency: str = "USD") -> str:
    await asyncio.sleep(5)
    return await pay(amount, currency)


@pytest.mark.parametrize(("decision", "output"), [(("reuse",), "receipt 1"), (("result", "by hand"), "by hand")])
async def test_a_decision_holds_for_a_call_that_was_to_be_retried_before_a_rollback(decision, output):
    def paying(currency):
        async def flow(task, ctx: Context):
            receipt = await ctx.step(pay_slowly, 7, currency)
            await ctx.sleep(100)
            return receipt

        return flow

    async with storage() as journal:
        await began(journal, paying("EUR"))
        async with life(journal, paying("EUR")) as rt:
            run = await rt.attach("r")
            assert (await settled(run)).waiting_for[0].kind == "outcome_unknown"
            rt.tree.services.drain.begun = True  # so that the retry has not begun when the process dies
            await run.resolve("retry")
        async with life(journal, paying("USD")) as rt:
            await settled(await rt.attach("r"), 10)
        async with life(journal, paying("EUR")) as rt:
            run = await rt.attach("r")
            assert (await settled(run)).waiting_for[0].kind == "diverged"
            await run.resolve(*decision)
            assert (await settled(run, 200)).output == output
    assert calls == ["7 USD"]


async def test_one_decision_covers_a_changed_call_in_a_loop():
    def paying(*currency):
        async def flow(task, ctx: Context):
            receipts = [await ctx.step(pay, n, *currency) for n in range(3)]
            await ctx.sleep(5)
            return [*receipts, await ctx.step(pay, 3, *currency)]

        return flow

    async with storage() as journal:
        await began(journal, paying())
        async with life(journal, paying("EUR")) as rt:
            await settled(run := await rt.attach("r"))
            await run.resolve("reuse")
            assert (await run.result()).output == '["receipt 1","receipt 2","receipt 3","receipt 4"]'
    assert calls == ["0 USD", "1 USD", "2 USD", "3 EUR"]


@pytest.mark.parametrize(("id", "status"), [(None, "waiting"), ("charge", "completed")])
async def test_a_random_argument_diverges_unless_the_step_has_an_id(id, status):
    async def flow(task, ctx: Context):
        await ctx.step(pay, 7, uuid4(), id=id)
        await ctx.sleep(5)

    async with storage() as journal:
        await began(journal, flow)
        async with life(journal, flow) as rt:
            assert ((await settled(await rt.attach("r"), 10)).status, len(calls)) == (status, 1)


async def test_a_result_that_no_longer_fits_its_type_waits_for_an_operator():
    class Receipt(BaseModel):
        number: int

    async def pay(amount: int) -> Receipt:
        raise AssertionError

    async def new(task, ctx: Context):
        return (await ctx.step(pay, 7)).number

    async with storage() as journal:
        await began(journal)
        async with life(journal, new) as rt:
            [waiting] = (await settled(run := await rt.attach("r"))).waiting_for
            assert "pay(7) does not fit" in waiting.message
            with pytest.raises(UsageError, match="required"):
                await run.resolve("result", {})
            await run.resolve("result", {"number": 2})
            assert (await run.result()).output == "2"


async def test_a_question_that_the_new_code_does_not_ask_is_withdrawn():
    async def new(task, ctx: Context):
        await ctx.receive("other", prompt="Well?")

    async with storage() as journal:
        await began(journal, asks_first)
        async with life(journal, new) as rt:
            assert [each.prompt for each in (await settled(await rt.attach("r"))).waiting_for] == ["Well?"]


async def test_a_diverged_run_can_be_cancelled():
    async with storage() as journal:
        await began(journal)
        async with life(journal, in_euros) as rt:
            await settled(run := await rt.attach("r"), 60)
            assert (await run.cancel()).status == "cancelled"
            assert await journal.values("", "diverged/") == {}
    assert calls == ["rate", "7 USD"]


class Order(BaseModel):
    id: UUID = Field(default_factory=uuid4)


async def test_a_random_default_in_a_task_or_an_answer_is_the_same_in_replay():
    async def flow(task: Order, ctx: Context):
        await ctx.step(pay, task.id, (await ctx.ask("critic", "Which?", output=Order)).id)
        await ctx.sleep(2)

    async with storage() as journal:
        async with life(journal, flow, ScriptedModel(["{}"])) as rt:
            await settled(await start(rt, "{}"))
        async with life(journal, flow) as rt:
            assert (await settled(await rt.attach("r"), 5)).status == "completed"
    assert len(calls) == 1


async def plain(task):
    return await pay(7)


@pytest.mark.parametrize("role", [Role(body=plain), Role(prompt="Pay.")])
async def test_a_role_that_stops_being_a_workflow_does_not_begin_its_runs_again(role):
    async with storage() as journal:
        await began(journal)
        async with life(journal, role) as rt:
            (waiting,) = (await settled(await rt.attach("r"), 200)).waiting_for
            assert "no longer has a body that takes a Context" in waiting.message
        async with life(journal, old) as rt:
            assert (await settled(await rt.attach("r"), 200)).output == "receipt 2"
    assert calls == ["rate", "7 USD"]


async def test_code_that_diverges_takes_no_message_so_a_rollback_moves_the_run_on():
    async def before(task, ctx: Context):
        await old(task, ctx)
        await ctx.step(pay, 1)
        return await ctx.receive("note")

    async def after(task, ctx: Context):
        await ctx.receive("note")
        await in_euros(task, ctx)

    async with storage() as journal:
        async with life(journal, before) as rt:
            await (run := await start(rt)).send("hello", topic="note")
            await settled(run)
        async with life(journal, after) as rt:
            assert (await settled(await rt.attach("r"))).waiting_for[0].kind == "diverged"
        async with life(journal, before) as rt:
            assert (await settled(await rt.attach("r"), 200)).output == "hello"
