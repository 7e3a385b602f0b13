"""An exported run as a regression test: the same code passes with no model and no effect, and other code fails."""

import asyncio
import json
from functools import partial

import pytest

from runtime import Attachment, Context, Member, Middleware, Role, Runtime, Team, ToolContext, tool
from runtime.control.operations import Export
from runtime.errors import UsageError
from runtime.testing import Recording, ScriptedModel, fault, hang, tool_call
from runtime.tools import ToolResult
from tests.support.agents import results_in
from tests.support.media import image

pytestmark = [pytest.mark.virtual_time, pytest.mark.slow]

effects = []


async def lookup(order: int):
    effects.append(("lookup", order))
    return f"order {order}: " + "x" * 100_000


@tool(approval=True)
async def refund(amount: int) -> tuple[str, Attachment]:
    effects.append(("refund", amount))
    return f"refunded {amount}", image()


async def export(rt, run):
    await run.result()
    return json.loads(json.dumps(await rt._tree.operations.perform(Export(run.id))))


async def record(model, drive=None, *, task=None, **options):
    async with Runtime(model=model, **options) as rt:
        run = await rt.submit("Order 7 is broken", **task or {"role": next(iter(options["roles"]))})
        if drive:
            await drive(run)
        recording = Recording(await export(rt, run))
    effects.clear()
    return recording


async def difference(recording, **options):
    with pytest.raises(AssertionError) as failure:
        await recording.replay(Runtime(**options))
    assert not effects
    return str(failure.value)


def desk(request):
    done = len(results_in(request))
    if request.system.startswith("Lead"):
        return "Settled." if done else [tool_call("task", subagent_type="clerk", description=x) for x in "ab"]
    if request.messages[0].text == "b":
        return "Nothing to do."
    return [tool_call("lookup", order=7), tool_call("refund", amount=90), tool_call("refund", amount=1), "Paid."][done]


CLERK = Role(prompt="Be fair.", model="openai/dear", tools=[lookup, refund])
DESK = {"lead": Role(prompt="Lead.", can_delegate=True), "clerk": CLERK.model_copy(update={"model": ()})}


async def supervise(run):
    await asyncio.sleep(86_400)
    await run.steer("Be quick")
    await run.approve(arguments={"amount": 9})
    await asyncio.sleep(100)
    await run.deny(reason="enough")


@pytest.fixture
async def refunded():
    return await record(ScriptedModel(desk, delay=1), supervise, roles=DESK)


async def test_delegation_approvals_and_messages_replay_with_no_model_key_or_effect(refunded):
    for _ in range(2):
        result = await refunded.replay(Runtime(roles=DESK | {"clerk": CLERK}))
        assert (result.output, result.usage) == ("Settled.", refunded.result.usage)
    assert not effects


class Guard(Middleware):
    async def tool(self, ctx, call, next):
        return ToolResult("forbidden", is_error=True) if call.name == "lookup" else await next(call)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt": "Be \x1b[2Jmean."}, "another request.\nsystem:\n  - Be fair.\n  + Be \\x1b[2Jmean."),
        ({"tools": [lookup]}, "- refund: "),
        ({"tools": [lookup, tool(refund.function)]}, '- calls refund({"amount":9})\n  + calls refund({"amount":90})'),
        ({"tools": [tool(lookup, approval=True), refund]}, 'clerk/0 now asks for approval of lookup({"order":7})'),
        ({"middleware": [Guard()]}, 'no longer calls lookup({"order":7})\nThe model is told: forbidden'),
    ],
)
async def test_other_code_fails_at_its_first_difference(refunded, change, words):
    assert words in await difference(refunded, roles=DESK | {"clerk": CLERK.model_copy(update=change)})


async def test_a_field_of_the_requests_can_be_ignored(refunded):
    roles = DESK | {"clerk": CLERK.model_copy(update={"prompt": "Be kind."})}
    assert (await refunded.replay(Runtime(roles=roles), ignore=["system"])).output == "Settled."
    with pytest.raises(UsageError, match="did you mean 'system'"):
        await refunded.replay(Runtime(roles=roles), ignore=["sytem"])


def flow_with(order=7, pause="2d", is_told=True):
    async def flow(task: str, ctx: Context):
        stamp = await ctx.now()
        await asyncio.gather(ctx.step(lookup, order), ctx.step(lookup, 8))
        await ctx.sleep(pause)
        tone = await ctx.receive("tone", prompt="Which tone?")
        text = await ctx.ask("writer", f"{tone} {stamp}")
        if is_told:
            await ctx.step(refund, 5)
        return f"{text} {await ctx.ask('signer', 'sign')}"

    async def sign(task: str):
        effects.append("signed")
        return "Bo"

    async def prompt(ctx: ToolContext):
        effects.append("prompt")
        return "Write."

    return {"flow": Role(body=flow), "writer": Role(prompt=prompt), "signer": Role(body=sign)}


async def test_a_workflow_replays_its_steps_clock_sleeps_questions_bodies_and_prompt_functions():
    async def drive(run):
        await asyncio.sleep(3 * 86_400)
        await run.send({"warmth": 3}, topic="tone")
        await asyncio.sleep(10)
        await run.approve()

    recording = await record(ScriptedModel(["Sorry."]), drive, roles=flow_with())
    assert (await recording.replay(Runtime(roles=flow_with()))).output == "Sorry. Bo"
    other = partial(difference, recording)
    assert "- makes the step lookup(7)\n  + makes the step lookup(6)" in await other(roles=flow_with(order=6))
    assert "- makes the step sleep(172800)\n  + makes the step sleep(60)" in await other(roles=flow_with(pause="1m"))
    assert "no longer makes the step refund(5)" in await other(roles=flow_with(is_told=False))


async def test_a_long_call_of_a_step_is_whole_and_a_change_at_its_end_is_shown():
    def roles(end):
        async def flow(task: str, ctx: Context):
            return await ctx.step(lookup, "x" * 900 + end, id="same")

        return {"flow": Role(body=flow)}

    recording = await record(ScriptedModel([]), roles=roles("old"))
    assert [step.text for step in recording.steps if step.kind == "step"] == [f'lookup("{"x" * 900}old")']
    await recording.replay(Runtime(roles=roles("old")))
    assert 'xnew")' in await difference(recording, roles=roles("new"))


async def test_a_race_has_the_same_winner_and_a_member_that_timed_out_does_so_again():
    async def respond(request):
        await asyncio.sleep({"a": 9, "b": 5, "c": 99}[request.system[0]])
        return request.system[0]

    roles = {"a": Role(prompt="a"), "b": Role(prompt="b"), "c": Role(prompt="c", timeout=2)}
    teams = {"all": Team(roles=[Member(role=name) for name in "abc"], policy="first")}
    recording = await record(ScriptedModel(respond), task={"team": "all"}, roles=roles, teams=teams)
    result = await recording.replay(Runtime(roles=roles, teams=teams))
    assert [each.status for each in result.members] == ["cancelled", "completed", "timed_out"]
    patient = roles | {"c": Role(prompt="c")}
    assert "+ ends, cancelled" in await difference(recording, roles=patient, teams=teams)


async def test_a_suppression_by_a_colleague_happens_again():
    async def respond(request):
        await asyncio.sleep(1 if request.system.startswith("Boss") else 5)
        return (
            "Stop. [[SUPPRESS:@worker:too risky]]"
            if request.system.startswith("Boss")
            else tool_call("lookup", order=1)
        )

    roles = {"boss": Role(prompt="Boss", level=25), "worker": Role(level=1, tools=[lookup])}
    teams = {"all": Team(roles=[Member(role=name) for name in roles], policy="all")}
    recording = await record(ScriptedModel(respond), task={"team": "all"}, roles=roles, teams=teams)
    result = await recording.replay(Runtime(roles=roles, teams=teams))
    assert [each.status for each in result.members] == ["completed", "suppressed"]


async def cancel(run):
    await asyncio.sleep(5)
    await run.cancel()


@pytest.mark.parametrize(
    ("last", "drive", "kind"), [(fault("out_of_money"), None, "out_of_money"), (hang(), cancel, "cancelled")]
)
async def test_a_run_that_gave_no_answer_ends_as_it_did(last, drive, kind):
    roles = {"clerk": DESK["clerk"]}
    recording = await record(ScriptedModel([tool_call("lookup", order=1), last]), drive, roles=roles)
    assert (await recording.replay(Runtime(roles=roles))).error.kind == kind


class Wrap(Middleware):
    async def model(self, ctx, request, next):
        reply = await next(request)
        return reply if reply.message.tool_calls else f"<{reply.message.text}>"

    async def tool(self, ctx, call, next):
        return f"<{(await next(call)).text[:10]}>"


@pytest.mark.parametrize("middleware", [(), (Wrap(),)])
async def test_a_later_turn_replays_alone_with_its_conversation_notes_and_attachments(middleware):
    roles = {"clerk": Role(tools=[lookup], memory=True)}
    script = [tool_call("remember", note="likes tea"), "Hello.", tool_call("lookup", order=1), "Found."]
    async with Runtime(model=ScriptedModel(script), roles=roles, middleware=middleware) as rt:
        await rt.run("Hi", role="clerk", session="chat", attachments=[image("first")])
        run = await rt.submit("Look", role="clerk", session="chat", attachments=[image("second")])
        recording = Recording(await export(rt, run))
    assert (await recording.replay(Runtime(roles=roles, middleware=middleware))).output == recording.result.output
    effects.clear()


async def test_a_retry_and_a_fork_replay_from_the_top():
    roles, look = {"clerk": Role(tools=[lookup])}, partial(tool_call, "lookup")
    model = ScriptedModel([look(order=1), fault("out_of_money"), look(order=2), "Both.", look(order=3), "Other."])
    async with Runtime(model=model, roles=roles) as rt:
        run = await rt.submit("Look", role="clerk")
        await run.result()
        retried = Recording(await export(rt, retry := await run.retry()))
        fork = await retry.fork([x for x in retried.steps if x.kind == "model"][-2].id, prompt="Look again.")
        await asyncio.sleep(1)
        await fork.approve()
        forked = Recording(await export(rt, fork))
    effects.clear()
    assert [(await each.replay(Runtime(roles=roles))).output for each in (retried, forked)] == ["Both.", "Other."]
    assert not effects


async def test_its_scripted_model_answers_what_was_recorded_and_says_how_another_request_differs():
    roles = {"clerk": Role(prompt="Be fair.", tools=[refund])}
    recording = await record(ScriptedModel([tool_call("refund", amount="all"), "Sorry."]), roles=roles)
    assert [each.is_error for each in recording.tool_results.values()] == [True]
    async with Runtime(model=recording.model(), roles=roles) as rt:
        other = await rt.run("Order 8 is broken", role="clerk")
        assert await rt.ask("clerk", "Order 7 is broken") == "Sorry."
    assert other.error.kind == "not_recorded"
    assert "+ user: Order 8 is broken" in other.error.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_file_opens_as_editors_save_it(tmp_path, encoding):
    async with Runtime(model=ScriptedModel(["Grüße 👋"]), roles={"w": Role()}) as rt:
        document = await export(rt, await rt.submit("Greet", role="w"))
    text = json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "run.json").write_bytes(text.encode(encoding))
    assert (await Recording.load(tmp_path / "run.json").replay(Runtime(roles={"w": Role()}))).output == "Grüße 👋"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot read"),
        ('{"format": "beamtree-run", "vers', "is not JSON"),
        ('{"steps": []}', "is no exported run"),
        ('{"format": "beamtree-run", "version": 2}', "upgrade beamtree"),
        ('{"format": "beamtree-run", "version": 1, "run": {}}', "is damaged"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, text, words):
    if text:
        (tmp_path / "run.json").write_text(text)
    with pytest.raises(UsageError, match=words) as refused:
        Recording.load(tmp_path / "run.json")
    assert "\n" not in refused.value.message
