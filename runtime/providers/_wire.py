"""The interface between a call and whatever answers it: an SDK, the local server or a scripted model."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self, runtime_checkable

from runtime.errors import BeamtreeError
from runtime.model import Reply, Request

Measure = Literal["requests", "tokens", "input-tokens", "output-tokens"]
Blame = Literal["messages", "filter", "attachments"]

OUTAGES = frozenset({"server_error", "unreachable", "broken_stream", "stalled"})
"""The faults that count against a provider's circuit."""

RETRIED = OUTAGES | {"rate_limited", "bad_reply"}

MEND_JSON = "Reply with only the corrected JSON."
"""Ends the message that sends an invalid answer back. A wire that has withheld the schema enforces it from then on."""


class Fault(BeamtreeError):
    """One request failed. Its `kind` decides what happens next, unless `retry` overrules it.

    `down`: the server itself said that it is unavailable, so neither the request nor the config is to blame.
    `blame`, of a "bad_request": its "messages" may be the cause, a content "filter" refused them, or the server named
    their "attachments".
    `allowed_cap`: the request's output cap was refused, and this lower one is worth trying.
    """

    def __init__(
        self,
        kind: str,
        message: str,
        *,
        retry_after: float | None = None,
        retry: bool | None = None,
        down: bool = False,
        blame: Blame | None = None,
    ) -> None:
        super().__init__(kind, message)
        self.retry_after = retry_after
        self.down = down
        self.blame = blame
        self.allowed_cap: int | None = None
        self.retry = kind in RETRIED if retry is None else retry

    def reworded(self, message: str) -> Self:
        return type(self)(
            self.kind, message, retry_after=self.retry_after, retry=self.retry, down=self.down, blame=self.blame
        )


class MessagesRefused(BeamtreeError):
    """A "bad_request" that the content, the shape or the length of the messages may have caused.

    A refusal that they cannot have caused, such as an unknown model or a bad parameter, is a plain BeamtreeError.
    `filtered`: the server named a content filter. `longest`: no request this long has worked on `model` since this
    process started, so the cause may be an overflow.
    """

    def __init__(self, message: str, model: str, longest: bool, filtered: bool) -> None:
        super().__init__("bad_request", message)
        self.model = model
        self.longest = longest
        self.filtered = filtered

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.message, self.model, self.longest, self.filtered)


@dataclass(frozen=True, slots=True)
class Quota:
    """One limit, as a response's headers state it. `reset` is the seconds until all of it is available again."""

    measure: Measure
    limit: float
    remaining: float
    reset: float | None


class Listener(Protocol):
    """Hears how one request is going."""

    def heard(self) -> None:
        """Bytes arrived that complete no text, so the stream is not silent."""

    def quotas(self, quotas: Sequence[Quota]) -> None: ...

    async def text(self, chunk: str) -> None: ...


Send = Callable[[str, Request, Listener], Awaitable[Reply]]
"""A wire's `send`."""


@runtime_checkable
class Wire(Protocol):
    """Whatever answers a request."""

    async def send(self, model: str, request: Request, listener: Listener) -> Reply:
        """Make one request, with no retries. Raise `Fault` unless the reply is complete."""
