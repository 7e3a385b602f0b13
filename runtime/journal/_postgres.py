"""The journal in PostgreSQL, in the schema `beamtree`. Any number of runtimes may share it."""

from __future__ import annotations

import asyncio
import itertools
import math
import re
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from runtime._descriptors import keep_from_forks
from runtime.errors import UsageError
from runtime.journal._commits import ROW_BYTES
from runtime.journal._database import Database, Duplicate, MissingReference, Row, StorageError, stored
from runtime.journal._patterns import as_regex, in_json
from runtime.journal._schema import current_format, migrate, stored_format

# A client that is paused inside a transaction holds locks that others need, so the server ends it.
_PAUSE_SECONDS = 3
_TIMEOUT = f"{_PAUSE_SECONDS}s"
_BYTES_A_SECOND = 1_000_000  # the slowest that a client at work may be
_SET_UP = f"""
    SET search_path = beamtree; SET jit = off; SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '{_TIMEOUT}'; SET lock_timeout = '{_TIMEOUT}';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
# That timeout misses a client that was paused in the middle of sending a statement, or of reading its result.
_END_PAUSED_CLIENTS = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name LIKE 'beamtree%'
        AND wait_event_type = 'Client' AND xact_start IS NOT NULL AND state_change < now() - interval '{_TIMEOUT}'"""
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
_MIGRATION_LOCK = int.from_bytes(b"beamtree")
_BUDGET_LOCKS = 32  # budgets share them, since the server has room for only so many
_WRITERS = r"^beamtree(-[0-9]+)?$"  # their application_name: from format 2 on, it ends in the format
_CHECKS_FOR_OLDER = 10
_RECONNECT_AFTER = 0.5
_SAMPLED_BYTES, _ROUGHLY_SAMPLED_BYTES = 16_000_000, 500_000
_PAYLOADS = {
    "runs": ("request", "result"),
    "entries": ("data",),
    "session_values": ("value",),
    "sessions": ("owner",),
    "waiters": ("data",),
    "blobs": ("data",),
    "run_blobs": ("name",),
    "messages": ("id", "body"),
    "evictions": ("status",),
}
_FAULTS_OF_THE_DATA = ("21", "22", "23", "54", "42804", "42883")  # SQLSTATE classes and codes


class Postgres(Database):
    """A connection to PostgreSQL."""

    TYPES: ClassVar = {
        "text": 'TEXT COLLATE "C"',
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "bytes": "BYTEA",
        "by_key": "",
    }
    FOR_UPDATE = "FOR UPDATE OF s"
    FOR_SHARE = "FOR KEY SHARE"
    SKIP_LOCKED = "FOR UPDATE SKIP LOCKED"
    SIZE_OF = "pg_column_size"
    LENGTH_OF = "octet_length({})"
    IN_FULL = "{}"
    BEGIN_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    AMONG = "n = ANY(ARRAY(SELECT json_array_elements_text(?::json)::bigint))"  # opaque, so always by the key
    JSON_ROWS = "json_agg(json_build_array({}))::text"
    has_listeners = True

    def __init__(self, url: str, *, read_only: bool = False) -> None:
        given = _parse(url)
        self._application = "beamtree-reader" if read_only else f"beamtree-{current_format()}"
        self._is_open = False
        self._options: dict[str, Any] = (
            _DEFAULTS | given | {"application_name": self._application, "client_encoding": "UTF8"}
        )
        self._secrets = [given[name] for name in ("password", "sslpassword") if given.get(name)]
        self._read_only = read_only
        self._connection: psycopg.Connection[Any] | None = None
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"

    def open(self) -> None:
        self.begin(write=not self._read_only)
        [[encoding]] = self.query("SHOW server_encoding")
        if encoding != "UTF8":
            raise UsageError("bad_config", f"{self.name} is encoded in {encoding}; create it with ENCODING 'UTF8'")
        if not self._read_only:
            self.execute("SET LOCAL lock_timeout = '10min'")  # another runtime may be migrating it
            self.execute("SET LOCAL idle_in_transaction_session_timeout = '1min'")  # a migration decodes large rows
            self.query("SELECT pg_advisory_xact_lock(?)", _MIGRATION_LOCK)
        [[has_schema, has_journal]] = self.query(
            """SELECT EXISTS (SELECT 1 FROM pg_namespace WHERE nspname = 'beamtree'),
            EXISTS (SELECT 1 FROM pg_tables WHERE schemaname = 'beamtree' AND tablename = 'journal_format')"""
        )
        self.format = version = stored_format(self) if has_journal else 0
        if not self._read_only:
            if not has_schema:
                self.execute("CREATE SCHEMA beamtree")
            if 0 < version < current_format():
                self._refuse_if_in_use(version)
            migrate(self, version)
            self.identity = self._identify()
        elif not version:
            raise UsageError("no_journal", f"there is no journal in {self.name}; check journal.url")
        self.commit()
        self._is_open = True

    def has_replicas_connected(self) -> bool:
        sql = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND application_name IN (?, ?)"
        return bool(self.query(sql, f"beamtree-{self.format}", "beamtree-listener"))

    def _identify(self) -> str:
        """A standby that takes over has the same system identifier."""
        [[may_ask, database]] = self.query(
            "SELECT has_function_privilege('pg_control_system()', 'execute'), current_database()::text"
        )
        server = self.query("SELECT system_identifier FROM pg_control_system()")[0][0] if may_ask else self.name
        return f"{server}/{database}"

    def _refuse_if_in_use(self, version: int) -> None:
        """An older runtime shows by its connection, or else, while it is between two, by its leases."""
        for _ in range(_CHECKS_FOR_OLDER):  # the connection of one that has just stopped takes a moment to go
            older = self.query(
                """SELECT pid FROM pg_stat_activity
                WHERE datname = current_database() AND application_name ~ ? AND application_name <> ?""",
                _WRITERS,
                self._application,
            )
            if not older:
                break
            time.sleep(0.05)
            self.query("SELECT pg_stat_clear_snapshot()")
        [[left]] = self.query(
            """SELECT max(expires_at) - extract(epoch FROM clock_timestamp())::float8
            FROM sessions WHERE owner IS NOT NULL"""
        )
        if older:
            sign = f"is connected to it (server process {older[0][0]}); stop every older runtime"
        elif left is not None and left > 0:
            sign = f"holds leases in it; stop every older runtime, wait {math.ceil(left)} s for the leases to end"
        else:
            return
        raise UsageError(
            "journal_in_use",
            f"the journal {self.name} must be migrated from format {version}, but an older beamtree {sign}, "
            "and start this one again",
        )

    def allow_time_for(self, size: int) -> None:
        if size > _BYTES_A_SECOND:
            seconds = _PAUSE_SECONDS + size // _BYTES_A_SECOND
            self.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{seconds}s'")

    def begin(self, *, write: bool) -> None:
        begin = "BEGIN" if write else "BEGIN READ ONLY"  # in one round trip with the time
        [[self.now]] = self.query(f"{begin}; SELECT extract(epoch FROM clock_timestamp())::float8")

    def commit(self) -> None:
        try:
            self.execute("COMMIT")
        except StorageError as error:
            error.in_doubt = True
            raise

    def rollback(self) -> None:
        if self._connection is not None:
            try:
                self._connection.rollback()
            except psycopg.Error:
                self.disconnect()

    def used_bytes(self, limit: int) -> int:
        """Files do not shrink when rows go, so this adds up the rows: all of a small table, a sample of a large one."""
        files = self.query(
            """SELECT relname::text, pg_relation_size(oid), pg_total_relation_size(oid) FROM pg_class
            WHERE relnamespace = 'beamtree'::regnamespace AND relname = ANY(?)""",
            list(_PAYLOADS),
        )
        on_disk = sum(whole for _, _, whole in files)
        sample = _SAMPLED_BYTES if on_disk > limit else _ROUGHLY_SAMPLED_BYTES  # only the first can lead to removals
        total = 0.0
        for table, size, _ in files:
            if size:
                share = min(1.0, sample / size)
                payload = " + ".join(f"coalesce(pg_column_size({column}), 0)" for column in _PAYLOADS[table])
                rows = f"{table} TABLESAMPLE SYSTEM ({share * 100:f})"
                total += self.query(f"SELECT coalesce(sum({ROW_BYTES} + {payload}), 0) FROM {rows}")[0][0] / share
        return int(min(total, on_disk))

    def shrink(self, max_size: int) -> bool:
        return False  # autovacuum's job

    def contains(self, column: str, text: str) -> tuple[str, Row]:
        return f"{column} ~ ?", (as_regex(text),)

    def fields_contain(self, column: str, paths: Sequence[str], text: str) -> tuple[str, Row]:
        """By a pattern, since a cast to JSON fails on damage, and on an escaped NUL."""
        names, wanted = "|".join(path.rpartition(".")[2] for path in paths), as_regex(in_json(text))
        return f"({column} ~ ? AND {column} ~ ?)", (wanted, rf'"(?:{names})":"(?:[^"\\]|\\.)*{wanted}')

    def lock_sessions(self, names: Collection[str], owners: Collection[str]) -> None:
        """A batch changes many, and two that each held one that the other wants would wait a second to be parted."""
        if len(names) > 1 or owners:
            rows = "SELECT 1 FROM sessions WHERE session = ANY(?) OR owner = ANY(?) ORDER BY session FOR NO KEY UPDATE"
            self.query(f"SELECT count(*) FROM ({rows}) AS locked", [*map(stored, names)], [*map(stored, owners)])

    def lock_budgets(self, names: Collection[str]) -> None:
        keys = sorted({_MIGRATION_LOCK + 1 + zlib.crc32(ascii(name).encode()) % _BUDGET_LOCKS for name in names})
        self.query("SELECT count(pg_advisory_xact_lock(key)) FROM unnest(?::bigint[]) AS key", keys)

    def notify(self, payloads: Sequence[tuple[str, str]]) -> None:
        self.change("SELECT pg_notify(channel, payload) FROM ROWS(channel, payload)", payloads)

    async def listen(self, channels: Sequence[str], hear: Callable[[str], None], greeting: str) -> None:
        options: dict[str, Any] = self._options | {"application_name": "beamtree-listener"}
        while True:
            with suppress(psycopg.Error):  # the other connection reports an outage
                connection = await psycopg.AsyncConnection.connect(autocommit=True, **options)
                try:
                    keep_from_forks(connection)
                    await connection.execute("; ".join(f"LISTEN {each}" for each in channels))
                    hear(greeting)
                    async for notice in connection.notifies():
                        hear(notice.payload)
                finally:
                    await connection.close()
            await asyncio.sleep(_RECONNECT_AFTER)

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _execute(self, sql: str, parameters: list[Any]) -> tuple[list[Row], int]:
        connection = self._connection or self._connect()
        try:
            cursor = psycopg.RawCursor(connection).execute(_numbered(sql), parameters)
            while cursor.nextset():
                pass
            return cursor.fetchall() if cursor.description else [], cursor.rowcount
        except psycopg.Error as error:
            raise self._translated(connection, error) from None

    def _connect(self) -> psycopg.Connection[Any]:
        try:
            # Nothing is prepared: a plan made while the tables were empty would serve them badly later.
            self._connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)
            keep_from_forks(self._connection)
            self._connection.execute(_SET_UP)
            found = self._is_open and self._connection.execute("SELECT max(version) FROM journal_format").fetchone()
        except psycopg.Error as error:
            self.disconnect()
            raise self._unavailable(error, "check that PostgreSQL is running, and journal.url") from None
        if found and found[0] != self.format:
            self.disconnect()
            cause = f"the journal {self.name} changed to format {found[0]} while this runtime was cut off from it"
            raise StorageError("storage_unavailable", f"{cause}; restart it, with a beamtree that reads that format")
        return self._connection

    def _translated(self, connection: psycopg.Connection[Any], error: psycopg.Error) -> Exception:
        if isinstance(error, errors.UniqueViolation):
            return Duplicate()
        if isinstance(error, errors.ForeignKeyViolation):
            return MissingReference()
        if connection.closed:
            self.disconnect()
            return self._unavailable(error, "check that PostgreSQL is running", passing=True)
        if error.sqlstate is None or error.sqlstate.startswith(_FAULTS_OF_THE_DATA):
            return ValueError(str(error))
        if isinstance(error, errors.LockNotAvailable):
            with suppress(psycopg.Error):
                connection.rollback()
                connection.execute(_END_PAUSED_CLIENTS)
        if isinstance(error, errors.LockNotAvailable | errors.DeadlockDetected):
            return self._unavailable(error, "end the transaction that holds its locks", passing=True)
        self.disconnect()  # after a failover, the same address may lead to a server that can write
        return self._unavailable(error, "see the server's log", readable=True)

    def _unavailable(
        self, error: psycopg.Error, remedy: str, *, passing: bool = False, readable: bool = False
    ) -> StorageError:
        cause = str(error).strip().partition("\n")[0]
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        message = f"cannot use the journal {self.name}: {cause}; {remedy}"
        return StorageError("storage_unavailable", message, passing=passing, readable=readable)


def _parse(url: str) -> dict[str, str]:
    """libpq quotes what it cannot parse, and takes part of an unescaped password for the host or the database."""
    with suppress(psycopg.Error, UnicodeError):
        options = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        misread = "@" in options.get("host", "")[1:] + options.get("dbname", "")
        if not misread and re.fullmatch(r"[\d,]*", options.get("port", "")):
            return options
    raise UsageError(
        "bad_config",
        "the journal's URL is not valid; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with @ / % and spaces in the password as %40 %2F %25 and %20",
    )


@lru_cache(maxsize=512)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
