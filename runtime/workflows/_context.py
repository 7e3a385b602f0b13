"""What durable code may do."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any, TypeVar, overload

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from registry import Key
from runtime._attachment import Attachment
from runtime._recorded import Raised, codec_of
from runtime._result import Result, RunFailed
from runtime._settings import parse_duration
from runtime._values import Failure, json_of
from runtime.agents import AgentContext, OutputFormat, check_name, check_text, message_of, task_text
from runtime.calls import check_attachments
from runtime.coordination import Team
from runtime.durable import Operation, Replay, outside_a_step
from runtime.errors import UsageError
from runtime.model import ToolCall
from runtime.tools import DurableContext, Endpoint, step_function
from runtime.workflows._approval import approval, as_approved, has_asked
from runtime.workflows._arguments import call_text, shorten_call, unwrapped
from runtime.workflows._ask import cancel_children, perform_ask
from runtime.workflows._send import perform_send
from runtime.workflows._step import bind_context, perform_step

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

Duration = float | str | timedelta

_PROMPT_CHARS = 100_000


@dataclass(frozen=True)
class Context(DurableContext):
    """The calls of durable code. A body or a tool becomes durable code by having a parameter of this type.

    After a crash that code runs again from the top, and each of these calls gives what it gave before. So between
    them the code must do the same every time: no I/O, no clock, no random numbers, no state from outside.
    """

    _replay: Replay = field(repr=False)

    @cached_property
    def deps(self) -> Any:
        """For use in steps: what the code itself reads from it may differ in a replay."""
        return self._agent.deps()

    @cached_property
    def data(self) -> dict[str, Any]:
        return self._agent.data()

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """References to those of the task. A step's context has those of the messages too."""
        return self._agent.process.assignment.attachments or ()

    async def load(self, attachment: Attachment) -> Attachment:
        """Only a step may. One that is given a reference as an argument gets it with its bytes."""
        raise outside_a_step("load an attachment")

    @property
    def endpoint(self) -> Endpoint:
        """Only a step has one, and the clients for it: give its function a parameter that is a ToolContext."""
        raise outside_a_step("call a model through a client")

    def _client(self, sdk: str) -> Any:
        raise outside_a_step("call a model through a client")

    @cached_property
    def account(self) -> str | None:
        return self._agent.account

    @overload
    async def step(self, function: Callable[..., Awaitable[T]], /, *args: object, id: str | None = None) -> T: ...
    @overload
    async def step(self, function: Callable[..., T], /, *args: object, id: str | None = None) -> T: ...
    async def step(self, function: Callable[..., Any], /, *args: object, id: str | None = None) -> Any:
        """Call a function at most once, as a tool is called, and record its result.

        The result is read back from JSON as the function's return type. `id` names the step whatever its function and
        arguments. A function that takes a `Context` is durable code itself, and its steps become this code's.

        Raises:
            Exception: What the function raised, as it was recorded.
            OutcomeUnknown: A crash or its timeout interrupted it. After a crash an idempotent one runs again.
            BeamtreeError: "denied", "not_run" or "unstorable_result".
        """
        tool, annotations = step_function(function)
        call = call_text(tool.name, *unwrapped(tool.function, args))
        if annotations.is_durable:
            approved = None
            if tool.approval or has_asked(self._replay, tool.name):
                asking = partial(_approved, partial(approval, self._replay, tool, annotations, args))
                codec = codec_of(ToolCall | None)
                approved = await self._request(Operation("idempotent", tool.name, call, codec, asking), id)
            function, args = as_approved(tool, annotations, args, approved)
            async with asyncio.timeout(tool.timeout if tool.timeout_is_set else None):
                return await bind_context(function, annotations, args, self)()
        perform = partial(perform_step, self._replay, tool, annotations, args)
        step = Operation("idempotent" if tool.idempotent else "effect", tool.name, call, annotations.result[1], perform)
        return await self._request(step, id)

    @overload
    async def ask(
        self,
        whom: str | Team,
        task: str | BaseModel,
        /,
        *,
        id: str | None = None,
        attachments: Sequence[Attachment] | None = None,
    ) -> str: ...
    @overload
    async def ask(
        self,
        whom: str | Team,
        task: str | BaseModel,
        /,
        output: type[M],
        id: str | None = None,
        *,
        attachments: Sequence[Attachment] | None = None,
    ) -> M: ...
    async def ask(
        self,
        whom: str | Team,
        task: str | BaseModel,
        /,
        output: type[M] | None = None,
        id: str | None = None,
        *,
        attachments: Sequence[Attachment] | None = None,
    ) -> str | M:
        """The whole answer of a role or a team, as text or as an `output` model. Cancelling this cancels them.

        They see this agent's attachments, unless `attachments` names others or, if it is empty, none.

        Raises:
            RunFailed: They gave none.
            BeamtreeError: "unknown_role", "depth_limit" or "agent_limit".
        """
        if not isinstance(whom, str | Team):
            raise UsageError("bad_request", f"ask takes a role's name or a Team, not {whom!r:.80}")
        if output is not None and not (isinstance(output, type) and issubclass(output, BaseModel)):
            raise UsageError("bad_request", f"an ask's output is a class of pydantic model, not {output!r:.80}")
        check_text("task", text := task_text(task), self._agent.limits.task_chars)
        check_attachments(() if attachments is None else attachments, self._agent.limits, loaded=False)
        attached = None if attachments is None else tuple(attachments)
        named = {"attachments": attached} if attached else None
        call = call_text("ask", (whom if isinstance(whom, str) else [each.role for each in whom.roles], text), named)
        perform = partial(perform_ask, self._replay, whom, text, OutputFormat.of(output) if output else None, attached)
        cancel = partial(cancel_children, self._replay, whom)
        result: Result = await self._request(Operation("resumable", "ask", call, codec_of(Result), perform, cancel), id)
        if result.output is None:
            raise RunFailed(result)
        try:
            return await parse_recorded(self, output.model_validate_json, result.output) if output else result.output
        except ValidationError as error:
            why = Failure(kind="invalid_output", message=f"the recorded answer of {whom} is no {error.title}")
            raise RunFailed(result.model_copy(update={"error": why})) from error

    async def receive(
        self, topic: str | None = None, prompt: str | None = None, timeout: Duration | None = None
    ) -> Any:
        """The next message on that topic, as JSON gives it, even if it came earlier. Raises TimeoutError.

        With a `prompt` this is a question to a person, and the run's status is "waiting".
        """
        if topic is not None:
            check_name("topic", topic)
        if prompt is not None:
            check_text("prompt", prompt, _PROMPT_CHARS)
        call, seconds = call_text("receive", () if topic is None else (topic,)), _seconds(timeout)
        wait = Operation("receive", "receive", call, codec_of(Any), seconds=seconds, topic=topic, prompt=prompt)
        return await self._request(wait)

    async def send(self, to: Key | str, message: object, topic: str | None = None, *, id: str | None = None) -> None:
        """As `Runtime.send`, exactly once, waiting for room. Raises UsageError: "not_working" or "unknown_run"."""
        entry = message_of(message, topic, self._agent.limits.task_chars)
        message = from_json(entry.text) if entry.is_json else entry.text  # the code may change its own meanwhile
        perform = partial(perform_send, self._replay, to, message, topic)
        call = call_text("send", (str(to), message), {"topic": topic} if topic else None)
        await self._request(Operation("resumable", "send", call, codec_of(None), perform), id)

    async def sleep(self, duration: Duration) -> None:
        """For seconds, a timedelta, or a duration such as "2d". A long sleep holds no memory, and no drain."""
        seconds = _seconds(duration) or 0.0
        await self._request(Operation("sleep", "sleep", f"sleep({seconds:g})", codec_of(None), seconds=seconds))

    async def now(self) -> datetime:
        """The time, in UTC."""

        async def read_clock(_: Operation) -> str:
            return repr(self._agent.now())

        moment = await self._request(Operation("idempotent", "now", "now()", codec_of(float), read_clock))
        return datetime.fromtimestamp(moment, UTC)

    @property
    def _agent(self) -> AgentContext:
        return self._replay.context  # type: ignore[return-value]

    def _request(self, operation: Operation, id: str | None = None) -> Awaitable[Any]:
        operation.call, operation.whole_call = shorten_call(identity := operation.call)
        if id is not None:
            check_name("step id", id)
            operation.name = identity = id
        if first := (origin := self._agent.run.origin) and origin.first_session:
            # Copied steps name the first session. A fork's has a random name, which stands for nothing else.
            identity, operation.name = (each.replace(self.session, first) for each in (identity, operation.name))
        if on_step := self._agent.services.on_step:
            on_step(self._agent, operation)
        return self._replay.request(operation, identity)


async def parse_recorded(context: Context, parse: Callable[[str], M], text: str) -> M:
    """The parsed model. One whose defaults differ each time, as those of `uuid4` do, is recorded as a step."""
    if (model := parse(text)) == parse(text):
        return model
    try:
        stored = (codec := codec_of(type(model))).encode(model)
    except ValueError:
        return model

    async def give(_: Operation) -> str:
        return stored

    recorded: M = await context._request(Operation("idempotent", "parse", call_text("parse", (text,)), codec, give))
    return recorded


async def _approved(ask: Callable[[Operation], Awaitable[ToolCall | Raised | None]], step: Operation) -> str | Raised:
    return call if isinstance(call := await ask(step), Raised) else json_of(call)


def _seconds(duration: Duration | None) -> float | None:
    """One that has passed, as `due - await ctx.now()` may have, is 0."""
    try:
        if duration is not None and math.isnan(seconds := parse_duration(duration)):
            raise ValueError("nan is not a duration")
    except ValueError as error:
        raise UsageError("bad_request", str(error)) from None
    return None if duration is None else max(seconds, 0.0)
