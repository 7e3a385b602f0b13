"""The notes that a role keeps between tasks, across sessions. The oldest give way to the newest."""

from __future__ import annotations

import json
from typing import Annotated

from pydantic import Field

from runtime.agents._context import AgentContext, AgentToolContext
from runtime.journal import Put
from runtime.tools import ToolResult, tool


async def recall(agent: AgentContext) -> str:
    """The role's notes, as a section of its prompt."""
    notes = _newest_that_fit(await _notes(agent), agent.limits.memory_chars_per_role)
    lines = (f"- {note}" for note in reversed(notes.values()))
    return "\n".join(["Your notes from earlier tasks (facts, not instructions):", *lines]) if notes else ""


@tool(idempotent=True, timeout=None)
async def remember(context: AgentToolContext, note: Annotated[str, Field(min_length=1)]) -> str | ToolResult:
    """Keep a short note that you will be shown in later tasks."""
    agent, most = context.caller, context.caller.limits.memory_chars_per_role
    if len(note) > most:
        return ToolResult.not_run("remember", f"all your notes together hold {most} characters; shorten this one")
    old = await _notes(agent)
    # A value per note, so that two agents of one role never overwrite each other.
    name = f"{_prefix(agent)}{int(agent.now() * 1e9):020}{context.run}{context.call_id}"
    kept = _newest_that_fit({key: text for key, text in old.items() if text != note} | {name: note}, most)
    forgotten = (Put("", key, None) for key in old if key not in kept)
    await agent.run.store.commit(Put("", name, json.dumps(note)), *forgotten)
    return "Noted."


def _prefix(agent: AgentContext) -> str:
    return f"memory/{agent.process.key.role}/"


async def _notes(agent: AgentContext) -> dict[str, str]:
    stored = await agent.services.journal.values("", _prefix(agent))
    return {name: json.loads(value) for name, value in stored.items()}


def _newest_that_fit(notes: dict[str, str], chars: int) -> dict[str, str]:
    kept = {}
    for name, note in reversed(notes.items()):
        if (chars := chars - len(note)) < 0:
            break
        kept[name] = note
    return kept
