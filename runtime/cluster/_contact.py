"""A worker's knowledge that its head lives, and has not given it up."""

from __future__ import annotations

import os
import time

from runtime._signals import Condition

_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # it goes on while the machine sleeps


def now() -> float:
    return time.clock_gettime(_CLOCK)


class Contact:
    """A permit or a commit's answer may have waited out a pause, so neither says that a call may still begin.

    An answered heartbeat does, for a time that is counted from its sending and is shorter than the head's patience.
    """

    def __init__(self) -> None:
        self._parent = os.getppid()
        self._until = 0.0
        self._confirmed = Condition()

    @property
    def orphaned(self) -> bool:
        """Ray on this machine has died, as a private one does with the head. From any thread."""
        return os.getppid() != self._parent

    def confirm(self, until: float) -> None:
        self._until = until
        self._confirmed.notify()

    async def wait_confirmed(self) -> None:
        while now() >= self._until or self.orphaned:
            await self._confirmed.wait()
