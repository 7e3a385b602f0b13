"""The process's open files: its limit on them, and what a forked child must not keep of them.

A program that is started inherits none of ours. A fork, as by `multiprocessing` in a tool, copies them all, and may
outlive us: its copy of a lock or a listening socket would keep the next runtime out.
"""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Protocol

_MOST_DESCRIPTORS = 65_536
_LOOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


_kept: weakref.WeakSet[_HasDescriptor] = weakref.WeakSet()
_never_closed: weakref.WeakSet[object] = weakref.WeakSet()
_forking = threading.local()


def allow_many_sockets() -> None:
    """Each model call in flight holds one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def identity(path: Path) -> tuple[int, int] | None:
    """Which file the path leads to, if any."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


def keep_from_forks(owner: _HasDescriptor) -> None:
    """In a forked child, its descriptor leads to the null device. Once closed, it must not give its old number."""
    _kept.add(owner)


def never_close_in_forks(owner: object) -> None:
    """A forked child never finalises it. For an owner that hides its descriptors, and writes when it is closed."""
    _never_closed.add(owner)


def _before_fork() -> None:
    # Until the child has its own handlers, a signal for it would be passed to the parent's event loop.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LOOP_SIGNALS)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    try:
        _leave_signals_to_parent()
        for owner in _never_closed:
            # The only kind of reference that outlasts the interpreter's end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
        _replace_descriptors()
    finally:
        _unblock_signals()


def _leave_signals_to_parent() -> None:
    """An event loop hears of signals through a socket, so ending the child with SIGTERM would stop the parent."""
    signal.set_wakeup_fd(-1)  # from Python 3.12 asyncio has done this, but it leaves its handlers
    for number in _LOOP_SIGNALS:
        package = str(getattr(signal.getsignal(number), "__module__", "")).partition(".")[0]
        if package in ("asyncio", "uvloop", "runtime"):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def _replace_descriptors() -> None:
    """Replaced rather than closed, since their owners still have the numbers, and may close them."""
    numbers = set()
    for owner in _kept:
        with suppress(Exception):  # it has been closed
            numbers.add(owner.fileno())
    _kept.clear()
    if numbers := numbers - {-1}:
        os.close(min(numbers))  # so that there is room, even at the limit
        null = os.open(os.devnull, os.O_RDWR)
        for number in numbers - {null}:
            os.dup2(null, number, inheritable=False)
        if null not in numbers:
            os.close(null)


os.register_at_fork(before=_before_fork, after_in_parent=_unblock_signals, after_in_child=_in_child)
