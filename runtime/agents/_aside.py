"""Text too long for a model's context: stored aside in the journal, and read on by handle."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from runtime.agents._incarnation import AgentContext
from runtime.agents._past import ASIDE
from runtime.journal import Append, Write
from runtime.tools import ToolResult, tool

if TYPE_CHECKING:
    from runtime.agents._crew import Crew

POINTER = "read_output(handle="
_NOTE_CHARS = 200


def store_aside(crew: Crew, text: str) -> tuple[str, list[Write]]:
    """The text's handle, and the writes that store it. Only those who were shown a handle can know it."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    writes: list[Write] = []
    if digest not in crew.stored_aside:
        crew.stored_aside.add(digest)
        writes.append(Append(crew.run, ASIDE + digest, 0, json.dumps(text)))
    return f"{crew.run}#{digest}", writes


def pointer(handle: str, offset: int = 0) -> str:
    return f"{POINTER}{json.dumps(handle, ensure_ascii=False)}, offset={offset})"


def page(text: str, handle: str, offset: int, chars: int) -> str:
    """A part of the text that, with its note on how to read on, is about `chars` long at most."""
    end = offset + max(chars - _NOTE_CHARS - len(handle), chars // 2, 1)
    if end >= len(text):
        return text[offset:]
    return f"{text[offset:end]}\n[Characters {offset} to {end} of {len(text)}. For more: {pointer(handle, end)}]"


@tool(idempotent=True, timeout=None)
async def read_output(context: AgentContext, handle: str, offset: Annotated[int, Field(ge=0)] = 0) -> str | ToolResult:
    """Read on in a long output of which you were shown only a part.

    Args:
        handle: As given in the note at the end of that part.
        offset: The character to start from.
    """
    run, _, digest = handle.rpartition("#")
    entries = await context.crew.services.journal.entries(run, ASIDE + digest)
    if not entries:
        return ToolResult(f"There is no output with the handle {handle!r}, or it is no longer kept.", is_error=True)
    return page(json.loads(entries[0].data), handle, offset, context.agent.limits.tool_output_chars)
