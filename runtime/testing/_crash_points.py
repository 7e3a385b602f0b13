"""Crashing a runtime at each write to its journal in turn."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar, cast

from actors.lowlevel import virtual_clock
from runtime._assembly import Parts, for_virtual_time
from runtime._runtime import Runtime, config_of, replace_parts
from runtime.config import HttpSettings
from runtime.errors import UsageError
from runtime.journal import Journal
from runtime.testing._faulty_journal import FaultyJournal, storage
from runtime.testing._virtual_time import virtual_time

T = TypeVar("T")

_YEAR = 366 * 86_400.0
_THREAD_MILLISECONDS = 5000
_CRASHED = object()


def crash_points() -> Iterator[CrashPoint]:
    """Each write to the journal in turn, first lost and then stored. The last point is past the end: nothing crashes.

    for point in crash_points():
        emails.clear()
        result = await point.run(lambda: Runtime(roles=roles), lambda rt: rt.run("Go.", role="mailer", id="r"))
        assert len(emails) <= 1, point
    """
    for write in count(1):
        for stored in (False, True):
            yield (point := CrashPoint(write, stored))
            if point.crashed is None:
                raise UsageError("bad_request", f"{point} was not tried; await `point.run(...)` for each point")
            if not point.crashed:
                return


@dataclass
class CrashPoint:
    """A crash at the journal's write number `write`, from 1. The write is `stored` or lost, and never acknowledged."""

    write: int
    stored: bool
    crashed: bool | None = field(default=None, init=False, repr=False)
    """After `run`, whether the work got as far as that write."""

    async def run(
        self,
        new_runtime: Callable[[], Runtime],
        drive: Callable[[Runtime], Awaitable[T]],
        *,
        downtime: float = 0.0,
        timeout: float | None = _YEAR,
    ) -> T:
        """Await `drive` on a new runtime until the crash, then from its start on another. Returns what it returns.

        The two share an empty journal in memory, in place of their own, and are `downtime` seconds apart on virtual
        time. Raises what `drive` raises, or TimeoutError if it takes `timeout` seconds on either.
        """
        try:
            with nullcontext() if virtual_clock() else virtual_time():
                first = _RuntimeUnderTest(new_runtime())
                async with storage(first.settings) as journal:
                    outcome = await first.run(journal, drive, timeout, self)
                    self.crashed = outcome is _CRASHED
                    if self.crashed:
                        await asyncio.sleep(downtime)
                        outcome = await _RuntimeUnderTest(new_runtime()).run(journal, drive, timeout)
                    return cast("T", outcome)
        except Exception as error:
            error.add_note(f"{'after' if self.crashed else 'before'} the crash at {self}")
            raise


class _RuntimeUnderTest:
    """One runtime, from its start to its crash or its orderly end."""

    def __init__(self, rt: Runtime) -> None:
        if not isinstance(rt, Runtime):
            raise UsageError("bad_request", f"new_runtime must return a Runtime, not a {type(rt).__name__}")
        config = config_of(rt)
        self.settings = for_virtual_time(config.journal.model_copy(update={"url": None, "url_env": None}))
        without_folder = config.runtime.model_copy(update={"state_dir": None})
        self._config = config.model_copy(
            update={"runtime": without_folder, "journal": self.settings, "http": HttpSettings()}
        )
        self._rt = rt

    async def run(
        self,
        journal: Journal,
        drive: Callable[[Runtime], Awaitable[T]],
        timeout: float | None,
        point: CrashPoint | None = None,
    ) -> object:
        """What `drive` returns, or _CRASHED."""

        async def live() -> T:
            async with self._rt as rt:
                try:
                    return await _within(timeout, drive(rt))
                finally:
                    faulty.at = None

        def crash(_: object) -> None:
            faulty.die()
            life.cancel()
            for actor in self._rt.registry.select().values():
                actor.kill()

        faulty = FaultyJournal(journal, point.write if point else None, crash, stored=not point or point.stored)
        replace_parts(self._rt, self._config, Parts(journal=cast("Journal", faulty), shares_journal=False))
        life = asyncio.create_task(live())
        try:
            await asyncio.wait([life])
        finally:
            life.cancel()
        if not faulty.dead.is_set():
            return life.result()
        if not life.cancelled():
            life.exception()  # that the root has died is no news
        await _wait_for_threads()
        await faulty.end_leases()
        return _CRASHED


async def _within(timeout: float | None, work: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await work
    except TimeoutError:
        if deadline.expired():
            why = f"`drive` has not returned in {timeout:g} s of virtual time; does the run wait for a person?"
            raise TimeoutError(why) from None
        raise


async def _wait_for_threads() -> None:
    """A thread cannot be killed, so its step must end before the next runtime begins."""
    clock = virtual_clock()
    for _ in range(_THREAD_MILLISECONDS):
        if not (clock and clock.working):
            return
        await asyncio.sleep(0.001)
