"""The state folder: its lock, and the journal's file in it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from runtime.errors import UsageError

JOURNAL_FILE = "journal.sqlite3"
_LOCK_FILE = "lock"


@contextmanager
def hold_folder(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other runtimes out. The system frees the lock if this process dies."""
    lock = filelock.FileLock(folder / _LOCK_FILE, mode=0o600, thread_local=False, fallback_to_soft=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(
            "state_locked",
            f"another runtime holds the state folder {folder}; stop it, or give this one a state folder of its own",
        ) from None
    except OSError as error:
        raise _unusable(folder, error) from None
    try:
        yield
    finally:
        lock.release()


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


def _unusable(folder: Path, error: OSError) -> UsageError:
    cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
    return UsageError(
        "storage_unavailable", f"cannot write to the state folder {folder}: {cause}; put that right, or choose another"
    )
