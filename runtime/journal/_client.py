"""The journal as its callers see it: a queue of operations, sent to the store a batch at a time.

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
from typing import Any, cast

from actors.lowlevel import log
from runtime.errors import BeamtreeError
from runtime.journal import _batch as ops
from runtime.journal._batch import Answer, Batch, Commit, Operation, Read, Send, StorageFailure
from runtime.journal._commits import estimate_bytes
from runtime.journal._notices import Hear, Listen
from runtime.journal._pages import Page
from runtime.journal._reads import read_on
from runtime.journal._records import (
    Due,
    Entry,
    Found,
    Lease,
    Members,
    Opened,
    Parked,
    Relative,
    Reserve,
    RunRecord,
    Search,
    Verdict,
)
from runtime.journal._search import Slice
from runtime.journal._writes import Accept, Derive, Mail, Write

_MOST_OPERATIONS = 1000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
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
        return len(self._queued) + len(self._sending)

    def put(self, operation: Operation, *, wait_for_storage: bool) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        call = _Call(operation, wait_for_storage, loop.create_future())
        if self._closed:
            _settle(call, _closed())
        elif self.stuck is not None and not wait_for_storage:
            _settle(call, _Unavailable.of(self.stuck))
        else:
            self._queued.append(call)
            if self._sender is None:
                # In a context of its own: it works for every caller, and must not die with, or act as, this one.
                self._sender = loop.create_task(self._send_all(), name="journal", context=contextvars.Context())
        return call.result

    async def read_out_of_turn(self, read: Read) -> Any:
        answer = await self._try(Batch(self._client, 0, (read,)))
        result = _Unavailable.of(answer) if isinstance(answer, StorageFailure) else answer[0]
        if isinstance(result, BeamtreeError):
            raise result
        return result

    async def close(self) -> None:
        """Give what is queued a last chance, and fail the rest."""
        self._closed = True
        if (sender := self._sender) is None:
            return
        try:
            await asyncio.wait([sender], timeout=_CLOSING_SECONDS if self.stuck is None else _LONGEST_PAUSE)
        finally:
            unsent = [*self._sending, *self._queued]
            self._queued.clear()
            sender.cancel()
            for call in unsent:
                _settle(call, _closed())
        await asyncio.wait([sender])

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
            elif isinstance(operation, ops.GetLarge):
                if read and read + operation.size > ops.BATCH_BYTES:
                    self._queued.rotate(-1)
                    continue
                read += operation.size
            calls.append(self._queued.popleft())
        return calls

    async def _send_until_answered(self) -> None:
        self._number += 1
        in_doubt, pause = False, _FIRST_PAUSE
        while isinstance(answer := await self._send_watched(), StorageFailure):
            in_doubt = in_doubt or answer.in_doubt
            self._become_stuck(answer)
            # Changes that may have been made cannot be refused: they wait until storage says which it was.
            self._sending = _refuse_fail_fast(self._sending, answer, reads_only=in_doubt)
            if not self._sending:
                self.stuck = None
                return
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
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


class _Unavailable(BeamtreeError):
    readable = False

    @classmethod
    def of(cls, failure: StorageFailure) -> _Unavailable:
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
            _settle(call, _Unavailable.of(failure))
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


class Client:
    """The `Journal` protocol, over an outbox."""

    def __init__(self, outbox: Outbox, listen: Listen, *, wait_for_storage: bool = True) -> None:
        self._listen = listen
        self._outbox = outbox
        self._wait_for_storage = wait_for_storage

    @property
    def fail_fast(self) -> Client:
        return Client(self._outbox, self._listen, wait_for_storage=False)

    def commit(self, lease: Lease | None, *writes: Write) -> Awaitable[None]:
        wait_for_storage = self._wait_for_storage and Accept not in map(type, writes)
        return self._outbox.put(Commit(lease, writes, estimate_bytes(writes)), wait_for_storage=wait_for_storage)

    async def run(self, id: str) -> RunRecord | None:
        return next(iter(await self._read(ops.GetRun(id))), None)

    async def runs(
        self, *, session: str | None = None, unfinished: bool = False, limit: int | None = None
    ) -> list[RunRecord]:
        return await self._read(ops.GetRuns(session, unfinished, limit))

    async def search(self, search: Search, before: int, limit: int) -> tuple[list[Found], int | None]:
        numbers, further = cast("Slice", await self._ask(ops.GetSlice(search, before, limit)))
        return await self._read(ops.GetFound(tuple(numbers))) if numbers else [], further

    async def entries(self, run: str, task: str | None = None, *, since: int = 0) -> list[Entry]:
        return await self._read(ops.GetEntries(run, task, since))

    async def values(self, session: str, prefix: str = "") -> dict[str, str]:
        return dict(await self._read(ops.GetValues(session, prefix)))

    async def value(self, session: str, name: str) -> str | None:
        return dict(await self._read(ops.GetValue(session, name))).get(name)

    async def open_session(self, session: str, owner: str, *, prefix: str = "") -> Opened | None:
        if (taken := await self._ask(ops.OpenSession(session, owner, prefix))) is None:
            return None
        lease, values, unfinished = cast("tuple[Lease, Page, Page]", taken)
        try:
            return Opened(
                lease,
                dict(await self._read(ops.GetValues(session, prefix), values)),
                await self._read(ops.GetUnfinished(session), unfinished),
            )
        except BeamtreeError:
            self._outbox.put(ops.Release(lease), wait_for_storage=True).cancel()  # it goes through all the same
            raise

    async def renew(self, owner: str) -> set[str]:
        return cast("set[str]", await self._ask(ops.Renew(owner)))

    async def heartbeat(self, replica: str, facts: str) -> Members:
        return cast("Members", await self._ask(ops.Heartbeat(replica, facts)))

    def reserve(self, request: Reserve) -> Awaitable[Verdict]:
        return self._outbox.put(request, wait_for_storage=self._wait_for_storage)

    async def mail(self, replica: str) -> list[Mail]:
        return cast("list[Mail]", await self._ask(ops.GetMail(replica)))

    async def listen(self, replica: str, hear: Hear) -> None:
        await self._listen(replica, hear)

    async def owned(self, owner: str) -> list[tuple[str, str]]:
        return cast("list[tuple[str, str]]", await self._ask(ops.GetOwned(owner)))

    def release(self, lease: Lease, to: str | None = None, *, was_empty: bool = False) -> Awaitable[None]:
        return self._outbox.put(ops.Release(lease, to, was_empty), wait_for_storage=self._wait_for_storage)

    async def expire(self, owner: str) -> None:
        await self._ask(ops.Expire(owner))

    async def owner(self, session: str) -> str | None:
        return cast("str | None", await self._ask(ops.GetOwner(session)))

    async def ahead_of(self, run: str) -> dict[str, bool]:
        return cast("dict[str, bool]", await self._ask(ops.GetAhead(run)))

    async def orphans(self, owner: str, age: float = 0.0) -> list[str]:
        return cast("list[str]", await self._ask(ops.GetOrphans(owner, age)))

    async def parked(
        self,
        *,
        session: str | None = None,
        role: str | None = None,
        run: str | None = None,
        key: str | None = None,
        limit: int | None = None,
        asking: int | None = None,
    ) -> list[Parked]:
        return await self._read(ops.GetParked(session, role, run, key, limit, asking))

    async def count_waiters(self, prefixes: tuple[str, ...]) -> list[int]:
        return cast("list[int]", await self._ask(ops.CountWaiters(prefixes)))

    async def due(self, owner: str, now: float) -> Due:
        return cast("Due", await self._ask(ops.GetDue(owner, now)))

    async def blob(self, run: str, name: str, session: str | None = None) -> bytes | None:
        return next(iter(await self._read(ops.GetBlob(run, name, session))), None)

    async def delivered(self, session: str, recipient: str, id: str) -> bool:
        return await self.reply(session, recipient, id) is not None

    async def reply(self, session: str, recipient: str, id: str) -> str | None:
        return cast("str | None", await self._ask(ops.GetDelivered(session, recipient, id)))

    async def evicted(self, id: str) -> str | None:
        return cast("str | None", await self._ask(ops.GetEvicted(id)))

    async def family(self, session: str) -> list[Relative]:
        return cast("list[Relative]", await self._ask(ops.GetFamily(session)))

    async def derived(self, run: str) -> list[Derive]:
        return cast("list[Derive]", await self._ask(ops.GetDerived(run)))

    async def scrub(self) -> None:
        """The files are their owner's to scrub."""

    async def _read(self, read: ops.PagedRead, first: Page | None = None) -> list[Any]:
        steps, answer = read_on(read, first or cast("Page", await self._ask(read))), None
        try:
            while True:
                answer = await self._ask(steps.send(answer))
        except StopIteration as end:
            return cast("list[Any]", end.value)

    async def _ask(self, operation: Operation) -> object:
        try:
            return await self._outbox.put(operation, wait_for_storage=self._wait_for_storage)
        except _Unavailable as error:
            if not (error.readable and isinstance(operation, Read)):
                raise
        return await self._outbox.read_out_of_turn(operation)
