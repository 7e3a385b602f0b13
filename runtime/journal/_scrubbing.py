"""Writes SQLite's file afresh, so that nothing that was ever deleted is left in it or in its log.

`secure_delete` would not do. When SQLite moves rows between pages it leaves copies in their unused space, and older
journals were written without it.

A small file is vacuumed in place. That would hold up every commit for too long on a large one, which is therefore
copied through a second connection while the work goes on. The transactions since are repeated on the copy, and it
then takes the file's place by a rename. Until then it is scratch, so a crash loses nothing.
"""

from __future__ import annotations

import os
import shutil
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from runtime._descriptors import never_close_in_forks
from runtime.errors import BeamtreeError
from runtime.journal._database import Database, StorageError
from runtime.journal._folder import copy_of, remove_copy, sync
from runtime.journal._sqlite import ERASURES, Connection, Sqlite

_IN_PLACE_BYTES = 16_000_000
_MOST_BACKLOG_BYTES = 256_000_000
_CATCH_UPS = 5
_PAUSE, _PAUSES = 0.1, 30  # for another program to let go of the file
_STEPS_BETWEEN_SYNCS = 20_000  # of SQLite's; about 4,000 rows

_Statement = tuple[str, list[Any], int]


class _Failed(Exception):
    """A scrub could not be finished. The message has the cause and the remedy."""


def scrub(db: Database, lock: threading.Lock, stop: threading.Event) -> None:
    """`lock` is held by whoever uses `db`. Raises "not_scrubbed"."""
    assert isinstance(db, Sqlite)
    try:
        _Scrub(db, lock, stop).run()
    except (_Failed, StorageError, sqlite3.Error, OSError) as error:
        cause = str(error) if isinstance(error, _Failed | StorageError) else f"{error}; check the disk's free space"
        why = f"what was forgotten can no longer be read, but the journal's files still hold it: {cause}"
        raise BeamtreeError("not_scrubbed", f"{why}. The runtime tries again each minute") from None


class _Scrub:
    """One pass that writes the file afresh."""

    def __init__(self, db: Sqlite, lock: threading.Lock, stop: threading.Event) -> None:
        self._db, self._lock, self._stop = db, lock, stop

    def run(self) -> None:
        db = self._db
        with self._using_db():
            counted = db.query(f"SELECT amount FROM {ERASURES}")
            db.unscrubbed = bool(counted)
            is_small = db.used_bytes(_IN_PLACE_BYTES) <= _IN_PLACE_BYTES
        if not counted:
            return
        if is_small:
            self._vacuum()
        else:
            self._copy_and_rename()
        with self._using_db():  # an erasure that came meanwhile needs a pass of its own
            db.unscrubbed = not db.execute(f"DELETE FROM {ERASURES} AND amount = ?", counted[0][0])

    def _vacuum(self) -> None:
        with self._using_db():
            self._db.check_writable()
            self._db.execute("VACUUM")
        with self._once(self._db.empty_log):
            pass

    def _copy_and_rename(self) -> None:
        db, file, copy = self._db, self._db.file, copy_of(self._db.file)
        with self._once(db.leave_file):  # else the copy would be made in vain
            if shutil.disk_usage(file.parent).free < (needed := db.used_bytes(0)) * 1.1:
                raise _Failed(f"a copy of the journal needs {needed // 1_000_000:,} MB; free some space")
            db.changes = backlog = _Backlog(db.query("PRAGMA user_version")[0][0])
        try:
            remove_copy(file)
            os.close(os.open(copy, os.O_CREAT | os.O_EXCL, 0o600))
            shutil.copymode(file, copy)
            with suppress(PermissionError):  # root may, and would otherwise lock the daemon's user out
                os.chown(copy, file.stat().st_uid, file.stat().st_gid)
            sync(file.parent)  # a file system that cannot do this must say so before the rename
            with closing(self._connect(file, "ro")) as source:
                source.set_progress_handler(partial(self._sync_or_stop, copy), _STEPS_BETWEEN_SYNCS)
                source.execute("VACUUM INTO ?", [str(copy)])
            with closing(self._connect(copy, "rw")) as target:
                target.executescript("PRAGMA foreign_keys = ON; PRAGMA journal_mode = MEMORY")
                for _ in range(_CATCH_UPS):  # each has less to do than the last
                    backlog.repeat_on(target)
                    sync(copy)
                with self._once(db.leave_file):
                    backlog.repeat_on(target)
                    target.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_mode = WAL")
                    target.close()
                    sync(copy)
                    if not db.is_unused():  # it would read, or even checkpoint, the old file through the new one's log
                        raise _in_use(db)
                    db.changes, old = None, db.replace_file(copy)
            old.close()
        finally:
            with self._lock:
                db.changes = None
            remove_copy(file)

    def _sync_or_stop(self, copy: Path) -> bool:
        """A little at a time, since a commit's own sync may have to wait for this one."""
        sync(copy)
        return self._stop.is_set()

    def _connect(self, path: Path, mode: str) -> sqlite3.Connection:
        address = f"{path.as_uri()}?mode={mode}"
        connection = sqlite3.connect(address, uri=True, isolation_level=None, factory=Connection)
        never_close_in_forks(connection)
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA temp_store = MEMORY")
        return connection

    @contextmanager
    def _using_db(self) -> Iterator[None]:
        with self._lock:
            if self._stop.is_set():
                raise _Failed("the runtime is stopping; start it again")
            yield

    @contextmanager
    def _once(self, succeeds: Callable[[], bool]) -> Iterator[None]:
        """Use the database right after that succeeds. Batches go on between the tries."""
        for _ in range(_PAUSES):
            with self._using_db():
                if succeeds():
                    yield
                    return
            self._stop.wait(_PAUSE)
        raise _in_use(self._db)


def _in_use(db: Sqlite) -> _Failed:
    return _Failed(f"another program has {db.name} open; close it")


class _Backlog:
    """The transactions that are committed while the copy is made.

    Each writes its number into the file's `user_version`, so the copy itself says which of them it has. No statement
    depends on the clock or on chance, so each does the same to the copy.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._open: list[_Statement] | None = None
        self._committed: deque[tuple[int, list[_Statement], int]] = deque()
        self._recorded_bytes = self._repeated_bytes = 0
        self._lost: str | None = None

    def record(self, connection: sqlite3.Connection, sql: str, parameters: list[Any], count: int) -> None:
        if self._lost:
            return
        if sql == "BEGIN IMMEDIATE":
            self._number += 1
            self._open = []
            connection.execute(f"PRAGMA user_version = {self._number}")
        elif sql == "BEGIN":  # the one before may have been rolled back
            self._open = None
        elif sql == "COMMIT" and self._open is not None:
            size = sum(len(x) if isinstance(x, str | bytes) else 8 for _, values, _ in self._open for x in values)
            self._committed.append((self._number, self._open, size))
            self._open = None
            self._recorded_bytes += size
            if self._recorded_bytes - self._repeated_bytes > _MOST_BACKLOG_BYTES:
                self._lost = "too much was written while the journal was being copied; wait for a quieter time"
        elif self._open is not None and not sql.startswith(("SELECT", "PRAGMA")):
            self._open.append((sql, parameters, count))

    def lose(self) -> None:
        self._lost = "storage failed while the journal was being copied; check the disk"

    def repeat_on(self, copy: sqlite3.Connection) -> None:
        [[has]] = copy.execute("PRAGMA user_version")
        copy.execute("BEGIN")
        for _ in range(len(self._committed)):
            number, statements, size = self._committed.popleft()
            self._repeated_bytes += size
            for sql, parameters, count in statements if number > has else ():
                if copy.execute(sql, parameters).rowcount != count:
                    raise _Failed("the journal changed by other means while it was being copied; leave it alone")
        copy.execute("COMMIT")
        if self._lost:
            raise _Failed(self._lost)
