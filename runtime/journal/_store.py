"""Runs a batch as one transaction. Everything here blocks, so it belongs on the journal's own thread."""

from __future__ import annotations

import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from actors.lowlevel import log
from runtime.errors import BeamtreeError
from runtime.journal import _batch as ops
from runtime.journal._batch import Answer, Batch, Change, Commit, Operation, StorageFailure
from runtime.journal._commits import apply_commits, sessions_of
from runtime.journal._database import Database, StorageError
from runtime.journal._leases import Leases
from runtime.journal._pages import Pager, read_large
from runtime.journal._records import Lease, Reserve
from runtime.journal._replicas import alive_before_outage, record_heartbeats
from runtime.journal._reservations import reserve
from runtime.journal._retention import Retention

_Handler = Callable[[Database, Sequence[Any]], Sequence[object]]

_ATTEMPTS = 3
_CLOSING_SECONDS = 5
_OPERATIONS_PER_SWEEP = 50


class JournalStore:
    """The database behind a lock. It answers batches, applies each only once, and runs retention between them."""

    def __init__(self, db: Database, lease_seconds: float, retention: Retention) -> None:
        self.db = db
        self.retention = retention
        self.failure: StorageFailure | None = None
        self._writers = 0
        self._connected_for = 1
        # A thread cannot be killed, so the last actor's may still be at work when the next one starts.
        self._lock = threading.Lock()
        self._scrubbing = threading.Lock()
        self._closing = threading.Event()
        self._leases = Leases(lease_seconds)
        self._pid = os.getpid()

    def open(self) -> None:
        with self._lock:
            self.db.open()

    def run(self, batch: Batch) -> Answer:
        if self._is_forked():
            return StorageFailure("a forked process cannot use its parent's journal")
        with self._lock:
            answer = self._run_with_retries(batch)
            if not isinstance(answer, StorageFailure):
                # Retention keeps step with the writes, so that no load can outrun it.
                self.retention.wrote(sum(op.size for op in batch.operations if isinstance(op, Commit)))
                for _ in range(len(batch.operations) // _OPERATIONS_PER_SWEEP):
                    self._sweep()
            return answer

    def sweep(self) -> None:
        """Take a step of retention, if one is due."""
        with self._lock:
            self._sweep()

    @property
    def is_scrubbing(self) -> bool:
        return self._scrubbing.locked()

    def scrub(self) -> None:
        """Raises "not_scrubbed". Batches go on meanwhile, so call it from a thread other than the writer's."""
        if self.db.unscrubbed and not self._is_forked():
            from runtime.journal._scrubbing import scrub

            with self._scrubbing:
                scrub(self.db, self._lock, self._closing)

    def take_over(self) -> None:
        """A new writer has started. If it follows another, it gets a new connection."""
        self._writers += 1

    def close(self) -> None:
        if self._is_forked():
            return
        self._closing.set()
        if self._scrubbing.acquire(timeout=_CLOSING_SECONDS):  # its copy must be gone before the folder's lock is
            self._scrubbing.release()
        if self._lock.acquire(timeout=_CLOSING_SECONDS):  # else a thread hangs on the connection, and keeps it
            try:
                self.db.close()
            finally:
                self._lock.release()

    def _is_forked(self) -> bool:
        return os.getpid() != self._pid

    def _handlers(self) -> dict[type, _Handler]:
        """A batch's callers are all still waiting, so any order is fair that keeps the commits first and in order."""
        leases, pager = self._leases, Pager(self.db)
        return {
            Commit: apply_commits,
            ops.Release: leases.release,
            ops.Heartbeat: partial(record_heartbeats, leases.seconds),
            ops.OpenSession: partial(leases.open, pager),
            ops.Renew: leases.renew,
            ops.Expire: leases.expire,  # after them, so that an owner that leaves keeps nothing
            **read_handlers(pager),
            Reserve: partial(reserve, leases.seconds),  # last, for the order of locks
        }

    def _sweep(self) -> None:
        self.retention.due &= not self._is_forked()
        if not self.retention.due:
            return
        try:
            with self._transaction(write=True):
                evicted = self.retention.step(self.db)
            self.retention.log_evictions(evicted, self.db.now)
        except Exception as error:  # it is tried again later, and is no reason to hold up the work
            self.retention.due = False
            log(logging.WARNING, "journal.retention_failed", cause=str(error))

    def _run_with_retries(self, batch: Batch) -> Answer:
        write = any(isinstance(op, Change) for op in batch.operations)
        in_doubt, attempts = False, 0
        while True:
            try:
                results = self._run(batch, write)
            except StorageError as error:
                in_doubt, attempts = in_doubt or error.in_doubt, attempts + 1
                if not error.passing or attempts == _ATTEMPTS:
                    failure = StorageFailure(error.message, in_doubt, error.readable)
                    self._report(failure)
                    return failure
            else:
                if self.failure is not None and (write or not self.failure.readable):
                    self._report(None)
                return results

    def _report(self, failure: StorageFailure | None) -> None:
        if failure is None:
            log(logging.INFO, "journal.storage_recovered")
        elif self.failure is None or failure.cause != self.failure.cause:
            log(logging.ERROR, "journal.storage_unavailable", cause=failure.cause)
        self.failure = failure

    def _run(self, batch: Batch, write: bool) -> Answer:
        """Failures are rare and savepoints cost, so a batch first runs without them."""
        try:
            return self._run_once(batch, write, lambda handler, group: handler(self.db, group))
        except StorageError:
            raise
        except Exception:
            return self._run_once(batch, write, self._isolating_failures)

    def _run_once(
        self, batch: Batch, write: bool, apply: Callable[[_Handler, Sequence[Any]], Sequence[object]]
    ) -> Answer:
        groups: defaultdict[type, list[Operation]] = defaultdict(list)
        for operation in batch.operations:
            groups[type(operation)].append(operation)
        results: dict[type, Sequence[object]] = {}
        with self._transaction(write=write):
            self.db.allow_time_for(sum(op.size for op in batch.operations if isinstance(op, Commit | ops.LargeRead)))
            if write and not self._write_receipt(batch):
                if (earlier := self._earlier_results(batch, len(groups.pop(Commit, ())))) is None:
                    return StorageFailure("a later batch has overtaken this one")
                results[Commit] = earlier
            if write and self.db.FOR_UPDATE:
                _lock_sessions(self.db, batch, self._leases.seconds)
            for kind, handler in self._handlers().items():
                if kind in groups:
                    results[kind] = apply(handler, groups[kind])
            self._note_failures(batch, results.get(Commit, ()))
        in_turn = {kind: iter(found) for kind, found in results.items()}
        return [next(in_turn[type(operation)]) for operation in batch.operations]

    def _isolating_failures(self, handler: _Handler, group: Sequence[Any]) -> list[object]:
        """Halve a failing group until each failure stands alone."""
        self.db.execute("SAVEPOINT part")
        try:
            results = list(handler(self.db, group))
        except StorageError:
            raise
        except Exception as error:
            self.db.execute("ROLLBACK TO part")
            self.db.execute("RELEASE part")
            if len(group) == 1:
                return [_as_failure(error)]
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            return [result for half in halves for result in self._isolating_failures(handler, half)]
        self.db.execute("RELEASE part")
        return results

    def _write_receipt(self, batch: Batch) -> bool:
        """False if this batch was applied before. Waits for an earlier attempt that is still committing."""
        sql = """INSERT INTO receipts (client, last_batch, at) VALUES (?, ?, ?)
            ON CONFLICT (client) DO UPDATE SET last_batch = excluded.last_batch, at = excluded.at, failures = NULL
            WHERE receipts.last_batch < excluded.last_batch"""
        return self.db.execute(sql, batch.client, batch.number, self.db.now) == 1

    def _note_failures(self, batch: Batch, results: Sequence[object]) -> None:
        if any(results):
            failures = [[each.kind, each.message] if isinstance(each, BeamtreeError) else None for each in results]
            self.db.execute("UPDATE receipts SET failures = ? WHERE client = ?", json.dumps(failures), batch.client)

    def _earlier_results(self, batch: Batch, commits: int) -> list[object] | None:
        [[number, failures]] = self.db.query("SELECT last_batch, failures FROM receipts WHERE client = ?", batch.client)
        if number != batch.number:
            return None
        return [each and BeamtreeError(*each) for each in json.loads(failures)] if failures else [None] * commits

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[None]:
        if self._connected_for < self._writers:
            self._connected_for = self._writers
            self.db.disconnect()
        try:
            self.db.begin(write=write)
            yield
            self.db.commit()
        except BaseException:
            self.db.rollback()
            raise


def read_handlers(pager: Pager) -> dict[type, _Handler]:
    return {
        ops.SingleRead: lambda db, reads: [each.function(db, *each.args, **each.kwargs) for each in reads],
        ops.SharedRead: _read_shared,
        ops.PagedRead: lambda _, reads: pager.read(reads),
        ops.LargeRead: read_large,
    }


def _read_shared(db: Database, reads: Sequence[ops.SharedRead]) -> list[object]:
    answers = {
        function: iter(function(db, [each.args for each in reads if each.function is function]))
        for function in dict.fromkeys(each.function for each in reads)
    }
    return [next(answers[each.function]) for each in reads]


def _lock_sessions(db: Database, batch: Batch, lease: float) -> None:
    names, owners = set[str](), set[str]()
    for operation in batch.operations:
        match operation:
            case Commit():
                names |= sessions_of(operation)
            case ops.OpenSession(session) | ops.Release(Lease(session)):
                names.add(session)
            case ops.Renew(owner) | ops.Expire(owner):
                owners.add(owner)
            case ops.Heartbeat():
                owners.update(alive_before_outage(lease, db))
    db.lock_sessions({name for name in names if isinstance(name, str)}, owners)


def _as_failure(error: Exception) -> BeamtreeError:
    if isinstance(error, BeamtreeError):
        return BeamtreeError(error.kind, error.message)  # without the traceback, which holds the whole batch
    return BeamtreeError("unstorable", f"the journal cannot take this: {str(error).partition(chr(10))[0]}")
