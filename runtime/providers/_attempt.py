"""One request under its permit: watched for silence, and relayed to the caller's observer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from runtime.model import Reply, Request
from runtime.providers._settings import ProviderSettings
from runtime.providers._think_tags import ThinkFilter, without_think_tags
from runtime.providers._wire import Fault, Quota, Send

LONGEST_REQUEST = 3600.0  # keep-alive pings must not hold a permit for ever


class CallObserver(Protocol):
    """Follows a call. An exception from it ends the call."""

    def waiting(self, what: str, provider: str) -> None:
        """`what` is "setup", "queue", "rate_limited", "circuit_open", "backoff", or "model" once a request is sent."""

    async def text(self, chunk: str) -> None: ...

    async def reset(self, reason: str) -> None:
        """Forget the text so far: its request had a fault of the kind `reason`, or is "truncated" and made again."""


class Attempt:
    """One request to one model, and the `Listener` of its stream.

    A chunk only notes the time. One timer looks at that note when it fires, and sets itself again if need be.
    """

    __slots__ = (
        "_began", "_heard_at", "_loop", "_observer", "_on_quotas", "_opening", "_relaying", "_settings", "_timer",
        "spoke",
    )  # fmt: skip

    def __init__(
        self, settings: ProviderSettings, observer: CallObserver | None, on_quotas: Callable[[Sequence[Quota]], None]
    ) -> None:
        self.spoke = False
        self._settings = settings
        self._observer = observer
        self._on_quotas = on_quotas
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._heard_at: float | None = None
        self._relaying = False
        self._opening = ThinkFilter() if observer else None  # until the answer has begun

    async def run(self, send: Send, model: str, name: str, request: Request) -> Reply:
        """`name` is "provider/model". Raises Fault."""
        reply = without_think_tags(await self._send(send, model, request), name)
        if self._observer and self._opening and self.spoke and reply.message.text:  # it was held back in vain
            await self._observer.text(reply.message.text)
        return reply

    async def _send(self, send: Send, model: str, request: Request) -> Reply:
        try:
            async with asyncio.timeout(None) as limit:
                self._watch(limit)
                try:
                    return await send(model, request, self)
                finally:
                    self._timer.cancel()
        except TimeoutError:
            if not limit.expired():
                raise
        raise Fault("stalled", self._explain_stall())

    def heard(self) -> None:
        self._heard_at = self._loop.time()

    def quotas(self, quotas: Sequence[Quota]) -> None:
        self._on_quotas(quotas)

    async def text(self, chunk: str) -> None:
        self.spoke = self._relaying = True
        if self._opening:
            chunk = self._opening.feed(chunk)
            self._opening = None if self._opening.done else self._opening
        if self._observer and chunk:
            await self._observer.text(chunk)
        self._relaying, self._heard_at = False, self._loop.time()

    def _due(self, now: float) -> float:
        if self._relaying:  # a slow observer is not a silent server
            return now + self._settings.stream_idle
        if self._heard_at is None:
            return self._began + self._settings.first_byte
        return min(self._heard_at + self._settings.stream_idle, self._began + LONGEST_REQUEST)

    def _watch(self, limit: asyncio.Timeout, *, suspected: bool = False) -> None:
        now = self._loop.time()
        if (left := self._due(now) - now) > 1e-3:
            self._timer = self._loop.call_later(min(left, self._settings.stream_idle), self._watch, limit)
        elif suspected:
            limit.reschedule(now)
        else:  # if it was the loop that stood still, the bytes are there, and a turn of it delivers them
            self._timer = self._loop.call_later(1e-3, lambda: self._watch(limit, suspected=True))

    def _explain_stall(self) -> str:
        if self._heard_at is None:
            return f"no answer within {self._settings.first_byte:g} s; raise first_byte if the model is that slow"
        if self._loop.time() - self._began >= LONGEST_REQUEST:
            return f"the stream had not ended after {LONGEST_REQUEST:g} s"
        return f"the stream went silent for {self._settings.stream_idle:g} s; raise stream_idle if that is normal"
