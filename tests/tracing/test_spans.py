import asyncio

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from runtime import Runtime
from runtime.agents import Role
from runtime.control import _spans, tracing
from runtime.coordination import Team
from runtime.events import Event, EventBus
from runtime.providers import ProviderSettings
from runtime.testing import ScriptedModel, crash, fault, hang, tool_call


def paths(spans):
    """Each span's name after those of its ancestors."""
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return sorted(map(path, spans))


def named(spans, name):
    return [span for span in spans if span.name == name]


def delegate(role, task):
    return tool_call("task", subagent_type=role, description=task)


async def test_parallel_subagents_nest_under_the_call_that_started_each(spans):
    model = ScriptedModel([[delegate("writer", "Write"), delegate("critic", "Judge")], "One", "Two", "Done"])
    async with Runtime(model=model) as rt:
        await rt.ask("coordinator", "Lead")

    calls = {
        span.context.span_id: span.attributes["gen_ai.tool.call.id"] for span in named(spans(), "execute_tool task")
    }
    [writer], [critic] = named(spans(), "invoke_agent writer"), named(spans(), "invoke_agent critic")
    assert (calls[writer.parent.span_id], calls[critic.parent.span_id]) == ("call_1", "call_2")


async def test_a_team_is_one_trace_with_its_members_side_by_side(spans):
    teams = {"review": Team(roles=["writer", "critic"], policy="all")}
    async with Runtime(model=ScriptedModel(lambda _: "Fine"), teams=teams) as rt:
        await rt.run("Look", team="review")

    assert [path for path in paths(spans()) if "chat" not in path] == [
        "invoke_workflow review",
        "invoke_workflow review > invoke_agent critic",
        "invoke_workflow review > invoke_agent writer",
    ]


async def test_a_model_call_names_the_fallback_that_answered_with_its_usage(spans):
    prices = {"small": {"input_price": 3, "output_price": 15}}
    providers = {
        "main": ProviderSettings(wire=ScriptedModel([fault("out_of_money")])),
        "spare": ProviderSettings(wire=ScriptedModel(["Twelve chars"]), models=prices),
    }
    async with Runtime(providers=providers, model=["main/large", "spare/small"]) as rt:
        result = await rt.run("Hello", role="writer", session="s")

    [call] = named(spans(), "chat large")
    assert call.kind is SpanKind.CLIENT
    assert result.usage.cost > 0
    assert dict(call.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": "s",
        "gen_ai.provider.name": "spare",
        "gen_ai.request.model": "large",
        "gen_ai.response.model": "small",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": result.usage.input_tokens,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "beamtree.cost": result.usage.cost,
        "beamtree.run": result.id,
    }


async def test_a_run_joins_its_submitters_trace_and_no_later_run_does(spans):
    async with Runtime(model=ScriptedModel(lambda _: "Fine")) as rt:
        with trace.get_tracer("host").start_as_current_span("request"):
            await rt.ask("writer", "First", session="s")
        await rt.ask("critic", "Second", session="s")

    assert [path for path in paths(spans()) if path.endswith("chat scripted")] == [
        "invoke_workflow critic > invoke_agent critic > chat scripted",
        "request > invoke_workflow writer > invoke_agent writer > chat scripted",
    ]


async def test_failures_give_their_kind_and_no_span_holds_any_text(spans):
    async def lookup(name: str) -> str:
        raise ValueError(f"no {name}")

    script = [["SECRET reply", tool_call("lookup", name="SECRET argument")], fault("bad_request", after="SECRET")]
    roles = {"clerk": Role(prompt="SECRET prompt", tools=[lookup])}
    async with Runtime(model=ScriptedModel(script), roles=roles) as rt:
        await rt.run("SECRET task", role="clerk")

    failed = {s.name: s.attributes["error.type"] for s in spans() if s.status.status_code is StatusCode.ERROR}
    assert failed == {
        "execute_tool lookup": "tool_error",
        "chat scripted": "bad_request",
        "invoke_agent clerk": "bad_request",
        "invoke_workflow clerk": "bad_request",
    }
    assert "SECRET" not in "".join(span.to_json() for span in spans())


async def test_a_crash_ends_the_call_under_way_and_the_agents_span_goes_on(spans):
    async with Runtime(model=ScriptedModel([hang(after="So"), "Done"])) as rt:
        with rt.events(["text"]) as texts:
            run = await rt.submit("Hello", role="writer", session="s")
            await anext(texts)
        await crash(rt.registry, "s/writer/0")
        await run.result()

    [agent] = named(spans(), "invoke_agent writer")
    assert [call.attributes.get("error.type") for call in named(spans(), "chat scripted")] == ["crashed", None]
    assert [event.name for event in agent.events] == ["beamtree.agent_crashed"]
    assert agent.status.is_ok


async def test_a_stop_ends_the_open_spans_and_the_resumed_run_starts_a_new_trace(spans, tmp_path):
    async with Runtime(state_dir=tmp_path, model=ScriptedModel([hang(after="So")])) as rt:
        with rt.events(["text"]) as texts:
            await rt.submit("Hello", role="writer", id="job")
            await anext(texts)
        await rt.drain(0)
    assert [span.attributes["error.type"] for span in spans()] == ["interrupted"] * 3

    async with Runtime(state_dir=tmp_path, model=ScriptedModel(["Done"])) as rt:
        await (await rt.attach("job")).result()

    before, after = named(spans(), "invoke_workflow writer")
    assert (before.attributes["beamtree.resumed"], after.attributes["beamtree.resumed"]) == (False, True)
    assert after.attributes["beamtree.run"] == "job"
    assert after.attributes["beamtree.status"] == "completed"


async def test_a_cancelled_run_leaves_no_span_open(spans):
    started = asyncio.Event()

    async def forever() -> str:
        started.set()
        await asyncio.Event().wait()

    model = ScriptedModel([delegate("clerk", "Wait"), tool_call("forever")])
    async with Runtime(model=model, roles={"clerk": Role(tools=[forever])}) as rt:
        run = await rt.submit("Lead", role="coordinator")
        await started.wait()
        await run.cancel()
        await run.result()
        errors = {span.name: span.attributes.get("error.type") for span in spans() if span.name != "chat scripted"}

    assert len(errors) == 5
    assert set(errors.values()) == {"cancelled"}


def test_runs_that_never_finish_here_are_let_go_oldest_first(spans, monkeypatch):
    monkeypatch.setattr(_spans, "MAX_OPEN_RUNS", 2)
    with tracing(bus := EventBus()):
        for run in "abcd":
            bus.publish_nowait(Event("run_accepted", "s", run, data={"role": "writer"}))
        assert [span.attributes["beamtree.run"] for span in spans()] == ["a", "b"]


def test_nothing_listens_without_a_tracer_provider():
    with tracing(bus := EventBus()):
        assert not any(bus._listeners.values())
