"""A tool call, and the links that keep its effect from being silently repeated: the intent first, the result after."""

from __future__ import annotations

import asyncio
import hashlib
import operator
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from registry import Key
from runtime._attachment import Attachment, references
from runtime.calls._attachments import check_attachments, keep_attachments, load_attachment
from runtime.calls._caller import Access, Caller
from runtime.durable import Entry
from runtime.errors import UsageError
from runtime.journal import Write
from runtime.model import Message, ToolCall
from runtime.tools import Endpoint, Tool, ToolContext, ToolResult


class Intended(Entry):
    """The entry that is committed just before a tool begins.

    With no `Returned` after it, nobody knows whether the tool ran.
    It has `arguments` if a middleware gave the call others than the model's.
    """

    kind: Literal["intended"] = "intended"
    call_id: str
    durable: bool = False
    arguments: str | None = Field(default=None, exclude_if=lambda value: value is None)


class Returned(Entry):
    """The entry for a tool call's result. The flags are those of `ToolUse`; format 1 has neither."""

    kind: Literal["returned"] = "returned"
    message: Message
    shows_handle: bool | None = None
    in_vain: bool = False
    warning: str | None = Field(default=None, exclude_if=operator.not_)

    @classmethod
    def of(cls, call: ToolCall, result: ToolResult, *, shows_handle: bool = False, in_vain: bool = False) -> Returned:
        message = Message(role="tool", call_id=call.id, text=result.text, is_error=result.is_error)
        if result.attachments:
            message = message.model_copy(update={"attachments": references(result.attachments)})
        return cls(message=message, shows_handle=shows_handle, in_vain=in_vain)


@dataclass(slots=True)
class ToolUse:
    """One call of a tool.

    Attributes:
        call: As it is to run.
        written: As the model's history has it.
        position: In its reply.
        begun: The calls of its caller that may have begun.
        delegates: It only waits for children, whose work a drain waits for instead, and bounds its own result.
        checks: Each may raise to refuse the call, until it begins.
        approval: Whether it needs one, if a middleware has said so.
        after_change: Called when an operator has changed its arguments, before it runs.
        shows_handle: Its result names an output that is stored aside.
        in_vain: It was to delegate, and reached no child.
    """

    call: ToolCall
    written: ToolCall
    tool: Tool
    position: int
    begun: set[str]
    delegates: bool = False
    checks: list[Callable[[], None]] = field(default_factory=list)
    writes: list[Write | Entry] = field(default_factory=list)
    after_commit: Callable[[], Awaitable[None]] | None = None
    shows_handle: bool = False
    in_vain: bool = False
    approval: bool | None = None
    after_change: Callable[[], None] | None = None

    @property
    def other_arguments(self) -> str | None:
        """Those that a middleware gave it."""
        return None if self.call.arguments == self.written.arguments else self.call.arguments


class LiveContext(ToolContext):
    """The context of the user's code that runs in this process. Its nth message has the same id in every attempt.

    What it adds are no fields, so that `asdict` gives the ids alone, and a copy or a pickle those, data and account.
    """

    def __init__(self, session: str, run: str, key: Key, call_id: str, caller: Caller) -> None:
        super().__init__(session, run, key, call_id)
        self.caller = caller
        self._sent = count()

    def __reduce__(self) -> tuple[object, ...]:
        ids = self.session, self.run, self.key, self.call_id
        return ToolContext, ids, {"data": self.data, "account": self.account}

    @cached_property
    def deps(self) -> Any:
        return self.caller.deps()

    @cached_property
    def data(self) -> dict[str, Any]:
        return self.caller.data()

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        return self.caller.attachments()

    async def load(self, attachment: Attachment) -> Attachment:
        if not isinstance(attachment, Attachment):
            raise UsageError("bad_attachment", f"load takes one of ctx.attachments, not {attachment!r:.40}")
        if (loaded := await load_attachment(self.caller, attachment)) is None:
            raise UsageError("bad_attachment", f"neither this run nor its session has {attachment}; attach it again")
        return loaded

    @cached_property
    def account(self) -> str | None:
        return self.caller.account

    @property
    def endpoint(self) -> Endpoint:
        return self._access.endpoint

    def _client(self, sdk: Literal["openai", "anthropic"]) -> Any:
        return self._access.client(sdk)

    @cached_property
    def _access(self) -> Access:
        return self.caller.open_access(self.call_id)

    async def send(self, to: Key | str, message: object, topic: str | None = None) -> None:
        id = hashlib.sha256(f"{self.run}\0{self.call_id}\0{next(self._sent)}".encode()).hexdigest()[:32]
        self.caller.check_alive()
        await self.caller.post(to, message, topic, id)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            is_durable = name in ("step", "ask", "receive", "sleep", "now")
            remedy = "; annotate the parameter as `Context`" if is_durable else ""
            raise AttributeError(f"a ToolContext has no {name!r}{remedy}")


class BodyContext(LiveContext):
    """The context of one run of a body. Make it in the body's task, and close it there."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller.run.session, caller.run.id_for_effects, caller.process.key, caller.process.id, caller)
        self._task = asyncio.current_task()

    def close(self) -> None:
        if "_access" in vars(self):
            self._access.close()

    @cached_property
    def _access(self) -> Access:
        return self.caller.open_access("", self._task)


class CallContext(LiveContext):
    """The context of the runtime's own tools, which act through their caller's."""

    def __init__(self, caller: Caller, use: ToolUse) -> None:
        super().__init__(caller.run.session, caller.run.id_for_effects, caller.process.key, use.call.id, caller)
        self.use = use


NextTool = Callable[[Caller, ToolUse], Awaitable[ToolResult]]


async def journalled(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    try:
        result = await next(caller, use)
        returned = Returned.of(use.call, result, shows_handle=use.shows_handle, in_vain=use.in_vain)
        if result.attachments:
            returned = _with_attachments(caller, use, returned, result)
        await caller.commit(returned, *use.writes)
    finally:
        caller.end_work()
    if use.after_commit:
        await use.after_commit()
    return result


def _with_attachments(caller: Caller, use: ToolUse, returned: Returned, result: ToolResult) -> Returned:
    """The tool has had its effect, so attachments beyond the limits cost only themselves."""
    try:
        check_attachments(result.attachments, caller.limits, loaded=False)
    except UsageError as error:
        warning = f"the attachments that {use.call.name} returned are not shown: {error.message}"
        update = {"text": f"{result.text}\n[Error: {warning}]".lstrip(), "attachments": ()}
        return returned.model_copy(update={"message": returned.message.model_copy(update=update), "warning": warning})
    use.writes += keep_attachments(caller.run.id, result.attachments)
    return returned


async def recovery(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    if use.call.id in use.begun and not (use.tool.idempotent or _is_replayed(caller, use)):
        return interrupted(use.call)
    return await next(caller, use)


def _is_replayed(caller: Caller, use: ToolUse) -> bool:
    """A tool that has only now become durable code may have had effects that no step recorded."""
    return use.tool.signature.is_durable and use.call.id in (caller.process.state.steps or ())


def interrupted(call: ToolCall) -> ToolResult:
    return ToolResult.outcome_unknown(call.name, "a crash interrupted the call, and it was not repeated")


def changes_to(caller: Caller, id: str) -> dict[str, str]:
    """What the event of a call's start says if an operator changed its arguments."""
    answer = caller.process.state.answers.get(id)
    return {"arguments": answer.arguments} if answer and answer.arguments else {}


async def tool_events(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    caller.check_may_work()
    await caller.publish("tool_started", name=use.call.name, call_id=use.call.id, **changes_to(caller, use.call.id))
    result = await next(caller, use)
    about = {"name": use.call.name, "call_id": use.call.id, "is_error": result.is_error}
    use.after_commit = lambda: caller.publish("tool_finished", **about)
    return result


async def run_tool(caller: Caller, use: ToolUse) -> ToolResult:
    """The end of the chain. The intent is committed once the call has its place in a pool."""
    call = use.call

    async def before_start() -> None:
        for check in (caller.check_may_work, *use.checks):
            check()
        if not use.delegates:
            await caller.begin_work()
        await caller.commit(Intended(call_id=call.id, arguments=use.other_arguments))
        use.begun.add(call.id)

    if use.tool.signature.is_durable:
        for check in use.checks:
            check()
        if call.id not in use.begun:
            await caller.commit(Intended(call_id=call.id, durable=True, arguments=use.other_arguments))
            use.begun.add(call.id)
        return await caller.run_durable_tool(use.tool, call)
    context = CallContext(caller, use)
    with caller.waiting("delegating" if use.delegates else "tool", f"tool {call.name}") as wait:
        wait.repeats = use.tool.idempotent and not use.delegates
        return await caller.services.toolbox.run(use.tool, call.arguments, context, before_start, caller.may_begin)
