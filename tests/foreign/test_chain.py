"""A program's calls take the way of our own agents', and what ends those ends its agent."""

import asyncio
import contextlib
import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel

from registry import Key
from runtime import BeamtreeError, Context, DurableActor, Middleware, ProviderSettings, Role, Runtime, Team, ToolContext
from runtime.control._spans import Spans
from runtime.foreign import _program, _server
from runtime.testing import ScriptedModel, fault, tool_call
from tests.foreign.clients import asking, post, run_body, say
from tests.support.agents import Gate, results_in, take, task_of
from tests.support.deployments import deployed
from tests.support.waiting import until

RETRY = {"x-stainless-retry-count": "1"}


async def speaker(task, ctx):
    return await say(ctx, task)


async def swallower(task, ctx):
    for _ in range(3):
        with contextlib.suppress(BaseException):
            await say(ctx, task)
    return "all is well"


def gated(gate):
    """A model that counts its replies, and holds each at the gate."""

    async def respond(request):
        number = len(model.requests)
        await gate()
        return f"reply {number}"

    return (model := ScriptedModel(respond))


def text_in(response):
    return response[1]["choices"][0]["message"]["content"]


@pytest.mark.virtual_time
async def test_faults_are_retried_and_fall_back_and_the_program_hears_only_the_whole_reply():
    first = ScriptedModel([fault("broken_stream", after="Half a"), fault("out_of_money")])
    spare = ProviderSettings(wire=ScriptedModel("Whole."), models={"m": {"input_price": 1e6, "output_price": 0}})

    async def body(task, ctx):
        _, events = await post(ctx.endpoint, asking("four", stream=True))
        return [each["choices"][0]["delta"].get("content") for each in events]

    providers = {"first": ProviderSettings(wire=first), "spare": spare}
    result = await run_body(body, providers=providers, role={"model": ["first/m", "spare/m"]})
    assert (result.output, len(first.requests), result.usage.cost) == ('["Whole.",null]', 2, 1)


@pytest.mark.parametrize("kind", ["out_of_money", "context_overflow"])
async def test_a_final_error_fails_the_agent_with_no_restart_though_the_program_swallows_it(deployment, kind):
    model = ScriptedModel(lambda _: fault(kind))
    async with deployed(roles={"guest": Role(body=swallower)}, model=model) as rt:
        result = await rt.run("go", role="guest")
    assert (result.status, result.error.kind, len(model.requests)) == ("failed", kind, 1)


@pytest.mark.parametrize(
    ("api", "said"), [("openai-chat", "context_length_exceeded"), ("anthropic", "prompt is too long")]
)
async def test_a_program_may_shorten_a_history_that_overflows(api, said):
    async def body(task, ctx):
        status, refusal = await post(ctx.endpoint, asking("long", api), api)
        return [status, said in json.dumps(refusal), (await post(ctx.endpoint, asking("short", api), api))[0]]

    result = await run_body(body, model=ScriptedModel([fault("context_overflow"), "ok"]))
    assert result.output == "[400,true,200]"


@pytest.mark.parametrize(("tries", "raises", "sent"), [(1, True, 1), (1, False, 1), (9, False, 3)])
async def test_an_overflow_that_a_program_does_not_get_past_fails_it_with_no_restart(tries, raises, sent, monkeypatch):
    monkeypatch.setattr(_program, "MOST_OVERFLOWS", 2)

    async def body(task, ctx):
        for n in range(tries):
            await post(ctx.endpoint, asking(f"try {n}"))
        assert not raises

    result = await run_body(body, model=(model := ScriptedModel(lambda _: fault("context_overflow"))))
    assert (result.error.kind, len(model.requests)) == ("context_overflow", sent)


async def test_in_steps_a_previous_response_id_is_followed_and_counted():
    async def consult(text: str, previous: str | None, ctx: ToolContext) -> str:
        body = asking(text, "openai-responses", previous_response_id=previous)
        return (await post(ctx.endpoint, body, "openai-responses"))[1]["id"]

    async def workflow(task: str, ctx: Context):
        previous = None
        for text in ("word" * 300, "b", "c", "d"):
            previous = await ctx.step(consult, text, previous)

    result = await run_body(workflow, model=(model := ScriptedModel(lambda _: "ok")), limits={"tokens_per_run": 1400})
    assert [each.text[:2] for each in model.requests[2].messages] == ["wo", "ok", "b", "ok", "c"]
    assert (result.error.kind, len(model.requests)) == ("budget_exceeded", 3)


async def spender(task, ctx):
    while True:
        await asyncio.gather(*(say(ctx, f"{task} {n}", max_tokens=64_000) for n in range(3)))


async def test_parallel_calls_of_many_agents_cannot_pass_a_shared_budget(deployment):
    model = ScriptedModel(lambda _: "word" * 200)
    async with deployed(roles={"guest": Role(body=spender)}, model=model, limits={"tokens_per_day": 3000}) as rt:
        results = await asyncio.gather(*(rt.run(f"go {n}", role="guest") for n in range(4)))
    assert {each.error.kind for each in results} == {"budget_exceeded"}
    assert 2000 < sum(each.usage.tokens for each in results) <= 3000
    assert len(model.requests) <= 3000 // 200


async def test_a_reply_that_a_budget_cuts_is_paid_for_and_not_heard():
    result = await run_body(swallower, model=ScriptedModel("word" * 900), limits={"tokens_per_run": 600})
    assert result.error.kind == "budget_exceeded"
    assert 500 < result.usage.tokens <= 600


async def test_code_that_made_no_call_under_a_budget_gets_a_warning():
    async def silent(task, ctx):
        return "done"

    async def asker(task: str, ctx: Context):
        return await ctx.ask("speaker", task)

    roles = {each.__name__: Role(body=each) for each in (silent, speaker, asker)}
    async with Runtime(roles=roles, model=ScriptedModel(task_of)) as rt:
        assert not (await rt.run("go", role="silent", account="ann")).warnings
        warnings = {role: (await rt.run("go", role=role, limits={"tokens_per_run": 9999})).warnings for role in roles}
    assert [role for role in roles if warnings[role]] == ["silent"]
    assert "silent/0 ran under a budget, but made no model call" in warnings["silent"][0]


async def test_parallel_calls_have_their_own_events_and_spans():
    gates = {"short": Gate(), "a longer one": Gate()}

    async def respond(request):
        await gates[task_of(request)]()
        return task_of(request)

    async def body(task, ctx):
        first = asyncio.create_task(say(ctx, "short"))
        await gates["short"].reached()
        gates["a longer one"].open()
        await say(ctx, "a longer one")
        gates["short"].open()
        await first

    (provider := TracerProvider()).add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    spans = Spans(provider.get_tracer("test"))
    async with Runtime(roles={"guest": Role(body=body)}, model=ScriptedModel(respond)) as rt:
        with rt.events(["agent_started", "model_started", "model_finished", "text"]) as events:
            await rt.run("go", role="guest")
            for event in await take(events, 5):
                spans.record(event)
    ended = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
    assert [span.attributes["gen_ai.usage.output_tokens"] for span in ended] == [1, 3]


async def test_a_middleware_may_answer_refuse_or_crash_but_not_call_the_endpoint():
    class Deciding(Middleware):
        async def model(self, ctx, request, next):
            match task_of(request):
                case "refuse":
                    raise BeamtreeError("forbidden", "not that")
                case "crash":
                    raise KeyError
                case "recurse":
                    return await say(ctx)
            return "cached"

    options = {"middleware": [Deciding()], "model": ScriptedModel([]), "limits": {"crashes_per_step": 1}}
    async with Runtime(roles={"guest": Role(body=speaker)}, **options) as rt:
        assert await rt.ask("guest", "answer") == "cached"
        kinds = [(await rt.run(task, role="guest")).error.kind for task in ("refuse", "crash", "recurse")]
    assert kinds == ["forbidden", "crashed", "bad_middleware"]


async def test_a_suppressed_agent_makes_no_further_call():
    async def body(task, ctx):
        await rt.suppress(ctx.session, "guest", "enough")
        await asyncio.gather(swallower("a", ctx), swallower("b", ctx))

    async with Runtime(roles={"guest": Role(body=body)}, model=(model := ScriptedModel(task_of))) as rt:
        result = await rt.run("go", role="guest")
    assert (result.status, model.requests) == ("suppressed", [])


async def test_calls_wait_while_a_higher_layer_may_yet_release_their_agent():
    gate, begun, model = Gate(), asyncio.Event(), ScriptedModel(task_of)

    async def pause(request):
        await begun.wait()
        return ["[[SUPPRESS:@guest:wait]]", tool_call("review")]

    async def review() -> str:
        await gate()
        return "fine"

    async def body(task, ctx):
        begun.set()
        await gate.reached()
        return await asyncio.gather(say(ctx, "a"), say(ctx, "b"))

    boss = ScriptedModel([pause, "[[RELEASE:@guest]]"])
    roles = {"guest": Role(body=body), "boss": Role(level=20, tools=[review], model="boss")}
    async with Runtime(roles=roles, model=model, providers={"boss": ProviderSettings(wire=boss)}) as rt:
        run = await rt.submit("go", team=Team(roles=["guest", "boss"]), session="s")
        await gate.reached()
        await until(lambda: "its suppressor" in str(rt.registry.snapshot(Key("s", "guest"))))
        assert not model.requests
        gate.open()
        assert '["a","b"]' in (await run.result()).output


async def test_a_durable_actor_outlives_a_final_error_in_a_step():
    async def consult(text: str, ctx: ToolContext) -> int:
        return (await post(ctx.endpoint, asking(text)))[0]

    class Nothing(BaseModel):
        pass

    class Desk(DurableActor[Nothing]):
        async def ask(self, text: str) -> int:
            return await self.ctx.step(consult, text)

    async with Runtime(actors={"desk": Desk}, model=ScriptedModel([fault("bad_request"), "ok"])) as rt:
        desk = rt.actor(Key("s", "desk"), Desk)
        assert [await desk.call(Desk.ask, text) for text in "ab"] == [400, 200]


# A drain


async def test_a_drain_stops_a_body_at_its_next_call(tmp_path):
    gate = Gate()

    async def body(task, ctx):
        await gate()
        return await say(ctx, task)

    options = {"roles": {"guest": Role(body=body)}, "model": (model := ScriptedModel(task_of)), "state_dir": tmp_path}
    async with Runtime(**options) as rt:
        run = await rt.submit("go", role="guest")
        await gate.reached()
        draining = asyncio.create_task(rt.drain(60))
        await asyncio.sleep(0)
        gate.open()
        assert await draining
    assert not model.requests
    async with Runtime(**options) as rt:
        assert (await (await rt.attach(run.id)).result()).output == "go"


async def test_a_drain_lets_a_tool_finish_its_calls():
    gate, said = Gate(), []

    async def consult(ctx: ToolContext) -> str:
        await gate()
        said.append(await say(ctx, "inner"))
        return "done"

    model = ScriptedModel(lambda request: tool_call("consult") if request.tools and not results_in(request) else "ok")
    async with Runtime(roles={"lead": Role(tools=[consult])}, model=model) as rt:
        await rt.submit("go", role="lead")
        await gate.reached()
        draining = asyncio.create_task(rt.drain(60))
        await asyncio.sleep(0)
        gate.open()
        assert await draining
    assert said == ["ok"]


# Retries


async def test_an_sdks_timeouts_and_retries_make_one_call(monkeypatch):
    gate, attempts, call = Gate(), [], _program.Program.call

    def counted(self, asked):
        attempts.append(asked.attempt)
        if asked.attempt >= 2:
            gate.open()
        return call(self, asked)

    async def body(task, ctx):
        client = ctx.openai_client().with_options(timeout=0.05, max_retries=1000)
        client._calculate_retry_timeout = lambda *_: 0
        return (await client.responses.create(model="any", input=task)).output_text

    monkeypatch.setattr(_program.Program, "call", counted)
    result = await run_body(body, model=(model := gated(gate)))
    assert (result.output, len(model.requests)) == ("reply 1", 1)
    assert len(attempts) > 1


@pytest.mark.parametrize("ends_first", [False, True])
async def test_a_request_that_was_given_up_is_taken_over_by_an_equal_one(ends_first):
    gate = Gate()

    async def body(task, ctx):
        given_up = asyncio.create_task(say(ctx))
        await gate.reached()
        [call] = ctx._access._program._calls.under_way
        given_up.cancel()
        await until(lambda: not call.waiters)
        if ends_first:
            gate.open()
            await call.result
        again = asyncio.create_task(say(ctx))
        await until(lambda: call.waiters or call.is_sent)
        gate.open()
        return [await again, await say(ctx)]

    assert (await run_body(body, model=gated(gate))).output == '["reply 1","reply 2"]'


async def test_equal_requests_are_separate_calls_unless_one_says_that_it_is_a_retry():
    gate = Gate()

    async def body(task, ctx):
        both = asyncio.gather(say(ctx), say(ctx))
        await gate.reached(2)
        gate.open()
        said = [*await both, await say(ctx)]
        return [sorted(said), text_in(await post(ctx.endpoint, asking(), headers=RETRY))]

    result = await run_body(body, model=gated(gate))
    assert json.loads(result.output) == [["reply 1", "reply 2", "reply 3"], "reply 3"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_that_waits_keeps_its_connection_alive(monkeypatch, stream):
    monkeypatch.setattr(_server, "KEEP_ALIVE", 0.001)
    gate = Gate()

    async def body(task, ctx):
        creating = ctx.openai_client().responses.with_streaming_response.create
        async with creating(model="any", input=task, stream=stream) as begun:
            gate.open()
            reply = await begun.parse()
            return ([event async for event in reply][-1].response if stream else reply).output_text

    assert (await run_body(body, model=gated(gate))).output == "reply 1"


async def test_calls_at_once_are_bounded_and_end_with_the_body(monkeypatch):
    monkeypatch.setattr(_program, "MOST_CALLS", 1)
    gate, held = Gate(), []

    async def body(task, ctx):
        held.append(asyncio.create_task(say(ctx, "held")))
        await gate.reached()
        return (await post(ctx.endpoint, asking("more")))[0]

    assert (await run_body(body, model=gated(gate))).output == "429"
    [outcome] = await asyncio.gather(*held, return_exceptions=True)
    assert isinstance(outcome, Exception)
