"""Tells an SDK's retry of a request from another request that is equal to it, so that no call is paid for twice."""

from __future__ import annotations

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_KEPT = 64  # ended calls. A retry comes within seconds


@dataclass(slots=True, eq=False)
class EndpointCall(Generic[T]):
    """One call, which goes on if its request's connection is lost.

    Attributes:
        attempt: Of the latest request for it: how many the SDK says that it made before.
        waiters: The requests that wait for it.
        is_sent: Its reply has been written to a connection, which is not to say that it was read.
    """

    digest: bytes
    attempt: int
    result: asyncio.Future[T]
    waiters: int = 0
    is_sent: bool = False


class EndpointCalls(Generic[T]):
    """A program's calls that are under way, and the latest of those that have ended."""

    def __init__(self) -> None:
        self.under_way: dict[EndpointCall[T], None] = {}
        self._ended: deque[EndpointCall[T]] = deque(maxlen=_KEPT)

    def add(self, digest: bytes, attempt: int, result: asyncio.Future[T]) -> EndpointCall[T]:
        self.under_way[call := EndpointCall(digest, attempt, result)] = None
        result.add_done_callback(lambda _: self._end(call))
        return call

    def retried(self, digest: bytes, attempt: int) -> EndpointCall[T] | None:
        """The call that a request repeats, if any.

        Any request takes over an equal one that was given up. One that says it is a retry may also have outrun the
        news of that, or have missed the reply by a moment.
        """
        equal = [each for each in (*self.under_way, *reversed(self._ended)) if each.digest == digest]
        given_up = (each for each in equal if not (each.waiters or each.is_sent))
        if call := next(given_up, None) or next((each for each in equal if each.attempt < attempt), None):
            call.attempt = attempt
        return call

    def _end(self, call: EndpointCall[T]) -> None:
        del self.under_way[call]
        if not call.result.cancelled():
            self._ended.append(call)
