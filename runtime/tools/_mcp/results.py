"""From the result of an MCP call to text and attachments."""

from __future__ import annotations

import base64
import json
from contextlib import suppress

from mcp import types

from runtime._attachment import Attachment
from runtime._media import type_of
from runtime.errors import UsageError
from runtime.tools._result import ToolResult


def converted(result: types.CallToolResult) -> ToolResult:
    """Binary content that cannot be attached, such as audio, is named in the text."""
    attachments = [_attachment(block) for block in result.content]
    parts = [
        f"[attached: {x}]" if x else _block_text(block) for block, x in zip(result.content, attachments, strict=True)
    ]
    return ToolResult(_text(result, parts), result.is_error, tuple(filter(None, attachments)))


def _attachment(block: types.ContentBlock) -> Attachment | None:
    """Servers often state a wrong type or none, so the content decides."""
    name = str(block.resource.uri).rpartition("/")[2] if isinstance(block, types.EmbeddedResource) else ""
    with suppress(UsageError, ValueError):
        if media_type := type_of(data := base64.b64decode(_base64_of(block) or "")):
            return Attachment(data, media_type, name)
    return None


def _text(result: types.CallToolResult, parts: list[str]) -> str:
    """The content, and then the structured content unless that only repeats it."""
    if (data := result.structured_content) is not None and not _repeats(data, parts):
        shown = json.dumps(data, ensure_ascii=False)
        for binary in filter(None, map(_base64_of, result.content)):
            shown = shown.replace(json.dumps(binary), '"[not shown]"')
        parts = [*filter(None, parts), shown]
    text = "\n".join(parts)
    if result.is_error:
        return text or "It failed."
    return text if parts else "Done."  # an empty text is a result, such as an empty file


def _repeats(data: object, parts: list[str]) -> bool:
    """Servers repeat it as one block or as a block for each item, and wrap what is no object under a single key."""
    if not parts:
        return False
    values = [_parsed(part) for part in parts]
    forms = [data, *data.values()] if isinstance(data, dict) and len(data) == 1 else [data]
    return data == {} or any(form in (parts, values, *parts, *values) for form in forms)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
        case types.EmbeddedResource():
            return f"[binary resource {block.resource.uri}, not shown]"
        case _:
            return f"[{block.mime_type} {block.type}, not shown]"


def _base64_of(block: types.ContentBlock) -> str | None:
    match block:
        case types.ImageContent(data=data) | types.AudioContent(data=data):
            return data
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=data)):
            return data
    return None
