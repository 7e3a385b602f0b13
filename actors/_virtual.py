"""What a test's virtual clock must be told: when its loop is idle only because it waits for work in real time."""

from __future__ import annotations

import asyncio
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol


class VirtualClock(Protocol):
    """The clock of a loop on virtual time, which must not jump ahead while real work is under way."""

    @property
    def working(self) -> bool:
        """Whether real work is under way."""

    def wall(self) -> float:
        """Unix time."""

    def real_work(self, *, if_connected: bool) -> AbstractContextManager[None]: ...


virtual_clocks: dict[asyncio.AbstractEventLoop, VirtualClock] = {}
"""The loops that are on virtual time."""

_NOTHING = nullcontext()


def virtual_clock() -> VirtualClock | None:
    """The running loop's, if it has one."""
    return virtual_clocks.get(asyncio.get_running_loop()) if virtual_clocks else None


def real_work(*, if_connected: bool = False) -> AbstractContextManager[None]:
    """Put this round a wait for a thread, a process or a server, so that virtual time does not skip ahead meanwhile.

    `if_connected` is for code that may only be sleeping: it counts while the loop has a connection or a child process.
    """
    clock = virtual_clock()
    return clock.real_work(if_connected=if_connected) if clock else _NOTHING
