"""A runtime's sessions as its callers see them: the results of their runs, and the drain."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial

from actors import Deadlock
from actors.lowlevel import Process, current
from registry.lowlevel import table_of
from runtime._result import Result
from runtime.agents import Agent, Role, RunSettings, check_name
from runtime.calls import Services, Spending, read_spending
from runtime.coordination import Team
from runtime.durable import hand_over, work_spec
from runtime.errors import BeamtreeError, UsageError
from runtime.events import Event
from runtime.journal import ACCOUNT, ACTOR_RUN, Entry, RunRecord, session_taken
from runtime.sessions._commands import Commands
from runtime.sessions._directory import Ending, RunDirectory
from runtime.sessions._events import run_finished
from runtime.sessions._messages import Messages
from runtime.sessions._queue import QUEUE
from runtime.sessions._result import Report, report_of, request_of, result_of, unfinished_result
from runtime.sessions._shared_state import SharedState
from runtime.sessions._submissions import Submissions
from supervisors import ChildSpec, Supervisor

_POLL = 5.0  # a notice tells of a run's end in another replica; this is for one that is missed
_POLLS_PER_SECOND = 500
_HANDED_OVER_WITHIN = 5.0


class Sessions:
    """The interface to a runtime's runs. Use it on the runtime's loop.

    Failures are BeamtreeError, or UsageError for the caller's own mistake.
    """

    def __init__(self, services: Services, settings: RunSettings, teams: Mapping[str, Team]) -> None:
        self.directory = RunDirectory(services)
        self.directory.configure(settings, teams)
        self.messages = Messages(self.directory)
        self.commands = Commands(self.directory, self.messages)
        self.directory.post = lambda to, message, topic, id: self.messages.send(to, message, id, None, topic=topic)
        self.shared_state = SharedState(self.directory)
        self._services = services
        self.journal = services.journal.fail_fast
        self._replicas = services.replicas
        self._submissions = Submissions(self.directory, self.shared_state, self.result)
        self.submit = self._submissions.submit
        self._closed = False
        table_of(services.registry).wakers[Agent] = self.messages.wake_agent

    def child_spec(self, *, lease: float, resume: bool) -> ChildSpec[Supervisor]:
        self.directory.announces_all = resume
        self._replicas.update(resumes=resume)
        return work_spec(self.directory, lease=lease, resume=resume)

    @property
    def roles(self) -> Mapping[str, Role]:
        return self.directory.configuration().settings.roles

    @property
    def draining(self) -> bool:
        return self._services.drain.begun

    async def check_run_owner(self, id: str, account: str) -> None:
        """Raises UsageError, "unknown_run", alike for another account's run and for one that does not exist."""
        run = self.directory.runs.get(id) or await self.journal.run(id)
        if run is None or await self._submissions.account_of(run) != account:
            raise UsageError("unknown_run", f"account {account!r} has no run {id!r}; check both")

    async def check_session_owner(self, session: str, account: str) -> None:
        """Raises UsageError, "session_taken", unless the session is that account's or nobody has used it."""
        check_name("session", session)
        journal = self.journal
        if (owner := await journal.value(session, ACCOUNT)) == account:
            return
        is_used = owner is not None or await journal.runs(session=session, limit=1) or await journal.values(session)
        if is_used and await journal.value(session, ACCOUNT) != account:  # its first run may have come meanwhile
            raise UsageError("session_taken", session_taken(session))

    async def spending(self, account: str | None, days: int, until: date | str | None) -> list[Spending]:
        return await read_spending(self.journal.values, account, days, until, self._services.clock.now())

    async def wait(self, id: str) -> Result:
        """The run's final result. Waiting for an unfinished run that nobody works on resumes it. Raises Deadlock."""
        directory, ending = self.directory, self.directory.ending(id)
        if (waiter := current.get()) and not (ending.result or self._closed):
            await self._refuse_later_turn(id, waiter)
        ahead: list[Ending] | None = None
        with self._replicas.watches.watching(id, ending.mark_stale):
            while not (ending.result or self._closed):
                changes = ending.changes
                if id not in directory.runs:
                    record = await directory.record(id, wait_for_storage=True)
                    if record.finished_at is not None:
                        return result_of(record)
                    if not (record.parked or self._closed):
                        await directory.adopt_unless_elsewhere(record, wait_for_storage=True)
                    elif ahead is None and not self._closed:
                        ahead = await self._await_ahead(record)
                if not (ending.result or self._closed) and changes == ending.changes:
                    polls = self._replicas.shared and id not in directory.runs
                    await ending.wait_at_most(max(_POLL, len(directory.endings) / _POLLS_PER_SECOND) if polls else None)
        if ending.result:
            return ending.result
        raise BeamtreeError("stopped", f"the runtime stopped before run {id} finished; attach to it after a restart")

    async def _refuse_later_turn(self, id: str, waiter: Process) -> None:
        """Raise Deadlock if the waiter is an agent, and the run is queued behind its own."""
        run = self.directory.runs.get(id)
        if run and (run.halted or ((run.ready or run.fresh) and not run.request.on_busy)):
            return
        record = await self.directory.record(id, wait_for_storage=True)
        if record.finished_at is not None or not request_of(record).get("on_busy"):
            return
        for ahead in map(self.directory.runs.get, await self._services.journal.ahead_of(id)):
            if ahead and not ahead.halted and any(agent.actor is waiter for agent in ahead.open):
                remedy = f'run {id} stays queued until {ahead.id} has ended; to wait for it, use on_busy="parallel"'
                raise Deadlock((waiter.name, f"run {id}", waiter.name), remedy)

    async def _await_ahead(self, record: RunRecord) -> list[Ending]:
        """Resume the runs ahead of a queued one. Parked ones are resumed when due, while the returned list is held."""
        ahead = await self._services.journal.ahead_of(record.id) if request_of(record).get("on_busy") else {}
        for id in (id for id, parked in ahead.items() if not parked):
            await self.directory.adopt_unless_elsewhere(replace(record, id=id), wait_for_storage=True)
        return [self.directory.ending(id) for id in ahead]

    async def result(self, id: str) -> Result:
        """The run as it stands."""
        if (run := self.directory.runs.get(id)) and (run.ready or run.fresh):
            queue = run.store.values if run.ready else {}
            return unfinished_result(id, run.session, (agent.history for agent in run.processes.values()), queue)
        if (ending := self.directory.endings.get(id)) and ending.result:
            return ending.result
        record = await self.directory.record(id)
        if record.finished_at is not None:
            return result_of(record)
        return result_of(record, *await self._stored(record))

    async def finished_event(self, id: str) -> Event | None:
        """The `run_finished` of a run that has finished, for a reader that came too late to hear it."""
        if not (result := await self.result(id)).finished:
            return None
        now = self._services.clock.now()
        with suppress(BeamtreeError):  # a handle keeps its result when the journal has closed, or has lost the run
            record = await self.directory.record(id)
            return run_finished(result, record.accepted_at, record.finished_at or now)
        return run_finished(result, None, now)

    async def report(self, id: str) -> Report:
        record = await self.directory.record(id)
        (entries, queue), derived = await asyncio.gather(self._stored(record), self.journal.derived(id))
        return report_of(record, entries, queue, derived)

    async def _stored(self, record: RunRecord) -> tuple[list[Entry], dict[str, str]]:
        return await asyncio.gather(self.journal.entries(record.id), self.journal.values(record.session, QUEUE))

    async def cancel(self, id: str) -> Result:
        """Returns the final result, once every agent of the run is gone. A durable actor only gives up its message."""
        if id.startswith(ACTOR_RUN):
            return await self.commands.cancel(id, partial(self.result, id))
        ending = self.directory.ending(id)
        return ending.result or await self.commands.cancel(id, partial(self.wait, id))

    async def drain(self, seconds: float) -> bool:
        """Begin no new step, and wait for the steps under way. Returns whether they all ended.

        Sessions and new runs go to other replicas. If there are none, new runs are refused.
        """
        self.begin_drain()
        try:
            async with asyncio.timeout(seconds):
                await self._services.drain.finish()
                while any(run.is_wrapping_up for run in self.directory.runs.values()):
                    await asyncio.sleep(0.005)
        except TimeoutError:
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _HANDED_OVER_WITHIN)):
                while not hand_over(self.directory):
                    await asyncio.sleep(0.005)
        return True

    def begin_drain(self) -> None:
        self._services.drain.begun = True
        self._replicas.update(draining=True)

    def close(self) -> None:
        """Tell all who still wait. Their runs stay in the journal."""
        self._closed = self._services.drain.begun = True
        for run in list(self.directory.runs.values()):
            run.leave()
        self._replicas.calls.close()
        for ending in list(self.directory.endings.values()):
            ending.notify()
