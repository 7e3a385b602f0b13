"""The answering end of a channel of requests: a task for each, and one reply. `_requests` is the other end."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from actors.lowlevel import log
from runtime.errors import BeamtreeError, UsageError

K = TypeVar("K")
R = TypeVar("R")


def as_failure(error: Exception, event: str, **fields: object) -> BeamtreeError:
    """An error in a form that any channel can carry. A bug is logged as `event`, and only its type is passed on."""
    if isinstance(error, BeamtreeError):
        return (UsageError if isinstance(error, UsageError) else BeamtreeError)(error.kind, error.message)
    log(logging.ERROR, event, **fields, exc_info=error)
    return BeamtreeError("internal", f"the runtime failed with {type(error).__name__}; its log has the traceback")


async def outcome_of(work: Callable[[], Awaitable[R]], event: str, **fields: object) -> R | BeamtreeError:
    try:
        return await work()
    except Exception as error:
        return as_failure(error, event, **fields)


def _interrupted() -> BeamtreeError:
    return BeamtreeError("stopped", "the request was cut short, and may or may not have taken effect")


class Serving(Generic[K]):
    """The requests that are being served, by key.

    `reply` gets each one's result or BeamtreeError, unless it is withdrawn or the channel closes first. One whose task
    is cancelled in any other way fails with `interrupted()`. Bugs are logged as `event`.
    """

    def __init__(
        self, reply: Callable[[K, Any], object], event: str, interrupted: Callable[[], BeamtreeError] = _interrupted
    ) -> None:
        self._reply = reply
        self._event = event
        self._interrupted = interrupted
        self._tasks: dict[K, asyncio.Task[object]] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[K]:
        return iter(self._tasks)

    def start(self, key: K, name: str, work: Callable[[], Awaitable[object]]) -> asyncio.Task[object]:
        # In a context of its own, so that it does not act as whichever actor brought the request.
        task = asyncio.create_task(outcome_of(work, self._event, call=name), context=contextvars.Context())
        task.add_done_callback(partial(self._finish, key))
        self._tasks[key] = task
        return task

    def interrupt(self, key: K) -> None:
        self._tasks[key].cancel()

    def withdraw(self, key: K) -> bool:
        """Cancel a request, with no reply. False if it has had its reply."""
        if task := self._tasks.pop(key, None):
            task.cancel()
        return task is not None

    def close(self) -> None:
        for key in list(self):
            self.withdraw(key)

    def _finish(self, key: K, task: asyncio.Task[object]) -> None:
        if self._tasks.get(key) is task:
            del self._tasks[key]
            self._reply(key, self._interrupted() if task.cancelled() else task.result())
