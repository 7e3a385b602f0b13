"""A reply that asks in JSON for delegation, as models without tool calls do. It is never taken for an answer."""

from __future__ import annotations

import json
import re
from typing import Any

from runtime.agents._assignment import unfenced
from runtime.agents._context import AgentContext
from runtime.agents._delegation import delegates
from runtime.calls import ModelCall, NextModel
from runtime.model import Reply, ToolCall

_FLAG = re.compile(r"needs?[_ -]?delegation", re.IGNORECASE)
_ASKS = re.compile(
    rf"""{_FLAG.pattern}["']?\s*+:\s*+["']?(?:true|yes|1)\b|["']subagent_type["']\s*+:|"""
    r"""\A\s*+(?:```\w*+\s*+)?\{\s*+"subtasks"\s*+:\s*+\[\s*+\{\s*+"(?:role|task)\"""",
    re.IGNORECASE,
)


def asks_to_delegate(text: str) -> bool:
    """Also if the request stands in prose, is misspelt, or is a tool call written out as text."""
    return "{" in text and _ASKS.search(text) is not None


async def json_as_tool_call(context: AgentContext, call: ModelCall, next: NextModel) -> Reply:
    """The link that turns such a reply into the `parallel_tasks` call that it means."""
    reply = await next(context, call)
    text, agent = reply.message.text, context.process
    if not (reply.stop == "end" and delegates(agent) and asks_to_delegate(text)):
        return reply
    if (arguments := _arguments_in(text, has_schema=agent.assignment.output is not None)) is None:
        return reply  # the loop sends it back
    meant = ToolCall(id="", name="parallel_tasks", arguments=arguments)
    said = "" if unfenced(text).startswith("{") else text
    message = reply.message.model_copy(update={"text": said, "tool_calls": (meant,)})
    return reply.model_copy(update={"message": message, "stop": "tool_calls"})


def only_declines(text: str) -> bool:
    """Whether a reply is the delegation JSON saying that none is needed, with no answer in it."""
    said = _object_in(text) if "needs_delegation" in text and unfenced(text).startswith("{") else None
    return said is not None and unfenced(text).endswith("}") and said.keys() <= {"needs_delegation", "subtasks"}


def _arguments_in(text: str, *, has_schema: bool) -> str | None:
    """They may be wrong: the tool's own check then tells the model how."""
    if (request := _object_in(text)) is None:
        return unfenced(text) if unfenced(text).startswith("{") else None
    flags = [str(request.pop(key)).lower() for key in list(request) if _FLAG.fullmatch(key)]
    asks = {"true", "yes", "1"}.issuperset(flags) if flags else "subtasks" in request and not has_schema
    return json.dumps({"tasks": request["subtasks"]} if "subtasks" in request else request) if asks else None


def _object_in(text: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(text[text.index("{") : text.rindex("}") + 1]))
    except (ValueError, RecursionError):
        return None
