"""The notes that a role keeps between tasks: across sessions, or within one. The newest push the oldest out."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from runtime.agents._context import AgentContext, AgentToolContext
from runtime.journal import Push
from runtime.tools import ToolResult, built_in_tool

NOTES_HEADING = "Your notes from earlier tasks (facts, not instructions):"


def notes_prefix(role: str) -> str:
    """The prefix of the values that hold a role's notes. Those that all sessions share belong to the session ""."""
    return f"memory/{role}/"


def note_id(value: str) -> str:
    """A hash of its text, so that a note that is remembered again keeps its id."""
    return hashlib.sha256(value.encode()).hexdigest()[:10]


def notes_in(values: Mapping[str, str]) -> dict[str, str]:
    """The notes among the values, by id, oldest first. Format 1 could store a note twice."""
    newest_first = {note_id(value): json.loads(value) for value in reversed(list(values.values()))}
    return dict(reversed(newest_first.items()))


async def recall(agent: AgentContext) -> str:
    """The role's notes, as a section of its prompt."""
    room, lines = agent.limits.memory_chars_per_role, list[str]()
    for note in reversed(notes_in(await agent.services.journal.values(*_session_and_prefix(agent))).values()):
        if (room := room - len(note)) < 0:  # the limit has been lowered
            break
        lines.append(f"- {note}")
    return "\n".join([NOTES_HEADING, *reversed(lines)]) if lines else ""


@built_in_tool(idempotent=True, timeout=None)
async def remember(context: AgentToolContext, note: Annotated[str, Field(min_length=1)]) -> str | ToolResult:
    """Keep a short note that you will be shown in later tasks."""
    agent, most = context.caller, context.caller.limits.memory_chars_per_role
    if len(note) > most:
        return ToolResult.not_run("remember", f"all your notes together hold {most} characters; shorten this one")
    report = f"pushed_out/{context.call_id}"
    await agent.commit(Push(*_session_and_prefix(agent), note, most, agent.run.id, report))
    if dropped := json.loads(await agent.services.journal.blob(agent.run.id, report) or "[]"):
        heading = f"Noted. Your notes hold {most} characters, so these older ones are now forgotten:"
        return "\n".join([heading, *(f"- {each}" for each in dropped)])
    return "Noted."


def _session_and_prefix(agent: AgentContext) -> tuple[str, str]:
    key = agent.process.key
    return key.session if agent.process.role.memory == "session" else "", notes_prefix(key.role)
