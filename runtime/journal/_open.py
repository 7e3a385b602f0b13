"""The three ways to a journal: own it, reach its owner through a relay, or only read it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import TypeVar

from registry import Registry
from runtime.errors import UsageError
from runtime.journal._actor import OwnedJournal, run_blocking
from runtime.journal._batch import Send
from runtime.journal._database import Database, StorageError
from runtime.journal._folder import JOURNAL_FILE, hold_folder, private_journal_file, share_folder
from runtime.journal._journal import Journal
from runtime.journal._notices import Listen
from runtime.journal._outbox import Outbox
from runtime.journal._reader import JournalReader
from runtime.journal._retention import Retention
from runtime.journal._settings import JournalSettings
from runtime.journal._sqlite import Sqlite
from runtime.journal._store import JournalStore

T = TypeVar("T")

_READS_AGAIN = 5
_MAX_SIZE_STORED = 1_000_000_000
_MAX_SIZE_IN_MEMORY = 64_000_000


@asynccontextmanager
async def open_journal(
    settings: JournalSettings,
    state_dir: Path | None,
    registry: Registry,
    *,
    now: Callable[[], float] = time.time,
    threaded: bool = True,
) -> AsyncIterator[OwnedJournal]:
    """Lock or share the state folder, and check or create the journal. It answers once its `child_spec()` is started.

    SQLite takes its time from `now`; PostgreSQL has its own clock. Unless `threaded`, all the work is done on the
    event loop, which suits a test on virtual time.

    Enter this before the tree starts and leave it after the tree stops. Raises UsageError: "state_locked",
    "journal_corrupt", "journal_too_new", "journal_in_use", "storage_unavailable" or "bad_config".
    """
    url = settings.postgres_url()
    default_size = _MAX_SIZE_IN_MEMORY if url is None and state_dir is None else _MAX_SIZE_STORED
    async with AsyncExitStack() as stack:
        if state_dir is not None and url is None:
            stack.enter_context(hold_folder(state_dir))
        db = _postgres(url) if url else Sqlite(None if state_dir is None else private_journal_file(state_dir), now=now)
        retention = Retention(settings.max_age, int(settings.max_size or default_size), settings.spending_max_age)
        store = JournalStore(db, settings.lease, retention)
        stack.push_async_callback(run_blocking, store.close, threaded=threaded)
        with _as_usage_error():
            await run_blocking(store.open, threaded=threaded)
        if state_dir is not None and url is not None:
            await stack.enter_async_context(share_folder(state_dir, db.identity, db.name))
        journal = OwnedJournal(store, registry, threaded=threaded)
        stack.push_async_callback(journal._close)
        yield journal


@asynccontextmanager
async def relayed_journal(
    send: Send, wait_ready: Callable[[], Awaitable[None]] | None = None, listen: Listen | None = None
) -> AsyncIterator[Journal]:
    """A journal that another process owns. `send` carries a batch to its `run_batch`, and brings back the answer.

    Both can be pickled. If `send` raises, the batch is sent again; its commits are applied only once. A relay that
    leaves only now and then gives `wait_ready`, and each batch gathers until that returns. `listen` leads to
    the owner's; without it, no notice comes.
    """
    outbox = Outbox(send, wait_ready)
    try:
        yield Journal(outbox, listen or (lambda *_: asyncio.Future()))
    finally:
        await outbox.close()


@contextmanager
def read_journal(settings: JournalSettings, state_dir: Path) -> Iterator[JournalReader]:
    """Read without the lock, and without changing anything.

    Raises UsageError, "no_journal" among others; or, on leaving, "journal_changed" if all must be read again.
    """
    url = settings.postgres_url()
    db = _postgres(url, read_only=True) if url else Sqlite(state_dir / JOURNAL_FILE, read_only=True)
    with closing(db), _as_usage_error():
        try:
            db.open()
            yield JournalReader(db)
        except Exception:
            db.check_reads()
            raise
        db.check_reads()


async def read_consistently(
    settings: JournalSettings, state_dir: Path, read: Callable[[JournalReader], Awaitable[T]]
) -> T:
    """`read` under `read_journal`, and again from the start if the file changes beneath it."""
    tries_left = _READS_AGAIN
    while True:
        try:
            with read_journal(settings, state_dir) as journal:
                return await read(journal)
        except UsageError as error:
            if error.kind != "journal_changed" or not tries_left:
                raise
        tries_left -= 1


def _postgres(url: str, *, read_only: bool = False) -> Database:
    try:
        from runtime.journal._postgres import Postgres
    except ImportError as error:
        raise UsageError(
            "missing_extra", "a PostgreSQL journal needs psycopg; run: pip install 'beamtree[postgres]'"
        ) from error
    return Postgres(url, read_only=read_only)


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise UsageError(error.kind, error.message) from None
