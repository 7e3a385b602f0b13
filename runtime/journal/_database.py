"""The little that differs between SQLite and PostgreSQL. All other SQL in this package is written once, for both.

Statements work on many rows at a time. Each statement costs PostgreSQL a round trip; and Python's sqlite3 gives up
the GIL for each statement and each row fetched, then waits for a busy event loop to hand it back.
"""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import length_hint
from typing import Any, ClassVar

from runtime.errors import BeamtreeError

Row = Sequence[Any]

_MOST_ROWS = 128
_STATEMENT_BYTES = 8_000_000
_ROWS = re.compile(r"ROWS(?:\(([\w, ]+)\))?")

# Neither database takes NUL or a lone surrogate as text. Such a character is stored as U+FFFF and its number,
# and so is the very last character, which leaves it free for `PrefixEnd`.
_UNSTORABLE = re.compile("[\0\ud800-\udfff\uffff\U0010ffff]")
_ESCAPED = re.compile("\uffff([0-9a-f]{6})")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class PrefixEnd:
    """As a parameter: text that sorts after all that starts with the prefix."""

    prefix: str


class Undecodable(str):
    """Stored text that is not UTF-8, with a surrogate for each stray byte."""

    __slots__ = ()


class StorageError(BeamtreeError):
    """The database cannot be used just now, through no fault of the operation at hand."""

    def __init__(
        self,
        kind: str,
        message: str,
        *,
        in_doubt: bool = False,
        readable: bool = False,
        passing: bool = False,
    ) -> None:
        super().__init__(kind, message)
        self.in_doubt = in_doubt
        self.readable = readable
        self.passing = passing  # worth another try at once, as after a deadlock or on a stale connection


class Duplicate(Exception):
    """A row with that key exists."""


class MissingReference(Exception):
    """A row refers to one that does not exist."""


class Database(ABC):
    """A connection, made when first needed and again after a failure. For one thread at a time."""

    name: str
    """Where it is, for people. Never a password."""
    identity = ""
    """Of an open database that runtimes may share: the same by whichever URL it is reached."""
    now: float
    """When the current transaction began, by the database's clock."""
    format: int
    """The journal's format, once it is open. Only a reader leaves it older than the current one."""
    unscrubbed = False
    """Whether its files may still hold what was erased, and can be rid of it."""
    has_listeners: bool
    """Whether anybody may be listening for notices."""

    TYPES: ClassVar[dict[str, str]]
    FOR_UPDATE: ClassVar[str]
    FOR_SHARE: ClassVar[str]
    SKIP_LOCKED: ClassVar[str] = ""
    SIZE_OF: ClassVar[str]
    """The function for the room that a value takes."""
    LENGTH_OF: ClassVar[str]
    """The expression for a value's length in bytes, as it is read."""
    IN_FULL: ClassVar[str]
    """The expression for a number that keeps all its digits in JSON."""
    JSON_ROWS: ClassVar[str]
    BEGIN_SNAPSHOT: ClassVar[str]
    AMONG: ClassVar[str]
    """The condition that `n` is in a parameter's JSON list of numbers."""

    @abstractmethod
    def open(self) -> None:
        """Check the journal, and create or migrate it. Once, before anything else."""

    @abstractmethod
    def begin(self, *, write: bool) -> None:
        """Start a transaction, and set `now`."""

    def allow_time_for(self, size: int) -> None:  # noqa: B027
        """Say how many bytes this transaction moves, to a database that limits its time."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None:
        """End the transaction, if there is one. Never raises."""

    @abstractmethod
    def used_bytes(self, limit: int) -> int:
        """How much the rows take up, without the space that deleted ones have left. Rough, if far below `limit`."""

    @abstractmethod
    def shrink(self, max_size: int) -> bool:
        """Give some free space back to the system. Returns whether there is more to give."""

    @abstractmethod
    def contains(self, column: str, text: str) -> tuple[str, Row]:
        """The condition that a column holds a text, in any letter case, and its parameters."""

    @abstractmethod
    def fields_contain(self, column: str, paths: Sequence[str], text: str) -> tuple[str, Row]:
        """The same for strings in a column of JSON, which may be damaged. It may hold for others of their names."""

    def lock_sessions(self, names: Collection[str], owners: Collection[str]) -> None:  # noqa: B027
        """Lock these sessions' rows, and those of these owners, in the one order that every client uses."""

    def lock_budgets(self, names: Collection[str]) -> None:  # noqa: B027
        """Lock these names, which may have no rows yet, in the one order that every client uses."""

    @abstractmethod
    def notify(self, payloads: Sequence[tuple[str, str]]) -> None:
        """Send each payload on its channel, if this transaction commits."""

    @abstractmethod
    async def listen(self, channels: Sequence[str], hear: Callable[[str], None], greeting: str) -> None:
        """Until cancelled, and beside the thread that uses the rest. It hears `greeting` each time that it begins."""

    def note_erasure(self) -> None:  # noqa: B027
        """Record, in this transaction, that the files must be scrubbed, if this database can do that."""

    def has_replicas_connected(self) -> bool:
        return False

    def check_reads(self) -> None:  # noqa: B027
        """Raises "journal_changed" if what a read-only connection has given cannot be trusted, errors included."""

    @abstractmethod
    def disconnect(self) -> None:
        """Drop the connection, unless the data would go with it."""

    def close(self) -> None:
        self.disconnect()

    @abstractmethod
    def _execute(self, sql: str, parameters: list[Any]) -> tuple[list[Row], int]:
        """The rows, and how many were changed. Raises StorageError, Duplicate or MissingReference where they apply."""

    def query(self, sql: str, *parameters: object, lenient: bool = False) -> list[Row]:
        """Text that is not UTF-8 raises "unreadable", or if `lenient` is given as `Undecodable`."""
        rows, _ = self._execute(sql, [stored(each) for each in parameters])
        return [[self._checked(each, lenient) for each in row] for row in rows]

    def execute(self, sql: str, *parameters: object) -> int:
        """Returns how many rows it changed."""
        return self._execute(sql, [stored(each) for each in parameters])[1]

    def change(self, sql: str, rows: Sequence[Row]) -> int:
        """Run a statement in which `ROWS` stands for the rows as VALUES, or `ROWS(a, b)` for a table of them."""
        return sum(self._execute(*chunk)[1] for chunk in _chunks(sql, rows)) if rows else 0

    def select(self, columns: str, source: str, rows: Sequence[Row], *, lenient: bool = False) -> list[list[Any]]:
        """The columns from a source that mentions `ROWS`, in no order. They travel as a single JSON value."""
        if not rows:
            return []
        sql = f"SELECT {self.JSON_ROWS.format(columns)} FROM {source}"
        return [row for chunk in _chunks(sql, rows) for row in self._json_rows(*chunk, lenient)]

    def select_where(self, columns: str, source: str, *parameters: object) -> list[list[Any]]:
        """Like a lenient `select`, for a source with plain parameters."""
        sql = f"SELECT {self.JSON_ROWS.format(columns)} FROM {source}"
        return self._json_rows(sql, [stored(each) for each in parameters], lenient=True)

    def _json_rows(self, sql: str, parameters: list[Any], lenient: bool) -> list[list[Any]]:
        text = self._execute(sql, parameters)[0][0][0] or "[]"
        rows: list[list[Any]] = json.loads(text)
        if type(text) is Undecodable:
            return [[self._checked(_marked(each), lenient) for each in row] for row in rows]
        return [[_restored(each) for each in row] for row in rows] if "\uffff" in text else rows

    def _checked(self, value: object, lenient: bool) -> object:
        if type(value) is not Undecodable:
            return _restored(value)
        if not lenient:
            raise BeamtreeError("unreadable", f"the journal {self.name} holds text that is not UTF-8; restore a backup")
        return value


def _chunks(sql: str, rows: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
    """In powers of two, so that a few prepared statements serve for any number of rows."""
    start = 0
    while left := len(rows) - start:
        count = min(_MOST_ROWS, 1 << (left.bit_length() - 1))
        values = [each for row in rows[start : start + count] for each in row]
        while count > 1 and sum(map(length_hint, values)) > _STATEMENT_BYTES:
            count //= 2
            del values[len(values) // 2 :]
        yield _expanded(sql, len(rows[0]), count), [stored(each) for each in values]
        start += count


@lru_cache(maxsize=512)
def _expanded(sql: str, width: int, count: int) -> str:
    values = "VALUES " + ",".join([f"({','.join('?' * width)})"] * count)

    def expand(match: re.Match[str]) -> str:
        if match[1] is None:
            return values
        names = ", ".join(f"column{n} AS {name}" for n, name in enumerate(match[1].split(", "), 1))
        return f"(SELECT {names} FROM ({values}) AS listed) AS given"

    return _ROWS.sub(expand, sql)


def stored(value: object) -> object:
    if not isinstance(value, str):
        return f"{stored(value.prefix)}\U0010ffff" if isinstance(value, PrefixEnd) else value
    if value.isascii() and "\0" not in value:
        return value
    if "\0" not in value and "\uffff" not in value and "\U0010ffff" not in value:
        with suppress(UnicodeEncodeError):
            value.encode()  # finds a surrogate many times faster than the pattern does
            return value
    return _UNSTORABLE.sub(lambda match: f"\uffff{ord(match[0]):06x}", value)


def _marked(value: object) -> object:
    return Undecodable(value) if isinstance(value, str) and _STRAY_BYTE.search(value) else value


def _restored(value: object) -> object:
    if isinstance(value, str) and "\uffff" in value:
        return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
    return value
