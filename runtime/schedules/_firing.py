"""Carries out one schedule: reads its state, applies the rules, and starts and cancels its runs.

Each change is a `Swap` of the state that was read, so of several runtimes on one journal only one makes it.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from actors.lowlevel import log
from runtime._signals import Latch
from runtime.calls import Services
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Swap
from runtime.schedules._claims import claims_of_others
from runtime.schedules._settings import STATE_PREFIX, Runner, Schedule, request_for
from runtime.schedules._state import Rules, State
from supervisors import Backoff

_LONGEST_SLEEP = 60.0  # the machine may be suspended, or a notice missed
_BACKOFF = Backoff(0.25, 15.0, jitter=0)


class Firing:
    """It outlives its actor. `since` is when this replica got the schedule's times.

    Attributes:
        state: As last read or written.
        trouble: Why the last attempt got no further, until one does.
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
        self._turn = asyncio.Lock()
        self._news = Latch()
        self._next_at = self.rules.timing.next(self._up_since)
        self.trouble: BeamtreeError | None = None
        self._trouble_since = 0.0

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
        self._news.set()

    async def register(self) -> None:
        """Record that the schedule exists, so that firings are owed from now on."""
        async with self._turn:
            await self._save(await self._load())

    async def work(self) -> None:
        try:
            await self._work()
        finally:
            self._watch(())

    async def _work(self) -> None:
        retry = _BACKOFF.initial
        while True:
            self._news = Latch()
            async with self._turn:
                await self._attempt()
            self._watch(self.state.running)
            pause = min(self._next_at - self._clock.now(), _LONGEST_SLEEP)
            if self.trouble:
                pause = min(pause, retry) if pause > 0 else retry
            retry = _BACKOFF.after(retry) if self.trouble else _BACKOFF.initial
            await self._news.wait_at_most(max(pause, 0.001))

    async def fire_by_hand(self) -> tuple[str, str | None]:
        """Returns the run's id, and why it has not started yet, if it has not."""
        async with self._turn:
            while True:
                state, id = self.rules.fire_by_hand(await self._load(), self._clock.now())
                if id not in state.queued:
                    if self.trouble and not state.running:
                        why = f"{state.queued[0]} is queued already, and waits since {self.trouble.message}"
                        raise BeamtreeError(self.trouble.kind, why)
                    why = f"{self.rules.name} skips firings while run {(state.running + state.queued)[0]} is unfinished"
                    raise UsageError("overlap", f"{why}; wait for that run, or cancel it")
                if await self._save(state):
                    break
            self.wake()  # so that it starts even if this caller leaves
            await self._attempt()
        if id not in self.state.queued:
            return id, None
        return id, self.trouble.message if self.trouble else "an earlier firing is unfinished"

    def describe(self) -> Mapping[str, object]:
        """From any thread."""
        state, trouble = self.state, self.trouble
        next_at = self.rules.in_force(state).next(state.through)
        facts = {"schedule": self.rules.name, "next_at": next_at, "running": state.running, "queued": len(state.queued)}
        if trouble:
            idle = self._clock.now() - self._trouble_since
            return {"status": "waiting", "waiting_on": f"{trouble.kind}: {trouble.message}", "idle": idle, **facts}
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
            if self.trouble is None:
                self._trouble_since = self._clock.now()
            if self.trouble is None or self.trouble.kind != error.kind:
                level = logging.INFO if error.kind == "draining" else logging.WARNING
                log(level, "schedule.delayed", schedule=self.rules.name, kind=error.kind, cause=error.message)
            self.trouble = error
        else:
            self.trouble = None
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

    async def _start(self, id: str, then: State) -> None:
        swap = self._swap(then)
        try:
            await self._runner.submit(request_for(self.rules.schedule, id), along=(swap,))
        except BeamtreeError as error:
            if error.kind not in ("changed", "result_evicted"):
                raise
        if await self._journal.value("", swap.name) == swap.old:  # the id was taken, so that run stands for this one
            await self._save(then)

    async def _load(self) -> State:
        self._stored = await self._journal.value("", STATE_PREFIX + self.rules.name)
        text = self._stored or self.state.model_dump_json()  # one that lacks the schedule may have removed it
        records = await asyncio.gather(*map(self._journal.run, self._read(text).running))
        return self.rules.observe(self._read(text), records)  # a reload may have come by now

    def _read(self, stored: str) -> State:
        return self.rules.read(stored, self._since, self._others.values())

    async def _save(self, state: State) -> bool:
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

    def _swap(self, state: State) -> Swap:
        return Swap("", STATE_PREFIX + self.rules.name, self._stored, state.model_dump_json())
