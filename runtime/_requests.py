"""The asking end of a channel on which requests are numbered, and replies come back in any order.

    with requests.open(None) as request:
        send(request.number, question)
        return await request.wait()  # until `requests.answer(number, reply)`

`_serving` is the other end. Only the standard library is imported, since the commands' client uses this.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Request(Generic[T]):
    """One request, with whatever its channel needs to remember `about` it."""

    __slots__ = ("_reply", "about", "number")

    def __init__(self, number: int, about: T) -> None:
        self.number = number
        self.about = about
        self._reply: asyncio.Future[object] = asyncio.get_running_loop().create_future()

    def settle(self, reply: object) -> None:
        """End the wait. Only the first reply counts."""
        if not self._reply.done():
            self._reply.set_result(reply)

    async def wait(self) -> Any:
        """The reply. One that is an exception is raised."""
        if isinstance(reply := await self._reply, Exception):
            raise reply
        return reply


class Requests(Generic[T]):
    """The requests that the other end has yet to answer.

    `withdraw` tells that end of one whose caller has left, as by a timeout. `closed_error` makes the error of each
    request once the channel is closed.
    """

    def __init__(self, withdraw: Callable[[Request[T]], object], closed_error: Callable[[], Exception]) -> None:
        self.closed = False
        self._withdraw = withdraw
        self._closed_error = closed_error
        self._numbers = itertools.count()
        self._open: dict[int, Request[T]] = {}

    def __iter__(self) -> Iterator[Request[T]]:
        return iter(self._open.values())

    @contextmanager
    def open(self, about: T) -> Iterator[Request[T]]:
        if self.closed:
            raise self._closed_error()
        request = Request(next(self._numbers), about)
        self._open[request.number] = request
        try:
            yield request
        finally:
            if self._open.pop(request.number, None) and not self.closed:
                self._withdraw(request)

    def answer(self, number: int, reply: object) -> None:
        """Take the other end's reply. One that comes too late is dropped."""
        if request := self._open.pop(number, None):
            request.settle(reply)

    def close(self) -> None:
        self.closed = True
        for request in self:
            request.settle(self._closed_error())
