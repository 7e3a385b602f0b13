"""What every protocol shares: a conversation's steps, their validity, and the right answer."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Step = tuple[str, Any]  # ("user", text) | ("calls", ids) | ("result", id) | ("other", None)
dumps = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Reply:
    id: str
    request: Json
    pieces: list[str]  # text chunks, or fragments of the tool's JSON arguments
    tool: str | None
    input_tokens: int


class Invalid(Exception):
    """A request that earns a 400. Arguments: message and, optionally, an error code."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def answer_chunks(prompt: str, chunks: int = 50) -> list[str]:
    return [f"w{i} " for i in range(chunks - 1)] + [f"[{digest(prompt)}]"]


def answer(prompt: str, chunks: int = 50) -> str:
    """The right answer to `prompt`."""
    return "".join(answer_chunks(prompt, chunks))


def validate(steps: list[Step]) -> None:
    """Every tool call needs a unique id and exactly one result, directly after it."""
    seen: set[str] = set()
    pending: set[str] = set()
    for kind, value in [*steps, ("other", "")]:
        if kind == "result":
            if value not in pending:
                raise Invalid(f"tool result without its call: {value}")
            pending.remove(value)
        elif pending:
            raise Invalid(f"tool call without its result: {sorted(pending)}")
        elif kind == "calls":
            for call_id in value:
                if call_id in seen:
                    raise Invalid(f"duplicate tool call id: {call_id}")
                seen.add(call_id)
                pending.add(call_id)


def blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
