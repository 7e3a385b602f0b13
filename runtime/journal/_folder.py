"""The state folder: its lock, and the journal's file in it.

A runtime on SQLite has the folder to itself, and those on one PostgreSQL database share it. The lock's file names that
database. It is written only under the exclusive lock, so it holds still for whoever has the shared one.
"""

from __future__ import annotations

import asyncio
import errno
import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from runtime._descriptors import identity, keep_from_forks
from runtime.errors import UsageError

JOURNAL_FILE = "journal.sqlite3"
_LOCK_FILE = "lock"
_TRIES, _PAUSE = 100, 0.02  # while another has the exclusive lock, perhaps only to write the file


@contextmanager
def hold_folder(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other runtimes out. The system frees the lock if this process dies."""
    with _folder_lock(folder) as lock:
        if not lock.take(fcntl.LOCK_EX):
            raise _locked(folder, "SQLite")
        lock.write("")
        yield


@asynccontextmanager
async def share_folder(folder: Path, database: str, name: str) -> AsyncIterator[None]:
    """As `hold_folder`, but let in the runtimes on the same `database`. `name` is what people call that."""
    with _folder_lock(folder) as lock:
        if lock.take(fcntl.LOCK_EX):
            lock.write(f"{database!a}\n{name}")
        for _ in range(_TRIES):
            if is_taken := lock.take(fcntl.LOCK_SH):
                break
            await asyncio.sleep(_PAUSE)
        if not (is_taken and _read_lock_file(folder)[0] == ascii(database)):
            raise _locked(folder, name)
        yield


def database_of(folder: Path) -> str | None:
    """The name of the PostgreSQL database that the latest runtime in the folder had its journal in, if it had."""
    return _read_lock_file(folder)[1] or None


def _read_lock_file(folder: Path) -> tuple[str, str]:
    try:
        database, _, name = (folder / _LOCK_FILE).read_text("utf-8", "replace").partition("\n")
    except OSError:
        return "", ""
    return database, name


def _locked(folder: Path, journal: str) -> UsageError:
    held = f"another runtime holds the state folder {folder}"
    remedy = "stop it, or give this one a state folder of its own"
    if theirs := database_of(folder):
        why = f"{held}, and its journal is another: {theirs}, not {journal}; give both the same journal.url, {remedy}"
    elif journal == "SQLite":
        why = (
            f"{held}, and a SQLite journal is for one process; {remedy}. To run several, such as a web app's workers, "
            "give them all the URL of one PostgreSQL database as journal.url"
        )
    else:
        why = f"{held}, which is shared only by runtimes on one PostgreSQL database; {remedy}"
    return UsageError("state_locked", why)


@contextmanager
def _folder_lock(folder: Path) -> Iterator[_FolderLock]:
    with ExitStack() as opened:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            itself = opened.enter_context(closing(_Lock(folder, os.O_RDONLY)))
            file = opened.enter_context(closing(_Lock(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)))
        except OSError as error:
            raise _unusable(folder, error) from None
        yield _FolderLock(folder, itself, file)


class _FolderLock:
    """A lock on the folder, which cannot be deleted from under the journal, and on the file that releases look at."""

    def __init__(self, folder: Path, itself: _Lock, file: _Lock) -> None:
        self._folder = folder
        self._itself = itself
        self._file = file

    def take(self, mode: int) -> bool:
        """False if another is in the way. Between two modes, another may come in."""
        try:
            self._itself.take(mode)
            self._file.take(mode)
        except BlockingIOError:
            return False
        except OSError as error:
            raise _unusable(self._folder, error) from None
        return True

    def write(self, text: str) -> None:
        try:
            os.ftruncate(self._file.fileno(), 0)
            os.pwrite(self._file.fileno(), text.encode(errors="replace"), 0)
        except OSError as error:
            raise _unusable(self._folder, error) from None


class _Lock:
    """A file or a folder, opened to be locked."""

    def __init__(self, path: Path, flags: int) -> None:
        self._descriptor = os.open(path, flags, 0o600)
        keep_from_forks(self)

    def fileno(self) -> int:
        return self._descriptor

    def take(self, mode: int) -> None:
        try:
            fcntl.flock(self, mode | fcntl.LOCK_NB)
        except OSError as error:
            # NFS locks only what is open for writing, which a folder cannot be. There the file's lock must do.
            if error.errno != errno.EBADF:
                raise

    def close(self) -> None:
        with suppress(OSError):
            fcntl.flock(self, fcntl.LOCK_UN)  # a program that is being started has a copy of the descriptor
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)


class HeldFile:
    """A file that is held open, so that its number is not reused, to tell whether its path still leads to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
        self._identity = identity(path)

    def is_in_place(self) -> bool:
        return identity(self._path) == self._identity

    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def close(self) -> None:
        """Call it after SQLite has closed the file, since it may drop this process's locks on it."""
        os.close(self._descriptor)


def private_journal_file(folder: Path) -> Path:
    """It holds prompts and results, so it is for its owner alone. SQLite gives the files beside it the same mode."""
    path = folder / JOURNAL_FILE
    try:
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        if (mode := path.stat().st_mode) & 0o077:
            with suppress(PermissionError):  # somebody else's file, shared on purpose
                path.chmod(mode & 0o700)
    except OSError as error:
        raise _unusable(folder, error) from None
    return path


def copy_of(file: Path) -> Path:
    """Where the journal is written afresh, to scrub it."""
    return Path(f"{file}.scrubbed")


def remove_copy(file: Path) -> None:
    """It is scratch until it takes the journal's place."""
    for suffix in ("", "-journal", "-wal", "-shm"):
        with suppress(OSError):
            Path(f"{copy_of(file)}{suffix}").unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _unusable(folder: Path, error: OSError) -> UsageError:
    cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
    return UsageError(
        "storage_unavailable", f"cannot write to the state folder {folder}: {cause}; put that right, or choose another"
    )
