"""What the fake service can be told to do."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any

FAULTS = ("p500", "p529", "p_reset", "p_error", "p_truncate", "p_stall")


def option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Config:
    """Each field is both a command-line flag and a key for POST /control."""

    seed: int = option(0, "seed for the fault draws")
    chunks: int = option(50, "text chunks in an answer")
    tool_rounds: int = option(0, "call a tool until the conversation holds this many results")
    tool: str = option("", "tool to call (default: the first one offered)")
    context_chars: int = option(0, "reject a longer context with 400 (0: no limit)")
    latency: float = option(0.0, "seconds before the first byte")
    chunk_delay: float = option(0.0, "seconds between stream events (0: one write)")
    rps: float = option(0.0, "requests per second, burst of one second (0: no limit)")
    concurrency: int = option(0, "requests served at once (0: no limit)")
    retry_after: float = option(1.0, "seconds announced with each 429")
    grace: float = option(0.25, "seconds after a 429 before arrivals count as early")
    p500: float = option(0.0, "share answered 500")
    p529: float = option(0.0, "share answered 529")
    p_reset: float = option(0.0, "share cut half way by a TCP reset")
    p_error: float = option(0.0, "share ended half way by an error event")
    p_truncate: float = option(0.0, "share ended half way, cleanly, without the final events")
    p_stall: float = option(0.0, "share that go silent half way, for ever")
    outage: bool = option(False, "answer every request 503")
    record: int = option(0, "keep this many of the latest requests for GET /requests")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, kind = getattr(self, spec.name), type(spec.default)
            if type(value) is not kind and (kind, type(value)) != (float, int):
                raise ValueError(f"{spec.name} must be of type {kind.__name__}")
            if kind in (int, float) and not 0 <= value < math.inf:
                raise ValueError(f"{spec.name} must be finite and not negative")
        if self.chunks < 1 or sum(getattr(self, name) for name in FAULTS) > 1 + 1e-9:
            raise ValueError("chunks must be at least 1, and fault shares must sum to at most 1")
