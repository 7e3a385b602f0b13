"""What takes the place of models, tools, steps and bodies in a replay. Each answers as recorded, at the recorded time.

A call that was not recorded is never answered, so the user's code cannot catch the difference and carry on.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from json import loads
from operator import itemgetter
from typing import Any, NoReturn, cast

from runtime._recorded import Raised
from runtime.agents import FILE_TOOLS, AgentContext
from runtime.calls import CallContext, Caller
from runtime.durable import Operation
from runtime.errors import BeamtreeError
from runtime.middleware import MiddlewareContext, PendingCall
from runtime.model import Reply, Request, Usage
from runtime.providers import Providers
from runtime.steps import Step
from runtime.testing._differences import Comparison, action_of, changed, is_same_action, name_of, no_longer, printable
from runtime.testing._recorded_run import RecordedRun, ReplayTime, reply_with
from runtime.tools import Call, Toolbox, ToolResult, recording


@dataclass(slots=True)
class _ModelCall:
    """One model call on its way through the user's middleware. `final` is the recorded step that ends it."""

    context: MiddlewareContext
    final: Step | None = None


_RESOLUTION = 1e-6  # of virtual time
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+")
_MODEL_CALL: ContextVar[_ModelCall] = ContextVar("model_call")


class Playback:
    """One replay's way through a recording. It is also the outermost middleware.

    The journal has replies and results only as the user's middleware returned them. The replay passes those through
    the middleware again, to see whether it refuses any, and ignores what it changes this time.

    Attributes:
        original: The run as it was recorded.
        difference: The first one that was found between that and the replay, in words.
        stood_in_for: The agents whose body or command has not run.
    """

    def __init__(self, original: RecordedRun, comparison: Comparison) -> None:
        self.original = original
        self._loop = asyncio.get_running_loop()
        self.difference: asyncio.Future[str] = self._loop.create_future()
        self.stood_in_for: set[str] = set()
        self._began = self._loop.time()
        self._comparison = comparison
        self._calls = {agent: list(steps) for agent, steps in original.calls.items()}
        self._bodies = {agent: list(steps) for agent, steps in original.bodies.items()}
        self._steps: dict[str, tuple[Caller, Operation]] = {}
        self._done: dict[str, list[tuple[ReplayTime, Step]]] = {}  # by agent, the latest first
        done = (
            (original.ended_at(each), each)
            for each in original.effects.values()
            if each.kind == "step" and action_of(each)
        )
        for moment, step in sorted(((at, each) for at, each in done if at), key=itemgetter(0), reverse=True):
            self._done.setdefault(step.agent, []).append((moment, step))
        self._answered: set[str] = set()  # by call id
        self._code: set[str] = set()  # the agents that have a body
        self._due: dict[float, list[tuple[int, asyncio.Future[None]]]] = {}

    def differs(self, how: str) -> None:
        if not self.difference.done():
            self.difference.set_result(how)

    async def wait_until(self, moment: ReplayTime | None) -> None:
        """Wait for a moment of the recording; with None, for ever."""
        due: asyncio.Future[None] = self._loop.create_future()
        if moment and self._began + moment.seconds <= self._loop.time() + _RESOLUTION:
            return
        if moment:
            if moment.seconds not in self._due:
                self._loop.call_at(self._began + moment.seconds, self._release, moment.seconds)
            self._due.setdefault(moment.seconds, []).append((moment.seq, due))
        await due

    def _release(self, seconds: float) -> None:
        for _, due in sorted(self._due.pop(seconds), key=lambda each: each[0]):
            if not due.done():
                due.set_result(None)

    def unmade_calls(self) -> list[Step]:
        """The recorded model calls that an agent of the runtime's own has not made."""
        return [calls[0] for agent, calls in self._calls.items() if calls and agent not in self._code]

    async def _stop(self, how: str | None) -> NoReturn:
        """Report a difference, and wait for ever. With None, the recorded agent too was ended while it waited here."""
        if how:
            self.differs(how)
        while True:
            await self.wait_until(None)

    # Models

    async def model(
        self, ctx: MiddlewareContext, request: Request, next: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        token = _MODEL_CALL.set(model_call := _ModelCall(ctx))
        try:
            reply = await next(request)
        finally:
            _MODEL_CALL.reset(token)
        final = model_call.final or await self._answered_by_middleware(ctx)
        calls = self._calls[final.agent]
        if any(each is final for each in calls):  # the middleware then asked again, for a reply that was not kept
            calls[:] = [each for each in calls if each.call_id != final.call_id or each.seq > final.seq]
        await self.wait_until(self.original.ended_at(final))
        answer = self.original.answer_to(final)
        if answer is None and (ending := self.original.endings.get(final.agent)) and ending.error:
            raise BeamtreeError(ending.error.kind, ending.error.message)  # it refused a reply, which was not kept
        return answer if isinstance(answer, Reply) else reply

    async def _answered_by_middleware(self, ctx: MiddlewareContext) -> Step:
        waiting = self._waiting(ctx)
        if not (waiting and waiting[0].details.get("answered_by") == "middleware"):
            await self._stop(f"{_name(ctx.caller)}'s middleware now answers for the model")
        self._calls[waiting[0].agent].remove(waiting[0])
        return waiting[0]

    def _waiting(self, ctx: MiddlewareContext) -> list[Step]:
        calls = self._calls.get(ctx.caller.process.id, ())
        return [each for each in calls if each.details["purpose"] == ctx.purpose]

    async def complete(self, request: Request) -> Reply:
        model_call, original = _MODEL_CALL.get(), self.original
        call = await self._call_for(model_call.context, request)
        (calls := self._calls[call.agent]).remove(call)
        await self.wait_until(original.ended_at(call))
        if isinstance(answer := original.answer_to(call), BeamtreeError):
            raise answer
        later = (each for each in calls if each.call_id == call.call_id and isinstance(original.answer_to(each), Reply))
        model_call.final = call if answer else next(later, call)
        reply = original.answer_to(model_call.final) or reply_with("", call)
        return cast("Reply", reply).model_copy(update={"usage": call.usage or Usage()})

    async def _call_for(self, ctx: MiddlewareContext, request: Request) -> Step:
        """An agent's own steps come in order. The pieces of a summary are asked for side by side."""
        agent, waiting = ctx.caller.process.id, self._waiting(ctx)
        if not waiting:
            if self.original.was_cut_short(agent) and not self._calls.get(agent):
                await self._stop(None)
            last = printable(request.messages[-1].text) if request.messages else ""
            what = "asks the model" if ctx.purpose == "answer" else f"asks the model for a {ctx.purpose}"
            await self._stop(f"{_name(ctx.caller)} now {what}, with no recorded call left. Its last message: {last}")
        for call in waiting[:1] if ctx.purpose == "answer" else waiting:
            if "answered_by" in call.details:
                await self._stop(f"At step {call.id}, {name_of(call)} asks the model, where its middleware answered")
            recorded = None if "kept_from" in call.details else call.request  # other code may have made that one
            if recorded is None or self._comparison.is_same(recorded, request):
                return call
        call = waiting[0]
        difference = self._comparison.difference(cast("Request", call.request), request)
        return await self._stop(f"At step {call.id}, {name_of(call)} sends the model another request.\n{difference}")

    # Tools

    async def tool(
        self, ctx: MiddlewareContext, call: PendingCall, next: Callable[[PendingCall], Awaitable[ToolResult]]
    ) -> ToolResult:
        result, step = await next(call), self.original.effects.get(call.id)
        if step and call.id in self._answered:
            return self.original.result_of(step)
        if step and step.details["attempts"] and call.id not in cast("AgentContext", ctx.caller).process.begun:
            await self._stop(f"{no_longer(step)}\nThe model is told: {printable(result.text)}")
        if step and step.result != result.text and _TIME.sub("", step.result or "") == _TIME.sub("", result.text):
            return self.original.result_of(step)  # the specialists' tools date their reports
        return result

    async def perform(self, call: Call) -> ToolResult:
        context, id = call.context, call.context.call_id
        if isinstance(context, CallContext):
            step = await self._expect(context.caller, id, f"calls {call.tool.name}({context.use.call.arguments})")
        elif id in self._steps:
            step = await self._expect(self._steps[id][0], id, _action_of_step(self._steps[id][1]))
        elif (prompt := self.original.notes.get(f"{id}/prompt")) is None:
            return await self._stop(f"{context.key.role} now has a prompt function, whose text was not recorded")
        else:
            return cast("ToolResult", recording(partial(loads, prompt), call.tool.name, str))
        async with call.deadline:
            await call.announce()
        await self.wait_until(self.original.ended_at(step))
        self._answered.add(id)
        if step.kind == "step":  # `_perform_step` has its outcome
            return cast("ToolResult", recording(lambda: None, call.tool.name, Any))
        return self.original.result_of(step)

    async def _expect(self, caller: Caller, id: str, now: str) -> Step:
        """The recorded step with that id, if it is the same call."""
        step, agent = self.original.effects.get(id), caller.process.id
        if step and is_same_action(action_of(step), now):
            return step
        if step and action_of(step):
            await self._stop(changed(step, now))
        if step:
            await self._stop(f"At step {step.id}, {name_of(step)} now {printable(now)}, which was not run")
        made = {each for log in (caller.process.state.steps or {}).values() for each in log.records}
        made |= {*self._steps, *self._answered}
        others = (x for x in self.original.effects.values() if (x.agent, x.kind) == (agent, "step") and action_of(x))
        if instead := next((each for each in others if each.call_id not in made), None):
            await self._stop(changed(instead, now))
        return await self._stop(None if self.original.was_cut_short(agent) else f"{_name(caller)} now {printable(now)}")

    # Code

    def on_step(self, caller: Caller, operation: Operation) -> None:
        if cast("AgentContext", caller).process.is_workflow:
            self._code.add(caller.process.id)
        if operation.perform:
            operation.perform = partial(self._perform_step, caller, operation.perform)

    async def _perform_step(
        self, caller: Caller, perform: Callable[[Operation], Awaitable[str | Raised]], operation: Operation
    ) -> str | Raised:
        """An `ask` is really made. Any other step goes as far as its approval and its intent."""
        id, is_resumable = operation.id, operation.type == "resumable"
        self._steps[id] = caller, operation
        if is_resumable or (id not in self.original.effects and not self.original.was_cut_short(caller.process.id)):
            await self._expect(caller, id, _action_of_step(operation))
        if is_resumable and operation.on_cancel:
            await self._check_none_skipped(caller, self.original.effects[id])
            return await perform(operation)
        if not is_resumable:  # else it is a `send`, and its message comes from the recording
            await perform(operation)
        if (step := self.original.effects.get(id)) is None:
            return await self._stop(None)
        await self.wait_until(self.original.ended_at(step))
        await self._check_none_skipped(caller, step)
        return self.original.outcomes[id]

    async def _check_none_skipped(self, caller: Caller, step: Step) -> None:
        """By now the code must have made each step that was done before this one began."""
        done, logs = self._done.get(step.agent, []), (caller.process.state.steps or {}).values()
        while done and done[-1][0] < self.original.began_at(step):
            id = (earlier := done.pop()[1]).call_id
            is_made = id in self._steps or any(id in log.records for log in logs)
            if not is_made and earlier.details["scope"] == step.details["scope"]:
                records = (each for log in logs for each in log.records.values() if each.type != "timer")
                new = next((each for each in records if each.id not in self.original.effects), None)
                await self._stop(changed(earlier, f"makes the step {new.call}") if new else no_longer(earlier))

    async def body(self, _: str, context: Any) -> str:
        """In place of a command, or of a body that is not durable code. Either may do anything."""
        self._code.add(agent := context.caller.process.id)
        self.stood_in_for.add(agent)
        if answers := self._bodies.get(agent):
            await self.wait_until(self.original.ended_at(answer := answers.pop(0)))
            return answer.text
        if (ending := self.original.endings.get(agent)) and ending.error and not self.original.was_cut_short(agent):
            await self.wait_until(self.original.ended_at(ending))
            raise BeamtreeError(ending.error.kind, ending.error.message)
        return await self._stop(
            None if self.original.was_cut_short(agent) else f"{_name(context.caller)} now runs a body"
        )


class RecordedProviders(Providers):
    """Providers that answer from the recording, with no key or SDK. The models' settings still hold."""

    def __init__(self, playback: Playback, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._playback = playback

    def check(self, models: str | Sequence[str], *, under_way: bool = False) -> None:
        for model in [models] if isinstance(models, str) else models:
            self.model_settings(model)

    def check_account(self, models: Iterable[str], account: str) -> None:
        pass

    async def complete(self, models: str | Sequence[str], request: Request, **options: Any) -> Reply:
        await options["before_send"]()
        options["observer"].waiting("model", "recording")
        return await self._playback.complete(request)


class RecordedToolbox(Toolbox):
    """A toolbox that answers from the recording. Only our own tools that act within the run really run."""

    def __init__(self, playback: Playback, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._playback = playback

    async def perform(self, call: Call) -> ToolResult:
        return await (super().perform(call) if _acts_within_run(call) else self._playback.perform(call))


def _acts_within_run(call: Call) -> bool:
    if not isinstance(call.context, CallContext) or call.tool.name in (*FILE_TOOLS, "remember", "read_output"):
        return False
    return getattr(call.tool.function, "__module__", "").startswith(("runtime.agents.", "runtime.coordination."))


def _action_of_step(operation: Operation) -> str:
    return f"makes the step {operation.whole_call or operation.call}"


def _name(caller: Caller) -> str:
    return printable(f"{caller.process.key.role}/{caller.process.key.index}")
