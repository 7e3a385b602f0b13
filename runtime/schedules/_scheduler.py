"""A runtime's schedules: it follows the config, lists them, and fires one on request."""

from __future__ import annotations

import asyncio
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from actors import Ref
from runtime._settings import suggest
from runtime.calls import Services
from runtime.errors import BeamtreeError, UsageError
from runtime.events import Event
from runtime.journal import Put, Swap
from runtime.schedules._claims import ScheduleClaim, claims_of_others
from runtime.schedules._settings import STATE_PREFIX, Runner, Schedule
from supervisors import ChildError, Supervisor, delete_child, start_child, terminate_child

if TYPE_CHECKING:
    from runtime.schedules._driver import ScheduleDriver

_KEPT_UNCLAIMED = 3600.0  # seconds; the only replica that has a schedule may be restarting


class Scheduler:
    """A runtime's schedules. Use it on the loop. It writes nothing until it is started, as one that `fires` is."""

    def __init__(self, services: Services, schedules: Mapping[str, Schedule], *, fires: bool) -> None:
        self._services = services
        self._schedules = schedules
        self._fires = fires
        self._drivers: dict[str, ScheduleDriver] = {}
        self._started: tuple[Ref[Supervisor], Runner] | None = None
        self._is_supervised = False
        self._changing = asyncio.Lock()
        self._replicas = services.replicas
        self._claimed_at: dict[str, float] = {}  # of the schedules that only other replicas have, or had
        self._fire_there = self._replicas.calls.expose("fire", self._fire_here)
        self._claims: dict[str, ScheduleClaim] = {}
        self._claim()  # so that its first heartbeat says so

    async def start(self, root: Ref[Supervisor], runner: Runner) -> None:
        with suppress(BeamtreeError):  # storage has just gone away, so the next start forgets them
            stored = await self._services.journal.fail_fast.values("", STATE_PREFIX)
            for name in {each.removeprefix(STATE_PREFIX) for each in stored} - self._schedules.keys():
                if self._replicas.has_peers:
                    self._claimed_at[name] = self._services.clock.now()
                else:
                    self._forget(name)
        self._started = root, runner
        self._replicas.on_heartbeat.append(self._note_replicas)
        await self.configure(self._schedules)

    async def configure(self, schedules: Mapping[str, Schedule]) -> None:
        """The runs of one that is removed go on, and its queued firings are dropped unless a replica has it."""
        async with self._changing:
            self._schedules = schedules
            self._claim()
            if self._started and (schedules or self._drivers):
                await self._match_actors(*self._started)

    def _claim(self) -> None:
        earlier, self._claims = self._claims, {}
        for name, schedule in self._schedules.items() if self._fires else ():
            from runtime.schedules._timing import Timing

            timing = str(Timing(schedule.cron, schedule.every, schedule.timezone))
            claim = ScheduleClaim(timing, self._services.clock.now())
            self._claims[name] = earlier[name] if name in earlier and earlier[name].timing == claim.timing else claim
        self._replicas.update(schedules=self._claims)

    async def _match_actors(self, root: Ref[Supervisor], runner: Runner) -> None:
        from runtime.schedules._driver import (
            SCHEDULES,
            ScheduleDriver,
            ScheduleSupervisor,
            schedule_spec,
            supervisor_spec,
        )

        services, drivers = self._services, self._drivers
        if not self._is_supervised:
            await start_child(root, supervisor_spec(drivers))
            services.bus.listen(self._note_ending, ["run_finished"])
            self._is_supervised = True
        supervisor = services.registry.via(SCHEDULES, ScheduleSupervisor)
        for name in drivers.keys() - self._schedules.keys():
            key = schedule_spec(drivers.pop(name)).key
            with suppress(ChildError):  # the supervisor has been restarted without it
                await terminate_child(supervisor, key)
                await delete_child(supervisor, key)
            if claims_of_others(self._replicas, name):
                self._claimed_at[name] = services.clock.now()
            else:
                self._forget(name)
        for name, schedule in self._schedules.items():
            if name in drivers:
                drivers[name].change(schedule, self._claims[name].since)
                continue
            driver = ScheduleDriver(name, schedule, self._claims[name].since, services, runner)
            with suppress(BeamtreeError):  # its actor tries again, and reports it
                await driver.register()
            await start_child(supervisor, schedule_spec(driver))
            drivers[name] = driver

    async def fire(self, name: str) -> tuple[str, str | None]:
        """Fire one now, under its `overlap`. Returns the run's id, and why it is queued, if it is."""
        if name not in self._drivers and (able := claims_of_others(self._replicas, name)):
            return await self._fire_there(min(able, key=lambda each: self._replicas.others[each].draining), name)
        return await self._fire_here(name)

    async def _fire_here(self, name: str) -> tuple[str, str | None]:
        if name not in self._schedules:
            remedy = suggest(name[:80], self._schedules)
            raise UsageError("unknown_schedule", f"there is no schedule {name!r:.80}; {remedy}")
        if not self._fires:
            raise UsageError("not_firing", "a temporary runtime fires no schedules; start one with `beamtree serve`")
        if name not in self._drivers:
            raise BeamtreeError("restarting", f"the schedule {name} is starting; try again")
        return await self._drivers[name].fire_by_hand()

    async def list(self) -> dict[str, Any]:
        from runtime.schedules._listing import describe_schedule

        journal, rows = self._services.journal.fail_fast, []
        for name, schedule in self._schedules.items():
            stored = await journal.value("", STATE_PREFIX + name)
            failure = self._drivers[name].failure if name in self._drivers else None
            now, others = self._services.clock.now(), claims_of_others(self._replicas, name).values()
            rows.append(await describe_schedule(name, schedule, stored, journal.run, now, failure, others))
        return {"schedules": rows, "firing": self._fires or any(x.schedules for x in self._replicas.others.values())}

    async def forget_runs(self, session: str | None, runs: Container[str]) -> None:
        """Take these runs, and any other of that session, out of what the schedules remember."""
        journal = self._services.journal.fail_fast
        for name, stored in (await journal.values("", STATE_PREFIX)).items():
            from runtime.schedules._state import without_runs

            schedule = self._schedules.get(name.removeprefix(STATE_PREFIX))
            is_its_own = bool(session and schedule and schedule.session == session)
            if new := without_runs(stored, runs, drop_last=is_its_own):
                try:
                    await journal.commit(None, Swap("", name, stored, new))
                except BeamtreeError as error:
                    if error.kind != "changed":
                        raise
                    return await self.forget_runs(session, runs)
        return None

    def _note_replicas(self, lapsed: bool) -> None:
        now = self._services.clock.now()
        for driver in self._drivers.values():
            driver.note_replicas()
        self._claimed_at |= {name: now for each in self._replicas.others.values() for name in each.schedules}
        for name, at in list(self._claimed_at.items()):
            if name in self._schedules:
                del self._claimed_at[name]
            elif now > at + _KEPT_UNCLAIMED:
                del self._claimed_at[name]
                self._forget(name)

    def _forget(self, name: str) -> None:
        """So that one of this name, added later, owes nothing. The commit goes through with nobody waiting."""
        asyncio.ensure_future(self._services.journal.commit(None, Put("", STATE_PREFIX + name, None))).cancel()

    def _note_ending(self, event: Event) -> None:
        if driver := self._drivers.get((event.run or "").partition("@")[0]):
            driver.wake()
