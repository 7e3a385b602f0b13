"""The links that end a suppressed caller before it begins a call, and that act on the tokens in its replies."""

from __future__ import annotations

from functools import partial

from runtime.calls._caller import Caller
from runtime.calls._model import ModelCall, NextModel
from runtime.calls._tool import NextTool, ToolUse
from runtime.durable import Halted
from runtime.model import Reply
from runtime.tools import ToolResult


async def model_suppression(caller: Caller, call: ModelCall, next: NextModel) -> Reply:
    """What the tokens did is committed with the reply, so that no replay applies them again."""
    check_not_suppressed(caller)
    call.checks.append(partial(check_not_suppressed, caller))
    reply = await next(caller, call)
    if not (call.is_answer and "[[" in reply.message.text):
        return reply
    caller.check_alive()
    text, writes = caller.obey_tokens(reply.message.text, whole=reply.stop in ("end", "tool_calls"))
    call.writes += writes
    call.had_tokens = text != reply.message.text
    return reply.model_copy(update={"message": reply.message.model_copy(update={"text": text})})


async def tool_suppression(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    check_not_suppressed(caller)
    use.checks.append(partial(check_not_suppressed, caller))
    return await next(caller, use)


def check_not_suppressed(caller: Caller) -> None:
    if held := caller.suppressed():
        raise Halted("suppressed", held.message)
