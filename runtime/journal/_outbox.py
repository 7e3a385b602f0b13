"""The queue of a journal's operations, which are sent to the store a batch at a time.

While one batch is on its way the next gathers, so the busier the runtime, the more commits share a write to disk.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from actors.lowlevel import log
from runtime.errors import BeamtreeError
from runtime.journal import _batch as ops
from runtime.journal._batch import Answer, Batch, Commit, Operation, Read, Send, StorageFailure
from supervisors import Backoff

_MOST_OPERATIONS = 1000
_BACKOFF = Backoff(0.02, 0.5, jitter=0)
_SILENT_SECONDS = 10
_CLOSING_SECONDS = 5.0


@dataclass(slots=True)
class _Call:
    operation: Operation
    wait_for_storage: bool
    result: asyncio.Future[Any]


class Outbox:
    """Sends operations in order, and each batch again until storage has answered it."""

    def __init__(self, send: Send, wait_ready: Callable[[], Awaitable[None]] | None = None) -> None:
        self._send = send
        self._wait_ready = wait_ready
        self._client = uuid.uuid4().hex
        self._number = 0
        self._queued: deque[_Call] = deque()
        self._sending: list[_Call] = []
        self._sender: asyncio.Task[None] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._closed = False
        self.stuck: StorageFailure | None = None
        """Why the operations that are waiting cannot go through."""

    def __len__(self) -> int:
        """How many operations wait for storage. Those that wait only for an urgent one do not count."""
        return len(self._queued) + len(self._sending) if self._sender else 0

    def put(self, operation: Operation, *, wait_for_storage: bool, urgent: bool = True) -> asyncio.Future[Any]:
        """An operation that is not `urgent` goes with the next that is."""
        call = _Call(operation, wait_for_storage, asyncio.get_running_loop().create_future())
        if self._closed:
            _settle(call, _closed())
        elif self.stuck is not None and not wait_for_storage:
            _settle(call, Unavailable.of(self.stuck))
        else:
            self._queued.append(call)
            if urgent:
                self._start_sending()
        return call.result

    async def read_out_of_turn(self, read: Read) -> Any:
        answer = await self._try(Batch(self._client, 0, (read,)))
        result = Unavailable.of(answer) if isinstance(answer, StorageFailure) else answer[0]
        if isinstance(result, BeamtreeError):
            raise result
        return result

    async def close(self) -> None:
        """Give what is queued a last chance, and fail the rest."""
        self._closed = True
        self._start_sending()
        if (sender := self._sender) is None:
            return
        try:
            await asyncio.wait([sender], timeout=_CLOSING_SECONDS if self.stuck is None else _BACKOFF.maximum)
        finally:
            unsent = [*self._sending, *self._queued]
            self._queued.clear()
            sender.cancel()
            for call in unsent:
                _settle(call, _closed())
        await asyncio.wait([sender])

    def _start_sending(self) -> None:
        if self._sender is None and self._queued:
            # In a context of its own: it works for every caller, and must not die with, or act as, this one.
            self._sender = asyncio.create_task(self._send_all(), name="journal", context=contextvars.Context())

    async def _send_all(self) -> None:
        try:
            while self._queued:
                if self._wait_ready:
                    await self._wait_ready()
                self._sending = self._next_batch()
                await self._send_until_answered()
        finally:
            self._sender, self._sending, self.stuck = None, [], None

    def _next_batch(self) -> list[_Call]:
        """As many as fit. A long text that does not is read later, so that it holds up nothing behind it."""
        calls: list[_Call] = []
        written = read = 0
        for _ in range(min(len(self._queued), _MOST_OPERATIONS)):
            operation = self._queued[0].operation
            if isinstance(operation, Commit):
                if written and written + operation.size > ops.BATCH_BYTES:
                    break
                written += operation.size
            elif isinstance(operation, ops.LargeRead):
                if read and read + operation.size > ops.BATCH_BYTES:
                    self._queued.rotate(-1)
                    continue
                read += operation.size
            calls.append(self._queued.popleft())
        return calls

    async def _send_until_answered(self) -> None:
        self._number += 1
        in_doubt, pause = False, 0.0
        while isinstance(answer := await self._send_watched(), StorageFailure):
            in_doubt = in_doubt or answer.in_doubt
            self._become_stuck(answer)
            # Changes that may have been made cannot be refused: they wait until storage says which it was.
            self._sending = _refuse_fail_fast(self._sending, answer, reads_only=in_doubt)
            if not self._sending:
                self.stuck = None
                return
            await asyncio.sleep(pause := _BACKOFF.after(pause))
        self.stuck = None
        for call, result in zip(self._sending, answer, strict=True):
            _settle(call, result)

    def _become_stuck(self, failure: StorageFailure) -> None:
        self.stuck = failure
        self._queued = deque(_refuse_fail_fast(self._queued, failure, reads_only=False))

    async def _send_watched(self) -> Answer:
        self._watch(time.monotonic(), 0)
        try:
            return await self._try(Batch(self._client, self._number, tuple(call.operation for call in self._sending)))
        finally:
            if self._watchdog is not None:
                self._watchdog.cancel()

    def _watch(self, since: float, ticks: int) -> None:
        """Storage that says nothing is away too. In ticks, so that a pause of our own does not count."""
        if ticks < _SILENT_SECONDS:
            self._watchdog = asyncio.get_running_loop().call_later(1, self._watch, since, ticks + 1)
        elif time.monotonic() - since >= _SILENT_SECONDS:  # else the loop runs on virtual time
            failure = StorageFailure(
                f"the journal has not answered for {_SILENT_SECONDS} s; check its disk or its server"
            )
            log(logging.ERROR, "journal.storage_unavailable", cause=failure.cause)
            self._become_stuck(failure)
            _refuse_fail_fast(self._sending, failure, reads_only=True)

    async def _try(self, batch: Batch) -> Answer:
        try:
            return await self._send(batch)
        except Exception as error:
            return StorageFailure(f"cannot reach the journal: {type(error).__name__}: {error}", in_doubt=True)


class Unavailable(BeamtreeError):
    """The error "storage_unavailable". `readable` says that reads may still work."""

    readable = False

    @classmethod
    def of(cls, failure: StorageFailure) -> Unavailable:
        error = cls("storage_unavailable", failure.cause)
        error.readable = failure.readable
        return error


def _closed() -> BeamtreeError:
    return BeamtreeError("journal_closed", "the runtime has stopped; start it again to resume its unfinished runs")


def _refuse_fail_fast(calls: Iterable[_Call], failure: StorageFailure, *, reads_only: bool) -> list[_Call]:
    """Returns the calls that go on waiting. Reads whose callers have left do not."""
    waiting = []
    for call in calls:
        is_read = isinstance(call.operation, Read)
        if not call.wait_for_storage and (is_read or not reads_only):
            _settle(call, Unavailable.of(failure))
        elif not (is_read and call.result.done()):
            waiting.append(call)
    return waiting


def _settle(call: _Call, result: object) -> None:
    if call.result.done():
        if isinstance(result, BeamtreeError) and isinstance(call.operation, Commit) and call.result.cancelled():
            log(logging.INFO, "journal.abandoned_commit_failed", kind=result.kind, cause=result.message)
    elif isinstance(result, BeamtreeError):
        call.result.set_exception(result)
    else:
        call.result.set_result(result)
