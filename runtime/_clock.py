"""The one clock that a runtime reads dates from."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from actors.lowlevel import virtual_clock

_SLEW = 0.05  # seconds of correction for each second that passes


class Clock:
    """Unix time that never jumps or runs backwards. Make it on the runtime's loop; any thread may read it.

    It starts at the wall clock's time and advances with the loop's, so it follows virtual time too. When the wall
    clock is stepped, it runs a little fast or slow until the two agree. `wall` is what the next start would read.
    """

    def __init__(self, wall: Callable[[], float] | None = None) -> None:
        virtual = virtual_clock()
        self.wall = wall or (virtual.wall if virtual else lambda: time.time())
        self._loop = asyncio.get_running_loop()
        self._slept = _suspended()
        self._last = self._loop.time() + self._slept, self.wall()

    def now(self) -> float:
        (then, reading), wall, awake = self._last, self.wall(), self._loop.time()
        ticks = awake + self._slept
        error = abs(wall - reading - (ticks - then))
        if error > 0.25:  # else the machine has not slept since
            self._slept = _suspended()
            ticks = awake + self._slept
        elif error <= (ticks - then) * _SLEW:  # the two agree, as they nearly always do
            self._last = ticks, wall
            return wall
        passed = max(ticks - then, 0.0)
        reading += passed
        reading += max(-passed * _SLEW, min(wall - reading, passed * _SLEW))
        self._last = ticks, reading
        return reading

    def call_at(self, moment: float, action: Callable[[], object]) -> asyncio.TimerHandle:
        return self._loop.call_later(moment - self.now(), action)


def _suspended() -> float:
    """Whole seconds that the machine has slept, which a loop's clock leaves out."""
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return 0
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) - time.clock_gettime(time.CLOCK_MONOTONIC))
