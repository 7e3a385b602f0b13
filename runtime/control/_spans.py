"""From events to spans, by OpenTelemetry's GenAI conventions.

    invoke_workflow lead            the run
    └─ invoke_agent lead
       ├─ chat some-model
       └─ execute_tool task
          └─ invoke_agent researcher

Spans hold names, ids and counts. An error gives only its kind, since its message may quote a prompt.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanKind, StatusCode, Tracer, set_span_in_context

from runtime.events import Event

MAX_OPEN_RUNS = 100_000  # a run that another process takes over never finishes here

_FINISH_REASONS = {"end": "stop", "tool_calls": "tool_call", "length": "length", "refused": "content_filter"}


@dataclass(slots=True)
class _Agent:
    """An agent's open span, with those of its calls."""

    span: Span
    may_plan: bool
    model_calls: list[tuple[str | None, Span]] = field(default_factory=list)  # by `call_id`, which few have
    tool_calls: dict[str, Span] = field(default_factory=dict)

    def take_model_call(self, id: str | None) -> Span | None:
        place = next((place for place, (own, _) in enumerate(self.model_calls) if own == id), None)
        return None if place is None else self.model_calls.pop(place)[1]

    def end_calls(self, why: str, at: int | None) -> None:
        for span in (*(span for _, span in self.model_calls), *self.tool_calls.values()):
            _end(span, why, at)
        self.model_calls.clear()
        self.tool_calls.clear()


@dataclass(slots=True)
class _Run:
    """A run's open span, with those of its agents."""

    span: Span
    agents: dict[str | None, _Agent] = field(default_factory=dict)
    planners: dict[str | None, Span] = field(default_factory=dict)  # each ends before its steps begin

    def end(self, error: str | None, at: int | None = None) -> None:
        for agent in self.agents.values():
            agent.end_calls("interrupted", at)
            _end(agent.span, "interrupted", at)
        _end(self.span, error, at)


class Spans:
    """The spans that are open, which events begin and end."""

    TYPES = (
        "run_accepted", "run_finished", "agent_started", "agent_finished", "agent_crashed",
        "model_started", "model_finished", "reset", "tool_started", "tool_finished", "approval_requested", "compacted",
    )  # fmt: skip

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._runs: OrderedDict[str | None, _Run] = OrderedDict()

    def record(self, event: Event) -> None:
        run = self._runs.get(event.run)
        if event.type == "run_accepted":
            self._start_run(event)
        elif event.type == "agent_started":
            self._start_agent(event, run or self._start_run(event))
        elif run and event.type == "run_finished":
            _set_outcome(run.span, event.data)
            self._runs.pop(event.run).end(_error_kind(event.data), _time(event))
        elif run and (agent := run.agents.get(event.task)):
            self._record_step(event, run, agent)

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].end("interrupted")

    def _record_step(self, event: Event, run: _Run, agent: _Agent) -> None:
        data, at = event.data, _time(event)
        match event.type:
            case "model_started":
                agent.model_calls.append((data.get("call_id"), self._start_model_call(event, agent)))
            case "model_finished" if span := agent.take_model_call(data.get("call_id")):
                _end_model_call(span, data, at)
            case "reset" if agent.model_calls:
                agent.model_calls[0][1].add_event("beamtree.reset", timestamp=at)
            case "tool_started":
                attributes = {"gen_ai.tool.name": data["name"], "gen_ai.tool.call.id": data["call_id"]}
                span = self._start("execute_tool", data["name"], event, _under(agent.span), attributes)
                agent.tool_calls[data["call_id"]] = span
            case "tool_finished" if data["call_id"] in agent.tool_calls:
                _end(agent.tool_calls.pop(data["call_id"]), "tool_error" if data["is_error"] else None, at)
            case "approval_requested":
                agent.span.add_event("beamtree.approval_requested", {"gen_ai.tool.name": data["name"]}, at)
            case "compacted":
                agent.span.add_event("beamtree.compacted", timestamp=at)
            case "agent_crashed":
                agent.span.add_event("beamtree.agent_crashed", {"beamtree.restarting": data["restarting"]}, at)
                agent.end_calls("crashed", at)
            case "agent_finished":
                agent.end_calls(_error_kind(data) or "interrupted", at)
                _set_outcome(agent.span, data)
                if agent.may_plan:
                    run.planners[event.task] = NonRecordingSpan(agent.span.get_span_context())
                _end(run.agents.pop(event.task).span, _error_kind(data), at)

    def _start_run(self, event: Event) -> _Run:
        """A run is accepted in its submitter's context, and so joins that trace. A resumed one starts a new trace."""
        resumed = event.type != "run_accepted"
        name = event.data.get("team") or event.data["role"]
        attributes = {"gen_ai.workflow.name": name, "beamtree.resumed": resumed}
        span = self._start("invoke_workflow", name, event, Context() if resumed else None, attributes)
        run = self._runs[event.run] = _Run(span)
        if len(self._runs) > MAX_OPEN_RUNS:
            self._runs.popitem(last=False)[1].end("interrupted")
        return run

    def _start_agent(self, event: Event, run: _Run) -> None:
        if known := run.agents.get(event.task):  # its session has restarted
            known.end_calls("interrupted", _time(event))
            return
        data = event.data
        parent = run.agents.get(data["parent"])
        planner = run.planners.get(data["parent"], run.span)
        above = parent.tool_calls.get(data.get("call_id", ""), parent.span) if parent else planner
        attributes = {"gen_ai.agent.name": data["role"], "beamtree.key": event.key, "beamtree.depth": event.depth}
        span = self._start("invoke_agent", data["role"], event, _under(above), attributes)
        run.agents[event.task] = _Agent(span, may_plan=not data.get("call_id"))

    def _start_model_call(self, event: Event, agent: _Agent) -> Span:
        provider, model = _split(event.data["models"][0])
        attributes = {"gen_ai.provider.name": provider, "gen_ai.request.model": model}
        return self._start("chat", model, event, _under(agent.span), attributes)

    def _start(
        self, operation: str, name: str, event: Event, parent: Context | None, attributes: Mapping[str, Any]
    ) -> Span:
        common: dict[str, Any] = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": event.session,
            "beamtree.run": event.run,
        }
        kind = SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL
        return self._tracer.start_span(
            f"{operation} {name}", parent, kind, {**common, **attributes}, start_time=_time(event)
        )


def _end_model_call(span: Span, data: Mapping[str, Any], at: int) -> None:
    if usage := data["usage"]:
        provider, model = _split(data["model"])  # a fallback may have answered
        span.set_attributes(
            {
                "gen_ai.provider.name": provider,
                "gen_ai.response.model": model,
                "gen_ai.response.finish_reasons": [_FINISH_REASONS[data["stop"]]],
                "gen_ai.usage.input_tokens": usage["input_tokens"],
                "gen_ai.usage.output_tokens": usage["output_tokens"],
                "gen_ai.usage.cache_read.input_tokens": usage["cached_tokens"],
                "beamtree.cost": usage["cost"],
            }
        )
    _end(span, _error_kind(data), at)


def _set_outcome(span: Span, data: Mapping[str, Any]) -> None:
    """Tokens stand on model calls alone, since backends add them up over a trace."""
    span.set_attributes({"beamtree.status": data["status"], "beamtree.cost": data["usage"]["cost"]})


def _end(span: Span, error: str | None, at: int | None) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR, error)
    span.end(at)


def _error_kind(data: Mapping[str, Any]) -> str | None:
    return data["error"]["kind"] if data["error"] else None


def _split(model: str) -> tuple[str, str]:
    provider, _, name = model.partition("/")
    return provider, name or provider


def _under(span: Span) -> Context:
    return set_span_in_context(span, Context())


def _time(event: Event) -> int:
    return int(event.at * 1e9)
