"""Carries out one schedule: reads its state, applies the rules, and starts and cancels its runs.

Each change is a `Swap` of the state that was read, so of several runtimes on one journal only one makes it.
Each schedule has an actor, `_runtime/_schedule.NAME/0`, under `_runtime/_schedules/0`.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from actors import Actor
from actors.lowlevel import log
from runtime._keys import system_key
from runtime._signals import Latch
from runtime.calls import Services
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Swap
from runtime.schedules._claims import claims_of_others
from runtime.schedules._settings import STATE_PREFIX, Runner, Schedule, request_for
from runtime.schedules._state import Rules, ScheduleState
from supervisors import Backoff, ChildSpec, Supervisor
from supervisors.lowlevel import SUPERVISOR_DEFAULTS

SCHEDULES = system_key("schedules")
_LONGEST_SLEEP = 60.0  # the machine may be suspended, or a notice missed
_BACKOFF = Backoff(0.25, 15.0, jitter=0)


class ScheduleDriver:
    """The work of one schedule. It outlives its actor. `since` is when this replica got the schedule's times.

    Attributes:
        state: As last read or written.
        failure: Why the last attempt got no further, until one does.
    """

    def __init__(self, name: str, schedule: Schedule, since: float, services: Services, runner: Runner) -> None:
        self.rules = Rules(name, schedule)
        self._journal = services.journal.fail_fast
        self._clock = services.clock
        self._replicas = services.replicas
        self._runner = runner
        self._up_since = self._clock.now()
        self._since = since
        self._others = claims_of_others(self._replicas, name)
        self._watches: dict[str, ExitStack] = {}
        self.state = self.rules.read(None, self._up_since)
        self._stored: str | None = None
        self._lock = asyncio.Lock()
        self._woken = Latch()
        self._next_at = self.rules.timing.next(self._up_since)
        self.failure: BeamtreeError | None = None
        self._failure_since = 0.0

    def change(self, schedule: Schedule, since: float) -> None:
        self.rules, self._since = Rules(self.rules.name, schedule), since
        self.state = self._read(self.state.model_dump_json())
        self.wake()

    def note_replicas(self) -> None:
        """One that has gone may have left a firing queued, or been the last with the times in force."""
        if (others := claims_of_others(self._replicas, self.rules.name)) != self._others:
            self._others = others
            self.wake()

    def wake(self) -> None:
        self._woken.set()

    async def register(self) -> None:
        """Record that the schedule exists, so that firings are owed from now on."""
        async with self._lock:
            await self._save(await self._load())

    async def work(self) -> None:
        try:
            await self._work()
        finally:
            self._watch(())

    async def _work(self) -> None:
        retry = _BACKOFF.initial
        while True:
            self._woken = Latch()
            async with self._lock:
                await self._attempt()
            self._watch(self.state.running)
            pause = min(self._next_at - self._clock.now(), _LONGEST_SLEEP)
            if self.failure:
                pause = min(pause, retry) if pause > 0 else retry
            retry = _BACKOFF.after(retry) if self.failure else _BACKOFF.initial
            await self._woken.wait_at_most(max(pause, 0.001))

    async def fire_by_hand(self) -> tuple[str, str | None]:
        """Returns the run's id, and why it has not started yet, if it has not."""
        async with self._lock:
            while True:
                state, id = self.rules.fire_by_hand(await self._load(), self._clock.now())
                if id not in state.queued:
                    if self.failure and not state.running:
                        why = f"{state.queued[0]} is queued already, and waits since {self.failure.message}"
                        raise BeamtreeError(self.failure.kind, why)
                    why = f"{self.rules.name} skips firings while run {(state.running + state.queued)[0]} is unfinished"
                    raise UsageError("overlap", f"{why}; wait for that run, or cancel it")
                if await self._save(state):
                    break
            self.wake()  # so that it starts even if this caller leaves
            await self._attempt()
        if id not in self.state.queued:
            return id, None
        return id, self.failure.message if self.failure else "an earlier firing is unfinished"

    def describe(self) -> Mapping[str, object]:
        """From any thread."""
        state, failure = self.state, self.failure
        next_at = self.rules.in_force(state).next(state.through)
        facts = {"schedule": self.rules.name, "next_at": next_at, "running": state.running, "queued": len(state.queued)}
        if failure:
            idle = self._clock.now() - self._failure_since
            return {"status": "waiting", "waiting_on": f"{failure.kind}: {failure.message}", "idle": idle, **facts}
        return {"status": "idle", **facts}

    def _watch(self, runs: Iterable[str]) -> None:
        """Wake when one of these ends in another replica."""
        earlier, self._watches = self._watches, {}
        for run in runs:
            if (watch := earlier.pop(run, None)) is None:
                (watch := ExitStack()).enter_context(self._replicas.watches.watching(run, lambda _: self.wake()))
            self._watches[run] = watch
        for watch in earlier.values():
            watch.close()

    async def _attempt(self) -> None:
        try:
            while await self._step():
                pass
        except BeamtreeError as error:
            if self.failure is None:
                self._failure_since = self._clock.now()
            if self.failure is None or self.failure.kind != error.kind:
                level = logging.INFO if error.kind == "draining" else logging.WARNING
                log(level, "schedule.delayed", schedule=self.rules.name, kind=error.kind, cause=error.message)
            self.failure = error
        else:
            self.failure = None
        self._next_at = self.rules.in_force(self.state).next(self.state.through)

    async def _step(self) -> bool:
        """Returns whether there may be more to do at once."""
        state = await self._load()
        rules = self.rules
        up_since = min([self._up_since, *(each.since for each in self._others.values())])
        state = rules.advance(state, up_since, self._clock.now())
        if not await self._save(state):
            return True
        if state.unlogged:
            for skip in state.unlogged:
                log(logging.WARNING, "schedule.skipped", schedule=rules.name, **vars(skip))
            await self._save(state.but(unlogged=()))
        elif id := rules.startable(state):
            await self._start(id, rules.started(state))
        elif state.cancelling:
            await asyncio.gather(*map(self._runner.cancel, state.running))
        else:
            return False
        return True

    async def _start(self, id: str, then: ScheduleState) -> None:
        swap = self._swap(then)
        try:
            await self._runner.submit(request_for(self.rules.schedule, id), along=(swap,))
        except BeamtreeError as error:
            if error.kind not in ("changed", "result_evicted"):
                raise
        if await self._journal.value("", swap.name) == swap.old:  # the id was taken, so that run stands for this one
            await self._save(then)

    async def _load(self) -> ScheduleState:
        self._stored = await self._journal.value("", STATE_PREFIX + self.rules.name)
        text = self._stored or self.state.model_dump_json()  # one that lacks the schedule may have removed it
        records = await asyncio.gather(*map(self._journal.run, self._read(text).running))
        return self.rules.observe(self._read(text), records)  # a reload may have come by now

    def _read(self, stored: str) -> ScheduleState:
        return self.rules.read(stored, self._since, self._others.values())

    async def _save(self, state: ScheduleState) -> bool:
        """False if another runtime has changed the state since it was loaded."""
        if (swap := self._swap(state)).new != swap.old:
            try:
                await self._journal.commit(None, swap)
            except BeamtreeError as error:
                if error.kind != "changed":
                    raise
                return False
        self._stored, self.state = swap.new, state
        return True

    def _swap(self, state: ScheduleState) -> Swap:
        return Swap("", STATE_PREFIX + self.rules.name, self._stored, state.model_dump_json())


class ScheduleActor(Actor):
    """The actor that runs one schedule's driver."""

    def __init__(self, driver: ScheduleDriver) -> None:
        self._driver = driver

    async def init(self) -> None:
        self.start_task(self._driver.work())

    def describe(self) -> Mapping[str, object]:
        return self._driver.describe()


class ScheduleSupervisor(Supervisor):
    """The supervisor of the schedules' actors. It lists them at each start, since a reload may have changed them."""

    def __init__(self, drivers: Mapping[str, ScheduleDriver]) -> None:
        super().__init__([schedule_spec(each) for each in drivers.values()])


def supervisor_spec(drivers: Mapping[str, ScheduleDriver]) -> ChildSpec[ScheduleSupervisor]:
    return ChildSpec(ScheduleSupervisor, SCHEDULES, (drivers,), **SUPERVISOR_DEFAULTS)


def schedule_spec(driver: ScheduleDriver) -> ChildSpec[ScheduleActor]:
    return ChildSpec(ScheduleActor, system_key(f"schedule.{driver.rules.name}"), (driver,))
