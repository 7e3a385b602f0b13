"""The way in to sessions and their runs."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager

from runtime._keys import system_key
from runtime.agents import AgentTask, Catalog, Crew, OutputFormat, Role, Roster, Services, Turn, find_role, turn_name
from runtime.coordination import Team
from runtime.errors import BeamtreeError, UsageError
from runtime.events import Event
from runtime.journal import Accept, Put, RunRecord, Write
from runtime.sessions._board import Board, LiveRun
from runtime.sessions._conduct import ROOT
from runtime.sessions._on_show import mark
from runtime.sessions._request import RunRequest, check_name, check_text
from runtime.sessions._result import Report, Result, report_of, standing
from runtime.sessions._resumer import SESSIONS, Resumer
from runtime.sessions._session import elsewhere
from runtime.subsumption import Change
from supervisors import ChildSpec, DynamicSupervisor, Supervisor

_POLL = 0.5  # for the result of a run that another process works on
_AS_LETTERS = b"abcdefghijklmnopqrstuvwxyz234567" * 8
_PATIENCE = 30.0  # of an operator's request


class Sessions:
    """Use it on the runtime's loop. Failures are BeamtreeError, or UsageError for the caller's own mistake."""

    def __init__(self, services: Services, catalog: Catalog, teams: Mapping[str, Team]) -> None:
        self._services = services
        self._journal = services.journal.fail_fast
        self._board = Board(services, catalog, teams, owner=_new_name(f"{os.uname().nodename}-{os.getpid()}"))
        self._accepting: dict[str, asyncio.Future[None]] = {}
        self._closed = False

    def child_spec(self, *, lease: float, resume: bool) -> ChildSpec[Supervisor]:
        children = [
            DynamicSupervisor.spec(SESSIONS),
            ChildSpec(Resumer, system_key("resumer"), (self._board, lease, resume)),
        ]
        return Supervisor.spec(system_key("work"), children, strategy="rest_for_one", max_restarts=10)

    @property
    def owner(self) -> str:
        """The name under which this process holds its sessions' leases."""
        return self._board.owner

    @property
    def roles(self) -> Mapping[str, Role]:
        return self._board.catalog.roles

    @property
    def teams(self) -> Mapping[str, Team]:
        return self._board.teams

    @property
    def active(self) -> int:
        return len(self._board.runs)

    @property
    def draining(self) -> bool:
        return self._services.drain.begun

    def reconfigure(self, catalog: Catalog, teams: Mapping[str, Team]) -> None:
        """For the runs that are accepted from now on."""
        self._board.configure(catalog, teams)

    # Runs

    async def submit(self, request: RunRequest, output: OutputFormat | None = None) -> Result:
        """Returns once the run is journalled. An id that the journal holds gives that run, whatever else is asked."""
        if request.id is not None:
            check_name("id", request.id)
            record = None if request.id in self._board.runs else await self._journal.run(request.id)
            if accepting := self._accepting.get(request.id):
                await asyncio.shield(accepting)
            if record or request.id in self._board.runs:
                return await self._rejoin(request.id, record, output)
        run = await self._admit(request)
        if request.id in self._board.runs:  # submitted twice at once
            return await self.submit(request, output)
        run.output = output or run.output
        try:
            await asyncio.shield(self._accept(run))
        except BeamtreeError as error:
            if error.kind != "run_exists":
                raise
            return await self.result(run.id)
        return Result(id=run.id, session=run.session, status="running")

    async def _rejoin(self, id: str, record: RunRecord | None, output: OutputFormat | None) -> Result:
        run = self._board.runs.get(id) or (record and await self._take_up(record))
        if run and output and run.request.output_schema == output.schema:
            run.output = output  # the journal holds the schema, but not the class that checks it
            if run.crew and (root := run.crew.tasks.get(ROOT)):
                root.assignment = root.assignment.model_copy(update={"output": output})
        return await self.result(id)

    async def _admit(self, request: RunRequest) -> LiveRun:
        board = self._board
        board.check(request)
        named = request.session
        if named and named not in board.slots and await self._journal.owner(named) not in (None, board.owner):
            raise elsewhere(named)
        if self.draining:
            raise BeamtreeError("draining", "the runtime is stopping; submit the task again once it is back")
        if len(board.runs) >= (most := board.catalog.limits.active_runs):
            raise BeamtreeError("busy", f"{most:,} runs are unfinished; try again soon, or raise limits.active_runs")
        run = board.live_run(request.id or _new_name("r"), named or _new_name("s"), request, time.time())
        run.fresh = run.checked = True
        return run

    def _accept(self, run: LiveRun) -> asyncio.Future[None]:
        """Once this is queued the run goes ahead, even if whoever submitted it stops waiting."""
        board, request = self._board, run.request
        writes: list[Write] = [Accept(run.id, run.session, request.to_json())]
        if request.history:
            writes.append(Put(run.session, turn_name(1), Turn(brief=request.history).model_dump_json()))

        def go_ahead(committed: asyncio.Future[None]) -> None:
            del self._accepting[run.id]
            if committed.cancelled() or committed.exception():
                return board.remove(run)
            data = {"role": request.lead} if request.lead else {"team": request.team_name or "inline"}
            self._services.bus.publish_nowait(Event("run_accepted", run.session, run.id, data=data))
            return board.post(run)

        committed = self._accepting[run.id] = asyncio.ensure_future(self._journal.commit(None, *writes))
        committed.add_done_callback(go_ahead)
        board.runs[run.id] = run
        return committed

    async def wait(self, id: str) -> Result:
        """The run's final result. Waiting for an unfinished run that nobody works on resumes it."""
        while not self._closed:
            if (run := self._board.runs.get(id)) is None:
                record = await self._record(id, patient=True)
                if record.result is not None:
                    return Result.model_validate_json(record.result)
                run = await self._take_up(record, patient=True)
            if run is None:
                await asyncio.sleep(_POLL)
                continue
            await run.left.wait()
            if run.result:
                return run.result
        raise BeamtreeError("stopped", f"the runtime stopped before run {id} finished; attach to it after a restart")

    async def result(self, id: str) -> Result:
        """The run as it stands."""
        if (run := self._board.runs.get(id)) and (run.crew or run.fresh):
            return standing(id, run.session, (task.history for task in run.crew.tasks.values()) if run.crew else ())
        record = await self._record(id)
        if record.result is not None:
            return Result.model_validate_json(record.result)
        report = report_of(record, await self._journal.entries(id))
        return Result(**{name: getattr(report, name) for name in Result.model_fields})

    async def report(self, id: str) -> Report:
        return report_of(await self._record(id), await self._journal.entries(id))

    async def runs(
        self, *, session: str | None = None, unfinished: bool = False, limit: int | None = None
    ) -> list[RunRecord]:
        return await self._journal.runs(session=session, unfinished=unfinished, limit=limit)

    def resume(self, session: str) -> None:
        """Take up a session's unfinished runs, unless another live process has it."""
        self._board.slot(session)

    async def cancel(self, id: str) -> Result:
        """Returns the final result, once every agent of the run is gone."""
        async with self._crew(id) as crew:
            if crew:
                halted = crew.halt("cancelled", "the run was cancelled")
                self._board.slots[crew.session].changed.notify()
                await halted
            return await self.wait(id)

    # Messages and approvals

    async def steer(self, id: str, text: str) -> int:
        """Give a further message to the run's top-level agents, those that start later included."""
        check_text("message", text, self._board.catalog.limits.task_chars)
        async with self._crew(id) as crew:
            if crew and (readers := await crew.steer(text)):
                return readers
        raise UsageError("not_working", f"run {id} has no agent that can still read a message")

    async def send(self, text: str, session: str, role: str | None = None, index: int | None = None) -> int:
        """Give a message to a session's working agents, to those of a role, or to one. Returns how many."""
        check_text("message", text, self._board.catalog.limits.task_chars)
        addressed = (task for task in self._tasks(session) if role in (None, task.key.role))
        if not (hearing := [task for task in addressed if task.can_hear and index in (None, task.key.index)]):
            whom = "/".join(str(part) for part in (session, role, index) if part is not None)
            raise UsageError("not_working", f"no agent of {whom} is working; `dump` lists those that are")
        await asyncio.gather(*(task.steer(text) for task in hearing))
        return len(hearing)

    def _tasks(self, session: str) -> Iterator[AgentTask]:
        if slot := self._board.slots.get(session):
            for run in slot.runs.values():
                if run.crew and run.crew.roster is slot.roster:
                    yield from run.crew.tasks.values()

    async def decide(self, id: str, approved: bool, call_id: str | None = None, reason: str = "") -> str:
        """Approve or deny a parked tool call; `call_id` says which, if there are several. Returns the tool's name."""
        async with self._crew(id) as crew:
            tasks = crew.tasks.values() if crew else ()
            parked = [(task, call) for task in tasks for call in task.history.parked_calls()]
            chosen = [(task, call) for task, call in parked if call_id in (None, call.id)]
            if not parked:
                raise UsageError("not_waiting", f"run {id} waits for no approval; `show` tells how it stands")
            if len(chosen) != 1:
                calls = ", ".join(f"{call.id} ({call.name})" for _, call in parked[:10])
                raise UsageError("which_call", f"name one of the calls that run {id} waits on: {calls}")
            task, call = chosen[0]
            await task.decide(call.id, approved=approved, reason=reason)
            return call.name

    # Suppression

    async def suppress(self, session: str, target: str, reason: str, turns: int = 3) -> list[Change]:
        level = find_role(self.roles, target.removeprefix("@").partition("/")[0]).level
        async with self._awake(session) as roster:
            changes = roster.store.suppressions.suppress(target.removeprefix("@"), level, reason, turns)
            return await _stored(roster, changes)

    async def release(self, session: str, target: str) -> list[Change]:
        async with self._awake(session) as roster:
            return await _stored(roster, roster.store.suppressions.release(target.removeprefix("@")))

    # Stopping

    async def drain(self, seconds: float) -> bool:
        """Refuse new runs, begin no new step, and wait for the steps under way. Returns whether they all ended."""
        try:
            async with asyncio.timeout(seconds):
                await self._services.drain.finish()
                while any(run.is_wrapping_up for run in self._board.runs.values()):
                    await asyncio.sleep(0.005)
        except TimeoutError:
            return False
        return True

    def begin_drain(self) -> None:
        self._services.drain.begun = True

    def close(self) -> None:
        """Tell all who still wait. Their runs stay in the journal."""
        self._closed = self._services.drain.begun = True
        for run in list(self._board.runs.values()):
            self._board.remove(run)

    async def _record(self, id: str, *, patient: bool = False) -> RunRecord:
        if record := await (self._services.journal if patient else self._journal).run(id):
            return record
        raise UsageError("unknown_run", f"the journal holds no run {id!r}; `runs` lists those that it does")

    async def _take_up(self, record: RunRecord, *, patient: bool = False) -> LiveRun | None:
        """None if it has finished, or is another process's."""
        if record.result is not None:
            return None
        owner = await (self._services.journal if patient else self._journal).owner(record.session)
        return self._board.adopt(record) if owner in (None, self._board.owner) else None

    @asynccontextmanager
    async def _crew(self, id: str) -> AsyncIterator[Crew | None]:
        """None if the run has finished."""
        if (run := self._board.runs.get(id)) is None:
            record = await self._record(id)
            if (run := await self._take_up(record)) is None:
                if record.result is None:
                    raise elsewhere(record.session)
                yield None
                return
        while True:
            async with self._awake(run.session, linger=False) as roster:
                crew = None if run.closing or run.left.is_set else await run.crew_on(roster)
                # If the session restarted meanwhile, its new crew would never see what this one is told.
                if crew is None or ((slot := self._board.slots.get(run.session)) and slot.roster is roster):
                    yield crew
                    return

    @asynccontextmanager
    async def _awake(self, session: str, *, linger: bool = True) -> AsyncIterator[Roster]:
        check_name("session", session)
        slot = self._board.slot(session, urgent=True)
        slot.holds += 1
        slot.lingers |= linger
        slot.changed.notify()
        roster = None
        try:
            async with asyncio.timeout(_PATIENCE):
                while not (roster := slot.roster):
                    if slot.fault:
                        raise slot.fault
                    await slot.changed.wait()
                yield roster
        except TimeoutError:
            effect = "this had begun, and may yet take effect" if roster else "nothing was done"
            why = f"session {session!r} did not answer; {effect}. `dump` shows what it waits for"
            raise BeamtreeError("busy", why) from None
        finally:
            slot.holds -= 1
            slot.changed.notify()


async def _stored(roster: Roster, changes: list[Change]) -> list[Change]:
    await roster.store.commit(roster.store.announce(changes), *mark(roster.store))
    if refused := next((change for change in changes if change.type == "suppression_refused"), None):
        raise UsageError("refused", refused.reason)
    return changes


def _new_name(prefix: str) -> str:
    return f"{prefix}-{os.urandom(12).translate(_AS_LETTERS).decode()}"
