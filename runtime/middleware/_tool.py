"""A tool call through the user's middleware, which is outside approval: a person sees what they made of it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from runtime._values import encodable
from runtime.calls import Caller, NextTool, ToolUse, needs_approval
from runtime.durable import Halted
from runtime.errors import BeamtreeError
from runtime.middleware._api import MiddlewareContext, PendingCall
from runtime.middleware._invocation import Hook, Invocation, misuse
from runtime.model import ToolCall
from runtime.tools import ToolResult, result_of


class _ArgumentsChanged(BeamtreeError):
    """An operator has changed them, so the call starts again from the top, as it would have if its run were parked."""


async def call_tool(hooks: Sequence[Hook], caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    """An exception ends the agent. Its other calls that have begun finish first, and no more begin."""

    def check_others() -> None:
        if caller.failure:
            raise caller.failure

    def start_again() -> None:
        raise _ArgumentsChanged("arguments_changed", "an operator changed the arguments, so the call starts again")

    use.checks.append(check_others)
    use.after_change = start_again
    try:
        try:
            result = await _ToolInvocation(hooks, caller, use, next).result()
        except _ArgumentsChanged:
            result = await _ToolInvocation(hooks, caller, use, next).result()
    except Exception as error:
        if not (isinstance(error, Halted) or caller.failure):  # a suppression may yet be lifted
            caller.failure = error
            caller.wake()
        raise
    caller.run.questions.pop(use.call.id, None)  # it may have answered while the call waited for approval
    use.in_vain &= result.is_error
    return result


class _ToolInvocation(Invocation[PendingCall, ToolResult]):
    def __init__(self, hooks: Sequence[Hook], caller: Caller, use: ToolUse, next: NextTool) -> None:
        super().__init__(hooks, MiddlewareContext(caller, use.call.id, "tool"))
        self._use = use
        self._perform = next
        self._one_at_a_time = asyncio.Lock()
        self._result: ToolResult | None = None

    async def result(self) -> ToolResult:
        tool = self._use.tool
        return await self.run(PendingCall(**vars(self._use.written), approval=tool.approval, tool=tool))

    async def attempt(self, call: PendingCall) -> ToolResult:
        """The arguments that a person was shown, or that a crash interrupted, win over any that it is given now."""
        use, caller = self._use, self.caller
        async with self._one_at_a_time:
            has_begun = call.id in use.begun
            is_resumed = has_begun and self._result is None
            is_settled = is_resumed or needs_approval(caller, call.id, False)
            if self._result and has_begun and (use.tool.signature.is_durable or not use.tool.idempotent):
                if not is_settled and call.arguments != use.call.arguments:
                    why = "called next again with other arguments, but it has run; make the tool idempotent"
                    raise misuse(self.hooks[-1], f"for {call.name} {why}")
                return self._result
            if not is_settled:
                use.call = use.call.model_copy(update={"arguments": call.arguments})
            use.approval = call.approval and not is_resumed  # a denial could not say that it was not run
            use.writes.clear()
            if finished := use.after_commit:
                use.after_commit = None
                await finished()
            self._result = ToolResult.outcome_unknown(call.name, "a middleware stopped waiting for it")
            try:
                self._result = await self._perform(caller, use)
            except Exception as error:  # a tool's own failures are results
                self.stop = error
                raise
            if call.id in use.begun:  # a drain waits for its result to be recorded
                caller.services.drain.enter(self.owner, caller.run.session)
            return self._result

    def passed_on(self, value: object, given: PendingCall) -> PendingCall:
        if not isinstance(value, ToolCall):
            raise TypeError(f"{type(value).__name__}; next takes the call, or call.replace(...)")
        if (value.id, value.name) != (given.id, given.name):
            raise ValueError("a call with another id or name; only its arguments and approval can change")
        call = given.replace(arguments=value.arguments, approval=getattr(value, "approval", None))
        if not (isinstance(call.arguments, str) and isinstance(call.approval, bool)):
            raise TypeError("a call that is not valid; arguments are a mapping or JSON text, and approval is a bool")
        return call.replace(arguments=encodable(call.arguments) or "{}")

    def returned(self, value: object) -> ToolResult:
        if not isinstance(value, ToolResult | str):
            raise TypeError(f"{type(value).__name__}; return a ToolResult, as next does, or text")
        return result_of(value)
