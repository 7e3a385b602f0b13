"""Text too long for a model's context: stored as a blob of its run, and read on by handle."""

from __future__ import annotations

import hashlib
import json
from typing import Annotated

from pydantic import Field

from runtime._values import encodable
from runtime.calls._caller import Caller
from runtime.calls._tool import CallContext, NextTool, ToolUse
from runtime.journal import Keep
from runtime.tools import ToolResult, built_in_tool

_NOTE_CHARS = 200


async def large_outputs(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    result = await next(caller, use)
    if len(result.text) <= (most := caller.limits.tool_output_chars) or use.delegates or use.tool is read_output:
        return result
    handle, write = store_output(caller.run.id, result.text)
    use.writes.append(write)
    use.shows_handle = True
    return ToolResult(_page(result.text, handle, 0, most), result.is_error, result.attachments)


def store_output(run: str, text: str) -> tuple[str, Keep]:
    """The text's handle, and the write that stores it. Only those who were shown a handle can know it."""
    data = encodable(text).encode()
    digest = hashlib.sha256(data).hexdigest()[:16]
    return f"{run}#{digest}", Keep(run, digest, data)


def pointer(handle: str, offset: int = 0) -> str:
    return f"read_output(handle={json.dumps(handle, ensure_ascii=False)}, offset={offset})"


def _page(text: str, handle: str, offset: int, chars: int) -> str:
    """A part of the text that, with its note on how to read on, is about `chars` long at most."""
    end = offset + max(chars - _NOTE_CHARS - len(handle), chars // 2, 1)
    if end >= len(text):
        return text[offset:]
    return f"{text[offset:end]}\n[Characters {offset} to {end} of {len(text)}. For more: {pointer(handle, end)}]"


@built_in_tool(idempotent=True, timeout=None)
async def read_output(context: CallContext, handle: str, offset: Annotated[int, Field(ge=0)] = 0) -> str | ToolResult:
    """Read on in a long output of which you were shown only a part.

    Args:
        handle: As given in the note at the end of that part.
        offset: The character to start from.
    """
    run, _, digest = handle.rpartition("#")
    journal, own = context.caller.services.journal, context.caller.run
    copied = await journal.blob(own.id, digest) if own.origin else None  # the run that it names may have gone
    if (data := copied or await journal.blob(run, digest)) is None:
        return ToolResult(f"There is no output with the handle {handle!r}, or it is no longer kept.", is_error=True)
    return _page(data.decode(), handle, offset, context.caller.limits.tool_output_chars)
