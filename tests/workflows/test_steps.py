"""A step happens once, and gives the same in every replay."""

import asyncio
import json
import os
import pickle
import threading
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import pytest
from pydantic import BaseModel, Field, RootModel, SecretStr

from runtime import BeamtreeError, Context, Limits, OutcomeUnknown, Role, Runtime, ToolContext, UsageError, tool
from runtime.testing import ScriptedModel, crash
from tests.support.faults import NOON, storage
from tests.workflows.rig import is_parked, life, settled, start

virtual = pytest.mark.virtual_time


class Receipt(BaseModel):
    number: int = Field(alias="Number")
    amount: Decimal


@dataclass
class Point:
    x: int


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code = code


async def twice(body):
    """What the body's list holds after a first life, which ends in its sleep, and after a second."""
    seen = []

    async def flow(task, ctx: Context):
        seen.append(await body(ctx))
        await ctx.sleep(2)

    async with storage() as journal:
        async with life(journal, flow) as rt:
            await settled(await start(rt))
        async with life(journal, flow) as rt:
            result = await (await rt.attach("r")).result()
    assert result.status == "completed", result.error
    assert len(seen) == 2
    return seen


async def run_once(body, **options):
    async with Runtime(roles={"flow": Role(body=body)}, model=ScriptedModel([]), **options) as rt:
        return await rt.run("go", role="flow")


@virtual
async def test_the_five_line_workflow_sends_one_email_and_sleeps_once():
    sent, model = [], ScriptedModel(["yes", "Done."])

    async def email(text):
        sent.append(text)

    async def flow(task, ctx: Context):
        if await ctx.ask("critic", task) == "yes":
            await ctx.step(email, task)
        await ctx.sleep("5m")
        return await ctx.ask("writer", "Say so")

    async with storage() as journal:
        async with life(journal, flow, model) as rt:
            report = await settled(await start(rt), 60)
            assert (report.status, is_parked(rt), report.agents[0].open_steps) == ("running", True, ("sleep(300)",))
        async with life(journal, flow, model) as rt:
            result = await (await rt.attach("r")).result()
            report = await (await rt.attach("r")).report()
    assert (result.output, sent, len(model.requests)) == ("Done.", ["go"], 2)
    assert report.finished_at - NOON == pytest.approx(300, abs=2)
    assert [(each.role, each.parent) for each in report.agents] == [("flow", None), ("critic", "0"), ("writer", "0")]


@virtual
@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Receipt, Receipt(Number=7, amount="0.10"), None),
        (list[Point], [Point(1)], None),
        (tuple[bytes, datetime, float], (b"\xff\0", datetime(2026, 1, 1, tzinfo=UTC), float("inf")), None),
        (dict[int, set[str]], {1: {"a"}}, None),
        (None, (1, Point(2)), [1, {"x": 2}]),
    ],
)
async def test_a_result_is_the_same_live_and_in_replay(annotation, value, expected):
    calls = []

    async def produce():
        calls.append(1)
        return value

    produce.__annotations__ = {"return": annotation} if annotation else {}
    assert await twice(lambda ctx: ctx.step(produce)) == [expected or value] * 2
    assert calls == [1]


@virtual
@pytest.mark.parametrize(
    ("error", "cls", "attribute"),
    [
        (Declined("4242", code=51), Declined, "code"),
        (KeyError("name"), KeyError, "args"),
        (FileNotFoundError(2, "No such file", "a.txt"), FileNotFoundError, "filename"),
        (json.JSONDecodeError("bad", "{", 1), json.JSONDecodeError, "pos"),
        (UsageError("mine", "no"), UsageError, "kind"),
        (ValueError(Point(1)), ValueError, "__class__"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"), UnicodeError, "__suppress_context__"),
    ],
)
async def test_an_exception_is_the_same_live_and_in_replay(error, cls, attribute):
    calls = []

    async def fail():
        calls.append(1)
        raise error

    async def body(ctx):
        try:
            await ctx.step(fail)
        except Exception as caught:
            return type(caught), str(caught), getattr(caught, attribute)

    assert await twice(body) == [(cls, str(error), getattr(error, attribute))] * 2
    assert calls == [1]


@virtual
@pytest.mark.parametrize(("value", "cause"), [(object(), "serialize"), (["x" * 4_000_000], "limit is 4,000,000")])
async def test_a_result_that_cannot_be_stored_is_an_error_and_its_effect_is_not_repeated(value, cause):
    calls = []

    async def produce():
        calls.append(1)
        return value

    async def body(ctx):
        with pytest.raises(BeamtreeError, match=f"produce ran.*{cause}") as caught:
            await ctx.step(produce)
        return caught.value.kind

    assert (await twice(body), calls) == (["unstorable_result"] * 2, [1])


async def test_a_return_type_that_cannot_be_stored_is_refused_before_the_effect():
    calls = []

    async def connect() -> threading.Thread:
        calls.append(1)

    async def flow(task, ctx: Context):
        await ctx.step(connect)

    assert ((await run_once(flow)).error.kind, calls) == ("bad_step", [])


async def test_an_uncaught_recorded_exception_fails_the_run_with_no_restart():
    starts = []

    def fail():
        raise Declined("4242", code=51)

    async def flow(task, ctx: Context):
        starts.append(1)
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step(fail))

    error = (await run_once(flow)).error
    assert (error.kind, error.message, starts) == ("step_failed", "Declined: 4242 was declined", [1])


@virtual
async def test_a_crash_of_the_code_itself_restarts_it_and_cuts_no_step_short():
    calls, starts = [], []

    async def slow():
        await asyncio.sleep(5)
        calls.append(1)
        return "paid"

    async def flow(task, ctx: Context):
        paying = asyncio.ensure_future(ctx.step(slow))
        await ctx.sleep(1)
        starts.append(1)
        if len(starts) == 1:
            raise RuntimeError("a bug")
        return await paying

    async with storage() as journal, life(journal, flow) as rt:
        assert ((await (await start(rt)).result()).output, calls) == ("paid", [1])


def in_thread(text, context: ToolContext, suffix="!"):
    return [text + suffix, threading.current_thread() is threading.main_thread(), context.run]


@tool(isolate="process")
def in_process(n: int) -> Point:
    if n < 0:
        raise Declined("4242", code=os.getpid())
    return Point(os.getpid())


async def test_steps_run_where_tools_run():
    async def flow(task, ctx: Context):
        with pytest.raises(Declined) as caught:
            await ctx.step(in_process, -1)
        pids = {(await ctx.step(in_process, 1)).x, caught.value.code}
        return [await ctx.step(partial(in_thread, suffix="?"), "a"), os.getpid() in pids]

    result = await run_once(flow)
    assert json.loads(result.output) == [["a?", False, result.id], False]


async def test_a_step_sees_the_context_variables_of_its_caller():
    tenant = ContextVar("tenant")

    async def flow(task, ctx: Context):
        tenant.set("acme")
        return await ctx.step(lambda: tenant.get())

    assert (await run_once(flow)).output == "acme"


@virtual
@pytest.mark.parametrize(("idempotent", "commits"), [(True, 1), (False, 2)])
async def test_an_idempotent_step_costs_one_commit(idempotent, commits):
    @tool(idempotent=idempotent)
    async def add(n: int) -> int:
        return n + 1

    async def flow(task, ctx: Context):
        for n in range(int(task)):
            await ctx.step(add, n)

    async with storage() as journal, life(journal, flow, limits=Limits(steps_per_run=1)) as rt:
        counts = []
        for steps in ("0", "0", "10"):
            before = rt.tree.services.journal.commits
            await rt.ask("flow", steps)
            counts.append(rt.tree.services.journal.commits - before)
    assert counts[2] - counts[1] == 10 * commits


class Bank:
    """Its first payment never returns."""

    def __init__(self):
        self.keys = []

    async def pay(self, amount: int, context: ToolContext) -> Point:
        self.keys.append(context.call_id)
        if len(self.keys) == 1:
            await asyncio.Future()
        return Point(amount)


async def interrupted(journal, flow):
    async with life(journal, flow) as rt:
        await settled(await start(rt))


@virtual
@pytest.mark.parametrize(
    ("decision", "output", "payments"), [(("result", {"x": 9}), "9", 1), (("retry",), "7", 2), (None, None, 1)]
)
async def test_an_unknown_outcome_waits_for_an_operator(decision, output, payments):
    bank = Bank()

    async def flow(task, ctx: Context):
        return (await ctx.step(bank.pay, 7)).x

    async with storage() as journal:
        await interrupted(journal, flow)
        async with life(journal, flow) as rt:
            report = await settled(await rt.attach("r"), 60)
            [waiting] = report.waiting_for
            assert (report.status, waiting.kind, waiting.call) == ("waiting", "outcome_unknown", "pay(7)")
            assert is_parked(rt)
        async with life(journal, flow) as rt:
            run = await rt.attach("r")
            for wrong, remedy in [(("result", "9"), "no result of pay"), (("reuse",), "choose"), (("rety",), "retry")]:
                with pytest.raises(UsageError, match=remedy):
                    await run.resolve(*wrong)
            await (run.resolve(*decision) if decision else run.cancel())
            assert (await run.result()).output == output
            with pytest.raises(UsageError, match="no step to resolve"):
                await run.resolve("retry")
    assert (len(bank.keys), len(set(bank.keys))) == (payments, 1)


@virtual
async def test_code_may_catch_an_unknown_outcome_and_an_idempotent_step_runs_again():
    banks = Bank(), Bank()

    async def flow(task, ctx: Context):
        steps = ctx.step(banks[0].pay, 7), ctx.step(tool(banks[1].pay, idempotent=True), 8)
        first, second = await asyncio.gather(*steps, return_exceptions=True)
        return [isinstance(first, OutcomeUnknown), second.x]

    async with storage() as journal:
        await interrupted(journal, flow)
        async with life(journal, flow) as rt:
            assert (await (await rt.attach("r")).result()).output == "[true,8]"
    assert [len(each.keys) for each in banks] == [1, 2]


@virtual
async def test_an_unknown_outcome_in_a_task_group_costs_its_siblings_nothing():
    bank, done = Bank(), []

    async def slow():
        await asyncio.sleep(20)
        done.append(1)

    async def flow(task, ctx: Context):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step(tool(bank.pay, timeout=5), 7))
            group.create_task(ctx.step(slow))

    async with storage() as journal, life(journal, flow) as rt:
        run = await start(rt)
        [waiting] = (await settled(run, 30)).waiting_for
        assert waiting.message == "pay(7) may or may not have taken effect: it timed out after 5 s"
        await run.resolve("retry")
        assert ((await run.result()).status, done) == ("completed", [1])


@virtual
@pytest.mark.parametrize("approved", [True, False])
async def test_a_step_waits_for_approval(approved):
    paid = []

    @tool(approval=True)
    async def pay(account: str, amount: int):
        paid.append(amount)

    async def flow(task, ctx: Context):
        await ctx.step(pay, "alice", 7)

    async with storage() as journal:
        await interrupted(journal, flow)
        async with life(journal, flow) as rt:
            run = await rt.attach("r")
            [call] = (await settled(run, 60)).approvals
            assert (json.loads(call.arguments), is_parked(rt)) == ({"account": "alice", "amount": 7}, True)
            await (run.approve() if approved else run.deny(reason="too much"))
            error = (await run.result()).error
    assert (paid, error and error.kind) == (([7], None) if approved else ([], "denied"))


@virtual
async def test_a_drain_waits_for_a_step_but_not_for_a_sleep_and_begins_none():
    calls = []

    async def slow(n):
        await asyncio.sleep(3)
        calls.append(n)

    async def flow(task, ctx: Context):
        napping = asyncio.ensure_future(ctx.sleep(100))
        await ctx.step(slow, 1)
        await ctx.step(slow, 2)
        await napping

    async with storage() as journal:
        async with life(journal, flow) as rt:
            await settled(await start(rt))
            assert (await rt.drain(4), calls) == (True, [1])
        async with life(journal, flow) as rt:
            assert ((await (await rt.attach("r")).result()).status, calls) == ("completed", [1, 2])


@virtual
async def test_a_killed_workflow_is_restarted_where_it_was():
    async def flow(task, ctx: Context):
        began = await ctx.now()
        await ctx.sleep(4)
        return round((await ctx.now() - began).total_seconds())

    async with storage() as journal, life(journal, flow) as rt:
        await settled(run := await start(rt), 2)
        await crash(rt.registry, "s/flow/0")
        assert (await run.result()).output == "4"


async def test_a_history_has_a_bound():
    async def flow(task, ctx: Context):
        while True:
            await ctx.now()

    error = (await run_once(flow, limits=Limits(history_steps=20))).error
    assert error.kind == "history_limit"
    assert "20 steps" in error.message
    assert "durable actor or a schedule" in error.message


@pytest.mark.parametrize("misuse", ["thread", "socket", "future", "runtime", "nested", "called"])
async def test_what_belongs_in_a_step_is_refused_outside_one(misuse):
    outside = asyncio.get_running_loop().create_future()

    async def flow(task, ctx: Context):
        await {
            "thread": lambda: asyncio.to_thread(print),
            "socket": lambda: asyncio.start_server(print, "127.0.0.1"),
            "future": lambda: outside,
            "runtime": lambda: rt.ask("writer", "hi"),
            "nested": lambda: ctx.step(ctx.sleep, 1),
            "called": lambda: ctx.step(asyncio.sleep(0)),
        }[misuse]()

    async with Runtime(roles={"flow": Role(body=flow)}) as rt:
        error = (await rt.run("go", role="flow")).error
    assert error.kind == {"nested": "inside_step", "called": "bad_step"}.get(misuse, "outside_step")


@pytest.mark.parametrize("durable", [True, False])
async def test_a_body_gets_its_task_as_its_model(durable):
    async def plain(receipt: Receipt):
        return receipt.number

    async def flow(receipt: Receipt, *, ctx: Context):
        return await ctx.ask("plain", receipt)

    async with Runtime(roles={"flow": Role(body=flow), "plain": Role(body=plain)}) as rt:
        role = "flow" if durable else "plain"
        assert await rt.ask(role, Receipt(Number=7, amount=1)) == "7"
        assert await rt.ask(role, '\ufeff{"Number": 8, "amount": 1}\r\n') == "8"
        with pytest.raises(UsageError, match="takes a Receipt as JSON: amount: Field required"):
            await rt.submit('{"Number": 8}', role=role)


@virtual
@pytest.mark.parametrize(("decision", "again"), [(("retry",), ["pay"]), (("result", None), [])])
async def test_cleaning_up_after_an_unknown_outcome_does_not_make_the_decided_run_diverge(decision, again):
    made = []

    async def act(what):
        made.append(what)
        await asyncio.sleep(2 * (what == "pay"))

    async def flow(task, ctx: Context):
        try:
            await ctx.step(act, "pay")
            await ctx.step(act, "mail")
        except Exception:
            await ctx.step(act, "alert")
            raise
        finally:
            await ctx.step(act, "unlock")

    async with storage() as journal:
        async with life(journal, flow) as rt:
            await settled(await start(rt))
        async with life(journal, flow) as rt:
            (waiting,) = (await settled(run := await rt.attach("r"))).waiting_for
            assert waiting.message.endswith('then made act("alert"), act("unlock")')
            await run.resolve(*decision)
            assert (await settled(run, 5)).status == "completed"
    assert made == ["pay", "alert", "unlock", *again, "mail"]


@virtual
async def test_code_that_takes_thousands_of_turns_to_settle_has_not_diverged():
    async def body(ctx):
        waiting = asyncio.create_task(ctx.receive("never"))
        for _ in range(3000):
            await asyncio.sleep(0)
        waiting.cancel()
        return await ctx.step(os.getpid)

    assert await twice(body) == [os.getpid()] * 2


class Numbers(RootModel[list[int]]):
    def __iter__(self):
        return iter(self.root)


@virtual
async def test_an_argument_may_hold_itself_or_iterate_in_its_own_way():
    parent = Point([])
    parent.x += [Point(parent) for _ in range(9)]

    async def body(ctx):
        return await ctx.step(len, parent.x), await ctx.step(sum, Numbers([1, 2]))

    assert await twice(body) == [(9, 3)] * 2


async def test_a_secret_is_not_read_back_as_stars():
    async def flow(task, ctx: Context):
        assert await ctx.step(lambda: ("*" * 10,)) == ["*" * 10]
        await ctx.step(lambda: {"token": SecretStr("hunter2")})

    error = (await run_once(flow)).error
    assert (error.kind, "holds a secret" in error.message) == ("unstorable_result", True)


async def test_a_steps_wait_for_a_thread_does_not_count_against_its_timeout(monkeypatch):
    monkeypatch.setattr("runtime.tools._threads.ThreadPool.size", 1)
    release = threading.Event()

    async def flow(task, ctx: Context):
        async def later():
            await ctx.sleep(0.3)
            await ctx.step(asyncio.to_thread, release.set)

        quick = tool(lambda: "ran", name="quick", timeout=0.25)
        return await asyncio.gather(ctx.step(release.wait, 10), ctx.step(quick), later())

    assert (await run_once(flow)).output == '[true,"ran",null]'


async def unannotated(task, ctx):
    await ctx.sleep(1)


async def unreadable(task, ctx: "runtime.Context | None" = None):  # noqa: F821
    await ctx.sleep(1)


@virtual
@pytest.mark.parametrize(("body", "remedy"), [(unannotated, "annotate the parameter"), (unreadable, "import Context")])
async def test_a_body_that_was_meant_to_be_durable_is_told_how(body, remedy):
    assert remedy in (await run_once(body)).error.message


async def test_a_plain_bodys_context_is_still_plain_data():
    async def body(task, ctx: ToolContext):
        return [*asdict(ctx)], pickle.loads(pickle.dumps(ctx)).run == ctx.run

    assert (await run_once(body)).output == '[["session","run","key","call_id"],true]'
