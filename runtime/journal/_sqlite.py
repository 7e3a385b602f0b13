"""The journal in SQLite: a file in WAL mode, or memory."""

from __future__ import annotations

import asyncio
import itertools
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, ClassVar, Protocol

from runtime._descriptors import identity, never_close_in_forks
from runtime.errors import UsageError
from runtime.journal._database import Database, Duplicate, MissingReference, Row, StorageError, Undecodable
from runtime.journal._folder import HeldFile, remove_copy, sync
from runtime.journal._patterns import as_glob, as_like, in_json
from runtime.journal._schema import current_format, migrate, stored_format

_OLDEST_SQLITE = (3, 35)
# In bytes. A larger file would hold up the start, and its damage is found when it is read.
_CHECKED_UP_TO, _CHECKED_BEFORE_MIGRATING = 8_000_000, 64_000_000
_SMALLEST_FILE = 512
_SHRINK_PAGES = 256
ERASURES = "session_values WHERE session = '' AND name = 'unscrubbed'"
"""The row that counts the erasures since the files were last scrubbed."""
_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_FAULTS_OF_THE_DATA = (sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_MISMATCH)
_REMEDIES = {
    sqlite3.SQLITE_FULL: "free some space",
    sqlite3.SQLITE_IOERR: "check the disk, its free space and any quota",
    sqlite3.SQLITE_BUSY: "close the other program that is writing to it",
}


class Connection(sqlite3.Connection):
    """A `sqlite3.Connection` that can be referred to weakly."""


class Changes(Protocol):
    """A recorder of each statement that succeeds, and of each failure of storage."""

    def record(self, connection: sqlite3.Connection, sql: str, parameters: list[Any], count: int) -> None: ...
    def lose(self) -> None: ...


class Sqlite(Database):
    """A connection to SQLite. With a path, whoever writes must hold the state folder's lock."""

    TYPES: ClassVar = {"text": "TEXT", "serial": "INTEGER PRIMARY KEY", "bytes": "BLOB", "by_key": "WITHOUT ROWID"}
    FOR_UPDATE = FOR_SHARE = ""  # a writing transaction has the whole database
    # Only `octet_length` answers without reading the text.
    SIZE_OF = "octet_length" if sqlite3.sqlite_version_info >= (3, 43) else "length"
    LENGTH_OF = "octet_length({})" if SIZE_OF == "octet_length" else "length(CAST({} AS BLOB))"
    IN_FULL = "nullif(quote({}), 'NULL')"
    BEGIN_SNAPSHOT = "BEGIN"
    AMONG = "n IN (SELECT value FROM json_each(?))"
    JSON_ROWS = "json_group_array(json_array({}))"

    def __init__(self, path: Path | None, *, read_only: bool = False, now: Callable[[], float] = time.time) -> None:
        self.name = "in memory" if path is None else str(path)
        self._path = path and path.absolute()
        self._log_path = path and Path(f"{self._path}-wal")
        self._file: HeldFile | None = None
        self._log: tuple[int, int] | None = None
        self._clock = now
        self._read_only = read_only
        self._connection: sqlite3.Connection | None = None
        self._damage: str | None = None
        self._page_size = 0
        self._is_writing = False
        self._found: tuple[bool, object] | None = None  # by a reader: whether the file stood alone, and its version
        self.changes: Changes | None = None
        """Set while the file is being copied."""
        self.has_listeners = False
        self._listeners: dict[Callable[[str], object], Sequence[str]] = {}
        self._payloads: list[tuple[str, str]] = []

    def open(self) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            found = sqlite3.sqlite_version
            raise UsageError("old_sqlite", f"this Python has SQLite {found}; use one with SQLite 3.35 or later")
        self.format = version = 0 if self._path is None else self._inspect(self._path)
        if self._read_only and not version:
            raise UsageError("no_journal", f"there is no journal at {self.name}; check the state folder's path")
        if self._read_only:
            return
        if self._path is not None:
            self._file = HeldFile(self._path)
            remove_copy(self.file)
        if not version:
            self.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self.execute("PRAGMA journal_mode = WAL")
        self.begin(write=True)
        migrate(self, version)
        self._end_leases()
        self.unscrubbed = bool(self.query(f"SELECT 1 FROM {ERASURES}"))
        self.commit()

    def _end_leases(self) -> None:
        """The folder's lock is ours, so every earlier owner is dead."""
        self.execute("UPDATE sessions SET owner = NULL, last_used_at = ? WHERE owner IS NOT NULL", self.now)
        for table in ("replicas", "mail", "watches"):
            self.execute(f"DELETE FROM {table}")

    def _inspect(self, path: Path) -> int:
        """The file's format, or 0 if it is yet to be made. Looks through a connection that cannot write."""
        size, log_size = _size(path), _size(Path(f"{path}-wal"))
        if size < _SMALLEST_FILE and (size or log_size):  # SQLite would take it for new, and start afresh
            raise self._corrupt("it has been cut short")
        if not size:
            return 0
        read_only, self._read_only = self._read_only, True
        try:
            tables = {name for [name] in self.query("SELECT name FROM sqlite_master", lenient=True)}
            if tables and "journal_format" not in tables:
                raise self._corrupt("it is some other program's database")
            version = stored_format(self) if tables else 0
            checked = size <= (_CHECKED_BEFORE_MIGRATING if version < current_format() else _CHECKED_UP_TO)
            if checked and not read_only and (found := self.query("PRAGMA quick_check(1)", lenient=True)) != [["ok"]]:
                raise self._corrupt(found[0][0].splitlines()[-1])
            return version
        finally:
            self.disconnect()
            self._read_only = read_only

    def begin(self, *, write: bool) -> None:
        if write and self._damage is not None:
            raise self._corrupt(self._damage)
        if write or self._connection is None:
            self._check_file()
        self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        self._is_writing, self._payloads = write, []
        self._log = self._log or self._identify_log()
        self.now = round(float(self._clock()), 4)  # SQLite's JSON keeps 15 digits

    def commit(self) -> None:
        self.execute("COMMIT")
        for (channel, payload), (hear, channels) in itertools.product(self._payloads, list(self._listeners.items())):
            if channel in channels:
                hear(payload)
        if self._file is None or not self._is_writing:
            return
        if self._file.is_deleted():
            raise self._gone()
        if self._identify_log() != self._log:  # it was deleted, so only the file can keep what was committed
            if not self._empty_log():
                cause = f"the -wal file of the journal {self.name} was deleted, and its commits cannot be saved yet"
                remedy = "close any other program that has the journal open, and check the disk"
                raise StorageError("storage_unavailable", f"{cause}; {remedy}", in_doubt=True, readable=True)
            self.disconnect()

    def _check_file(self) -> None:
        if self._file is not None and not self._file.is_in_place():
            self._empty_log()  # or else SQLite would apply it to whatever file takes this one's place
            raise self._gone()

    def _identify_log(self) -> tuple[int, int] | None:
        return None if self._log_path is None else identity(self._log_path)

    def _empty_log(self) -> bool:
        """Move all that is in the log into the file that we have open, wherever the two are now."""
        if self._connection is not None and self._damage is None:
            with suppress(sqlite3.Error):
                return not self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
        return False

    def _gone(self) -> StorageError:
        return StorageError(
            "storage_unavailable",
            f"the journal {self.name} or its folder was deleted, moved or replaced while in use; "
            "move it back, or restart the runtime to go on with what is there now",
            readable=True,
        )

    def rollback(self) -> None:
        if self._connection is not None:
            try:
                self._connection.rollback()
            except sqlite3.Error:
                self.disconnect()

    def used_bytes(self, limit: int) -> int:
        pages, free = self._pages()
        return (pages - free) * self._page_size

    def shrink(self, max_size: int) -> bool:
        pages, free = self._pages()
        spare = free if pages * self._page_size > max_size else free - max(pages // 4, _SHRINK_PAGES)
        for _ in range(min(spare, _SHRINK_PAGES)):
            self.execute("PRAGMA incremental_vacuum(1)")
        return spare > _SHRINK_PAGES and self._pages()[0] < pages

    def _pages(self) -> tuple[int, int]:
        [[pages, free, self._page_size]] = self.query(
            "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return pages, free

    def contains(self, column: str, text: str) -> tuple[str, Row]:
        if text.isascii():  # LIKE is the faster, but knows the cases of no other letters
            return f"{column} LIKE ? ESCAPE '!'", (as_like(text),)
        return f"{column} GLOB ?", (as_glob(text),)

    def fields_contain(self, column: str, paths: Sequence[str], text: str) -> tuple[str, Row]:
        anywhere, values = self.contains(column, in_json(text))  # first, since parsing costs more
        fields = [self.contains(f"json_extract({column}, '$.{path}')", text) for path in paths]
        sql = f"CASE WHEN {anywhere} AND json_valid({column}) THEN {' OR '.join(sql for sql, _ in fields)} END"
        return sql, [*values, *(pattern for _, [pattern] in fields)]

    def notify(self, payloads: Sequence[tuple[str, str]]) -> None:
        """A savepoint does not undo this, so it is for the last steps of a commit."""
        self._payloads += payloads

    async def listen(self, channels: Sequence[str], hear: Callable[[str], None], greeting: str) -> None:
        self.has_listeners = True
        loop = asyncio.get_running_loop()

        def listener(payload: str) -> None:
            loop.call_soon_threadsafe(hear, payload)

        self._listeners[listener] = channels
        try:
            hear(greeting)
            await asyncio.Future()
        finally:
            del self._listeners[listener]

    def note_erasure(self) -> None:
        if self._path is not None:
            self.unscrubbed = True
            self.execute(
                """INSERT INTO session_values (session, name, amount) VALUES ('', 'unscrubbed', 1)
                ON CONFLICT (session, name) DO UPDATE SET amount = amount + 1"""
            )

    @property
    def file(self) -> Path:
        assert self._path is not None
        return self._path.resolve()

    def check_writable(self) -> None:
        """Raises StorageError."""
        self.begin(write=True)
        self.rollback()

    def empty_log(self) -> bool:
        """False if another program's transaction is in the way. It does not wait for that."""
        [[patience]] = self.query("PRAGMA busy_timeout")
        self.execute("PRAGMA busy_timeout = 0")
        try:
            return not self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
        finally:
            self.execute(f"PRAGMA busy_timeout = {patience}")

    def leave_file(self) -> bool:
        """Disconnect. False if another program has the file open."""
        self.check_writable()
        self.disconnect()
        return self.is_unused()

    def is_unused(self) -> bool:
        """The last connection to close removes the log."""
        return not Path(f"{self.file}-wal").exists()

    def replace_file(self, copy: Path) -> HeldFile:
        """Right after `leave_file`. Closing what it returns frees the old file, which takes a while."""
        assert self._path is not None
        assert self._file is not None
        copy.replace(self.file)
        old, self._file = self._file, HeldFile(self._path)
        try:
            sync(self.file.parent)
        except OSError as error:  # a power cut could bring the old file back, without the commits that follow
            old.close()
            raise self._corrupt(f"its folder could not be synced: {error.strerror}") from None
        return old

    def disconnect(self) -> None:
        if self._path is not None:
            self._close_connection()

    def close(self) -> None:
        self._close_connection()
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _close_connection(self) -> None:
        if self._file is not None and not self._file.is_in_place():
            self._empty_log()
        connection, self._connection, self._log = self._connection, None, None
        if connection is None:
            return
        if self._damage is not None and not self._read_only:
            # The last connection to close copies the log into the file, unless it is read-only. So let such a one be.
            with suppress(sqlite3.Error), closing(self._connect(read_only=True)):
                connection.close()
        connection.close()

    def _execute(self, sql: str, parameters: list[Any]) -> tuple[list[Row], int]:
        try:
            if self._connection is None:
                self._connection = self._connect(read_only=self._read_only)
            cursor = self._connection.execute(sql, parameters)
            rows = cursor.fetchall()
            if self.changes:
                self.changes.record(self._connection, sql, parameters, cursor.rowcount)
            return rows, cursor.rowcount
        except sqlite3.Error as error:
            if isinstance(translated := self._translated(error), StorageError) and self.changes:
                self.changes.lose()
            raise translated from None

    def _connect(self, *, read_only: bool) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._address(read_only),
            uri=True,
            timeout=2,
            isolation_level=None,
            check_same_thread=False,
            factory=Connection,
        )
        never_close_in_forks(connection)  # closing writes the log into the file, however old the log is by then
        connection.text_factory = _decode
        try:
            connection.executescript(
                """PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY;
                PRAGMA journal_size_limit = 4200000; PRAGMA cell_size_check = ON; PRAGMA fullfsync = ON"""
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _address(self, read_only: bool) -> str:
        if self._path is None:
            return ":memory:"
        address = self._path.as_uri()
        if not read_only:
            return f"{address}?mode=rw"
        # With nothing in the log the file stands alone, and can be read even where no file can be made beside it.
        stands_alone = not _size(Path(f"{self._path}-wal"))
        self._found = stands_alone, _version(self._path, stands_alone)
        return f"{address}?mode=ro&immutable={int(stands_alone)}"

    def check_reads(self) -> None:
        """No lock guards a file that stands alone against a writer, or any file against being replaced."""
        if self._path and self._found and self._found[1] != _version(self._path, self._found[0]):
            raise StorageError("journal_changed", f"the journal {self.name} changed while it was being read; try again")

    def _translated(self, error: sqlite3.Error) -> Exception:
        extended: int | None = getattr(error, "sqlite_errorcode", None)
        if extended in (sqlite3.SQLITE_CONSTRAINT_UNIQUE, sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY):
            return Duplicate()
        if extended == sqlite3.SQLITE_CONSTRAINT_FOREIGNKEY:
            return MissingReference()
        if extended is None or (code := extended & 0xFF) in _FAULTS_OF_THE_DATA:
            return ValueError(str(error))
        if code in _CORRUPT:
            return self._corrupt(str(error))
        if code == sqlite3.SQLITE_READONLY:
            self.disconnect()  # a connection that opened read-only stays so
        remedy = _REMEDIES.get(code, "check that it and its folder exist and are writable")
        return StorageError(
            "storage_unavailable",
            f"cannot use the journal {self.name}: {error}; {remedy}",
            in_doubt=extended == sqlite3.SQLITE_IOERR_FSYNC,
            readable=True,
        )

    def _corrupt(self, damage: str) -> StorageError:
        self._damage = damage
        return StorageError(
            "journal_corrupt",
            f"the journal {self.name} is corrupt ({damage}) and has been left as it is; "
            "restore a backup, or move it and its -wal file aside to start afresh",
            readable=True,
        )


def _decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Undecodable(data.decode(errors="surrogateescape"))


def _version(path: Path, with_content: bool) -> object:
    try:
        stat = path.stat()
    except OSError:
        return None
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns) if with_content else stat.st_ino


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
