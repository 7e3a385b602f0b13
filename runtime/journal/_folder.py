"""The state folder: its lock, and the journal's file in it."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from runtime._descriptors import identity, keep_from_forks
from runtime.errors import UsageError

JOURNAL_FILE = "journal.sqlite3"
_LOCK_FILE = "lock"


@contextmanager
def hold_folder(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other runtimes out. The system frees the lock if this process dies.

    The lock is on the folder itself, which cannot be deleted from under the journal. Earlier releases look at the file.
    """
    with ExitStack() as locks:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            locks.enter_context(_Lock(folder, os.O_RDONLY))
            locks.enter_context(_Lock(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW))
        except BlockingIOError:
            raise UsageError(
                "state_locked",
                f"another runtime holds the state folder {folder}; stop it, or give this one a state folder of its own",
            ) from None
        except OSError as error:
            raise _unusable(folder, error) from None
        yield


class _Lock:
    """An exclusive lock on a file or a folder. Entering raises BlockingIOError if another holds it."""

    def __init__(self, path: Path, flags: int) -> None:
        self._descriptor = os.open(path, flags, 0o600)
        keep_from_forks(self)

    def fileno(self) -> int:
        return self._descriptor

    def __enter__(self) -> None:
        try:
            fcntl.flock(self, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # NFS locks only what is open for writing, which a folder cannot be. There the file's lock must do.
            if error.errno != errno.EBADF:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            fcntl.flock(self, fcntl.LOCK_UN)  # a program that is being started has a copy of the descriptor
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)


class HeldFile:
    """Tells whether a path still leads to the file that it did. Holding it open keeps its number from being reused."""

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
