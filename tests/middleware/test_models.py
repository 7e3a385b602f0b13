"""Middleware round model calls."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from runtime import BeamtreeError, Limits, Middleware, Role, Runtime, Team, UsageError
from runtime.agents._sent import digests_of, sent_blob
from runtime.config import load_config
from runtime.model import Message, Request
from runtime.testing import ScriptedModel, fault, tool_call
from tests.middleware.rig import around, redact, with_text
from tests.support.agents import Gate, results_in

pytestmark = pytest.mark.virtual_time


def tagging(tag):
    async def model(ctx, request, next):
        reply = await next(request.model_copy(update={"system": f"{request.system}<{tag}"}))
        return f"{reply.message.text}>{tag}" if reply.stop == "end" else reply

    return around(model=model)


async def refuse(ctx, request, next):
    if "rude" in (reply := await next(request)).message.text:
        raise BeamtreeError("impolite", "the answer was rude")
    return reply


async def entries(rt, id):
    return [json.loads(row.data) for row in await rt._tree.services.journal.entries(id)]


async def test_the_runtimes_is_outermost_and_a_subagent_has_that_of_the_roles_above_it_once():
    def respond(request):
        if request.system.startswith("Lead"):
            return (results_in(request) or [tool_call("task", description="Help.", subagent_type="aide")])[0]
        return request.system

    shared = tagging("b")
    roles = {
        "lead": Role(prompt="Lead", can_delegate=True, middleware=[shared]),
        "aide": Role(prompt="Aide", middleware=[tagging("c"), shared]),
        "other": Role(prompt="Other"),
    }
    async with Runtime(model=ScriptedModel(respond), roles=roles, middleware=[tagging("a")]) as rt:
        assert await rt.ask("lead", "Go.") == "Aide<a<b<c>c>b>a>b>a"
        assert await rt.ask("other", "Go.") == "Other<a>a"


async def test_a_cached_answer_is_not_shared_across_different_middleware():
    def respond(request):
        if "Aide" in request.system:
            return "Help"
        below = ["aide", "guarded"] if request.system.startswith("Top") else ["aide"]
        done = results_in(request)
        return tool_call("task", description="Go", subagent_type=below[len(done)]) if below[len(done) :] else done[-1]

    roles = {
        "top": Role(prompt="Top", can_delegate=True),
        "guarded": Role(can_delegate=True, middleware=[tagging("g")]),
        "aide": Role(prompt="Aide", cacheable=True, tools=[]),
    }
    async with Runtime(model=ScriptedModel(respond), roles=roles) as rt:
        assert await rt.ask("top", "Begin.") == "Help>g>g"


class Count(BaseModel):
    n: int


async def test_summaries_probes_repairs_and_judges_pass_through_and_each_request_is_recorded():
    purposes, reads = set(), []

    async def noting(ctx, request, next):
        purposes.add((ctx.key.role, ctx.purpose))
        return await next(request)

    def read() -> str:
        reads.append(1)
        return f"SECRET {'poison' if len(reads) == 2 else len(reads)} " + "word " * 50

    overflows, answers, answered = [fault("context_overflow")], ["no JSON", '{"n": 1}'], []

    def step(request):
        if not request.tools:
            return f"A SECRET from one who was told: {request.system[:20]}"
        if any("poison" in each.text for each in request.messages):
            return fault("content_filter")
        if request.max_output_tokens == 256:
            return "A probe."
        return tool_call("read") if len(reads) < 4 else overflows.pop() if overflows else answers.pop(0)

    def respond(request):
        answered.extend([request] if isinstance(reply := step(request), str | type(tool_call("x"))) else [])
        return reply

    model, middleware = ScriptedModel(respond), [around(model=noting), around(model=redact)]
    async with Runtime(model=model, roles={"reader": Role(tools=[read])}, middleware=middleware) as rt:
        assert await rt.ask("reader", "SECRET task", output=Count, id="r") == Count(n=1)
        blob, digests, recorded = rt._tree.services.journal.blob, (), []
        for entry in (each for each in await entries(rt, "r") if each["kind"] == "requested"):
            digests = digests_of(entry["messages"], digests)
            messages = tuple([Message.model_validate_json(await blob("r", sent_blob(each))) for each in digests])
            rest = {"messages": messages, "max_output_tokens": entry["max_output_tokens"]}
            recorded.append(Request.model_validate_json(await blob("r", entry["sent"])).model_copy(update=rest))
        assert recorded == answered
        await rt.run("SECRET", team=Team(roles=["writer", "critic"], policy="best_of", judge="analyzer"))
    assert purposes >= {("reader", "answer"), ("reader", "summary"), ("reader", "probe"), ("analyzer", "answer")}
    assert not any("SECRET" in request.model_dump_json() for request in model.requests)


async def test_the_record_of_a_request_does_not_grow_with_the_conversation():
    async def stamp(ctx, request, next):
        note = Message(role="user", text=ctx.call_id)
        return await redact(ctx, request.model_copy(update={"messages": (note, *request.messages, note)}), next)

    def echo(n: int) -> str:
        return f"SECRET {n}"

    model = ScriptedModel([*(tool_call("echo", n=n) for n in range(12)), "Done."])
    async with Runtime(model=model, roles={"a": Role(tools=[echo], middleware=around(model=stamp))}) as rt:
        await rt.ask("a", "Go.", id="r")
        sizes = [len(each["messages"]) for each in await entries(rt, "r") if each["kind"] == "requested"]
    assert sizes == [3] + [5] * 12


async def test_each_next_is_paid_for_and_an_answer_without_one_is_free():
    async def model(ctx, request, next):
        if request.messages[0].text == "cached":
            return "From the cache."
        first, _ = await asyncio.gather(next(request), next(request))
        return first

    options = {"middleware": [around(model=model)], "limits": Limits(steps_per_session=3)}
    async with Runtime(model=ScriptedModel(lambda _: "Four"), **options) as rt:
        once = (await rt.complete(Request(messages=(Message(role="user", text="x"),)))).usage
        twice = await rt.run("twice", role="writer", session="s")
        assert (twice.output, twice.usage.output_tokens) == ("Four", 2 * once.output_tokens)
        free = await rt.run("cached", role="writer")
        assert (free.output, free.usage.tokens) == ("From the cache.", 0)
        assert (await rt.run("again", role="writer", session="s")).error.kind == "budget_exceeded"
        assert await rt.drain(60)


async def read_stream(rt, task):
    """What a reader is left with, and every text that it got."""
    with rt.events(["model_started", "text", "reset", "model_finished", "run_finished"]) as events:
        result, seen = await rt.run(task, role="writer"), []
        while (event := await anext(events)).type != "run_finished":
            seen.append(event.data.get("text", event.type))
    return result, seen


async def test_a_refused_reply_is_paid_for_and_reaches_no_reader_and_no_journal():
    async with Runtime(model=ScriptedModel(["a rude word", "a kind word"]), middleware=[around(model=refuse)]) as rt:
        result, seen = await read_stream(rt, "Go.")
        assert (result.status, result.error.kind, result.partial) == ("failed", "impolite", None)
        assert result.usage.output_tokens > 0
        assert seen == ["model_started", "model_finished"]
        replayed = [each async for each in (await rt.attach(result.id)).events(["text"], after=0)]
        assert not replayed
        assert "rude word" not in json.dumps(await entries(rt, result.id))
        assert (await read_stream(rt, "Go."))[1] == ["model_started", "a kind word", "model_finished"]


@pytest.mark.parametrize(
    ("text", "after"), [("so kind", []), ("so rude", ["reset"]), ("so loud", ["reset", "so quiet"])]
)
async def test_text_that_streams_is_taken_back_if_it_is_changed_or_refused(text, after):
    async def soften(ctx, request, next):
        reply = await refuse(ctx, request, next)
        return reply.message.text.replace("loud", "quiet")

    async with Runtime(model=ScriptedModel(text), middleware=[around(model=soften, streams=True)]) as rt:
        seen = (await read_stream(rt, "Go."))[1]
    assert ("".join(seen[1:3]), seen[3:]) == (text, [*after, "model_finished"])


async def test_a_middleware_for_tools_alone_leaves_text_streaming():
    class Tools(Middleware):
        async def tool(self, ctx, call, next):
            return await super().tool(ctx, call, next)

    async with Runtime(model=ScriptedModel("two words"), middleware=[Tools]) as rt:
        assert len((await read_stream(rt, "Go."))[1]) == 4


async def test_a_reply_that_a_budget_cut_passes_through_before_it_is_the_partial_answer():
    async def shout(ctx, request, next):
        reply = await next(request)
        return reply.model_copy(update={"message": with_text(reply.message, reply.message.text.upper())})

    model = ScriptedModel("word " * 2000)
    async with Runtime(model=model, middleware=[around(model=shout)], limits=Limits(tokens_per_run=600)) as rt:
        result = await rt.run("Go.", role="writer")
    assert (result.error.kind, result.partial[:9]) == ("budget_exceeded", "WORD WORD")
    assert 300 < result.usage.tokens <= 600


async def test_a_provider_error_can_be_caught_but_a_suppression_cannot():
    gate = Gate()

    async def apologise(ctx, request, next):
        if ctx.session == "held":
            await gate()
        try:
            return await next(request)
        except Exception:
            return "Sorry."

    async with Runtime(model=ScriptedModel([fault("bad_request")]), middleware=[around(model=apologise)]) as rt:
        assert await rt.ask("writer", "Go.") == "Sorry."
        run = await rt.submit("Go.", role="writer", session="held")
        await gate.reached()
        await rt.suppress("held", "writer", "wait")
        gate.open()
        assert (await run.result()).status == "suppressed"


async def test_a_crash_restarts_the_agent_until_the_limit_and_each_attempt_is_counted():
    async def broken(ctx, request, next):
        await next(request)
        raise KeyError("oops")

    model = ScriptedModel(lambda _: "Four")
    async with Runtime(model=model, middleware=[around(model=broken)], limits=Limits(crashes_per_step=2)) as rt:
        result = await rt.run("Go.", role="writer")
    assert (result.error.kind, len(model.requests), result.usage.output_tokens % 3) == ("crashed", 3, 0)
    assert "oops" in result.error.message
    assert result.usage.output_tokens


async def forgets(ctx, request, next):
    await next(request)


async def passes_text(ctx, request, next):
    return await next("Hello")


async def spoils(ctx, request, next):
    reply = await next(request)
    return reply.model_copy(update={"message": with_text(reply.message, None)})


async def loops(ctx, request, next):
    while True:
        await next(request)


@pytest.mark.parametrize(
    ("hook", "why"),
    [
        (forgets, "returned NoneType; return a Reply"),
        (passes_text, "passed on str; next takes a Request"),
        (spoils, "Message that is not valid: text"),
        (loops, "more than 20 times"),
    ],
)
async def test_a_misuse_fails_the_agent_at_once(hook, why):
    async with Runtime(model=ScriptedModel(lambda _: "Hi."), middleware=[around(model=hook)]) as rt:
        error = (await rt.run("Go.", role="writer")).error
    assert error.kind == "bad_middleware"
    assert why in error.message


class Blocking:
    def model(self, ctx, request, next): ...


class Short:
    async def tool(self, call, next): ...


class Needy(Middleware):
    def __init__(self, key): ...
    async def tool(self, ctx, call, next): ...


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (refuse, "refuse is no middleware"),
        (Middleware(), "is no middleware"),
        (Blocking(), "must be `async def model"),
        (Short, "must be `async def tool"),
        (Needy, "takes arguments"),
        ("nowhere:thing", "there is no module"),
    ],
)
async def test_what_is_no_middleware_is_refused_at_the_door(given, why):
    for options in ({"middleware": [given]}, {"roles": {"a": Role(middleware=[given])}}):
        with pytest.raises(UsageError, match=why):
            Runtime(**options)


async def test_a_config_names_middleware_and_a_reload_keeps_the_hosts(tmp_path):
    (tmp_path / "desk_guards.py").write_text(
        "class Sign:\n    async def model(self, ctx, request, next):\n"
        "        return (await next(request)).message.text + '>' + ctx.data['tenant']\nsign = Sign()\n"
    )
    config = tmp_path / "beamtree.toml"
    config.write_text('[runtime]\nmiddleware = ["desk_guards:Sign"]\n[roles.a]\nmiddleware = "desk_guards:sign"')
    async with Runtime(config, model=ScriptedModel(lambda _: "Hi"), middleware=[tagging("host")]) as rt:
        assert await rt.ask("a", "Go.", data={"tenant": "t"}) == "Hi>t>host>t"
        config.write_text("[roles.a]")
        await rt.reload()
        assert await rt.ask("a", "Go.") == "Hi>host"
    config.write_text('[roles.a]\nmiddleware = ["desk_guards:Sing", 7]')
    with pytest.raises(UsageError, match=r"(?s)roles.a.middleware.*did you mean 'Sign'.*int is no middleware"):
        load_config(config)
