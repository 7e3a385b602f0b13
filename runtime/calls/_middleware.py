"""The links that hand a call to the user's middleware. They are not async, so that they cost nothing without any."""

from __future__ import annotations

from collections.abc import Awaitable

from runtime.calls._caller import Caller
from runtime.calls._model import ModelCall, NextModel
from runtime.calls._tool import NextTool, ToolUse
from runtime.model import Reply
from runtime.tools import ToolResult


def model_middleware(caller: Caller, call: ModelCall, next: NextModel) -> Awaitable[Reply]:
    return caller.middleware.model(caller, call, next) if caller.middleware else next(caller, call)


def tool_middleware(caller: Caller, use: ToolUse, next: NextTool) -> Awaitable[ToolResult]:
    return caller.middleware.tool(caller, use, next) if caller.middleware else next(caller, use)
