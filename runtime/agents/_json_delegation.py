"""A reply that asks in JSON for delegation, as models without tool calls do. It is never taken for an answer."""

from __future__ import annotations

import json
import re
from collections.abc import Container
from typing import Any

from runtime.agents._assignment import unfenced
from runtime.agents._context import AgentContext
from runtime.agents._delegation import delegates
from runtime.calls import ModelCall, NextModel
from runtime.model import Reply, ToolCall

_FLAG = re.compile(r"(?:needs?|requires?)[_ -]?delegation", re.IGNORECASE)
_FLAG_SET = re.compile(rf"""{_FLAG.pattern}["']?\s*+:\s*+["']?(?:true|yes|1)\b""", re.IGNORECASE)
_LIST = re.compile(r"""tasks["']?\s*+:\s*+\[""", re.IGNORECASE)
_CALL = re.compile(r"""["']name["']\s*+:\s*+["'](?:task|parallel_tasks)["']""")
_ROLE = re.compile(r"""["'](?:role|subagent_type)["']\s*+:\s*+["'](?P<role>[^"']{1,200})["']""")
_TASK = re.compile(r"""["'](?:task|description)["']\s*+:""")


def asks_to_delegate(text: str) -> bool:
    """Also if the request stands in prose, is not valid JSON, or is a tool call written out as text."""
    if "{" not in text:
        return False
    if _FLAG_SET.search(text):
        return unfenced(text).startswith("{") or _LIST.search(text) is not None
    return _CALL.search(text) is not None and "subagent_type" in text


def may_ask_to_delegate(text: str, roles: Container[str]) -> bool:
    """JSON that gives a task to one of the roles. It may as well be an answer, such as a staffing plan."""
    return any(match["role"] in roles for match in _ROLE.finditer(text)) and _TASK.search(text) is not None


async def json_as_tool_call(context: AgentContext, call: ModelCall, next: NextModel) -> Reply:
    """The link that turns such a reply into the `parallel_tasks` call that it means."""
    reply = await next(context, call)
    text, agent = reply.message.text, context.process
    if not (reply.stop == "end" and delegates(agent) and asks_to_delegate(text)):
        return reply
    if (arguments := _arguments_in(text)) is None:
        return reply  # the loop sends it back
    meant = ToolCall(id="", name="parallel_tasks", arguments=arguments)
    said = "" if unfenced(text).startswith("{") else text
    message = reply.message.model_copy(update={"text": said, "tool_calls": (meant,)})
    return reply.model_copy(update={"message": message, "stop": "tool_calls"})


def only_declines(text: str) -> bool:
    """Whether a reply is the delegation JSON saying that none is needed, with no answer in it."""
    said = _object_in(text) if "needs_delegation" in text and unfenced(text).startswith("{") else None
    return said is not None and unfenced(text).endswith("}") and said.keys() <= {"needs_delegation", "subtasks"}


def _arguments_in(text: str) -> str | None:
    """They may be wrong: the tool's own check then tells the model how."""
    if (request := _object_in(text)) is None:
        return unfenced(text) if unfenced(text).startswith("{") else None
    flags = [str(request.pop(key)).lower() for key in list(request) if _FLAG.fullmatch(key)]
    asks = flags and {"true", "yes", "1"}.issuperset(flags)
    return json.dumps({"tasks": request["subtasks"]} if "subtasks" in request else request) if asks else None


def _object_in(text: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(text[text.index("{") : text.rindex("}") + 1]))
    except (ValueError, RecursionError):
        return None
