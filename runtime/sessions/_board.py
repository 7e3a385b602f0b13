"""Which runs and sessions this process has in hand. It outlives every actor that works on them.

Nobody is sent a run. It is put on the board, and whichever coordinator its session has, now or after any number of
crashes, takes it from there.
"""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from runtime._signals import Latch, Pulse
from runtime.agents import Catalog, Crew, OutputFormat, Past, Roster, Services
from runtime.coordination import DEFAULT_TEAM, Team
from runtime.errors import BeamtreeError
from runtime.events import Event
from runtime.journal import Lease, RunRecord
from runtime.sessions._request import DEFAULT, RunRequest
from runtime.sessions._result import Result


@dataclass(eq=False, slots=True)
class LiveRun:
    id: str
    session: str
    request: RunRequest
    accepted_at: float
    catalog: Catalog
    teams: Mapping[str, Team]
    output: OutputFormat | None = None
    fresh: bool = False
    """It has no entries yet, so there is nothing to read back."""
    checked: bool = False
    """This process has the roles and models that it needs. If not, `lacks` says what is missing."""
    lacks: str | None = None
    crew: Crew | None = None
    closing: bool = False
    """Its result is on its way to the journal."""
    result: Result | None = None
    left: Latch = field(default_factory=Latch)
    """Set when it leaves the board: with a result, or because it is no longer this process's to finish."""

    @property
    def is_wrapping_up(self) -> bool:
        """All its agents have ended, so its result, or its next agent, is a moment away."""
        return self.crew is not None and all(task.history.outcome for task in self.crew.tasks.values())

    async def crew_on(self, roster: Roster) -> Crew:
        if self.crew is None or self.crew.roster is not roster:
            entries = [] if self.fresh else await roster.services.journal.entries(self.id)
            if self.crew is None or self.crew.roster is not roster:  # else somebody was quicker
                self.crew, self.fresh = Crew(self.id, roster, self.catalog, Past.replay(entries)), False
        return self.crew


@dataclass(eq=False, slots=True)
class Slot:
    """A session that is awake, or should be."""

    name: str
    runs: dict[str, LiveRun] = field(default_factory=dict)
    arrivals: list[LiveRun] = field(default_factory=list)
    """Runs that the present coordinator has yet to take."""
    holds: int = 0
    unopened: bool = True
    lingers: bool = False
    """A named session is likely to be used again, so it stays awake for a while."""
    roster: Roster | None = None
    fault: BeamtreeError | None = None
    changed: Pulse = field(default_factory=Pulse)

    @property
    def needed(self) -> bool:
        return bool(self.runs or self.holds or self.unopened)


class Board:
    def __init__(self, services: Services, catalog: Catalog, teams: Mapping[str, Team], owner: str) -> None:
        self.services = services
        self.owner = owner
        self.runs: dict[str, LiveRun] = {}
        self.slots: dict[str, Slot] = {}
        self.waking: OrderedDict[str, Slot] = OrderedDict()
        """Slots in line for the resumer."""
        self.line_grew = Pulse()
        self.configure(catalog, teams)

    def configure(self, catalog: Catalog, teams: Mapping[str, Team]) -> None:
        self.catalog = catalog
        self.teams = {DEFAULT: DEFAULT_TEAM, **teams}
        for slot in self.slots.values():
            slot.changed.notify()

    def slot(self, session: str, *, urgent: bool = False) -> Slot:
        """Wakes the session, if it sleeps; ahead of the others, if that is `urgent`."""
        if (slot := self.slots.get(session)) is None:
            slot = self.slots[session] = self.waking[session] = Slot(session)
            self.line_grew.notify()
        if urgent and session in self.waking:
            self.waking.move_to_end(session, last=False)
        return slot

    def check(self, request: RunRequest) -> None:
        """Raises UsageError for a request that could only fail."""
        for model in request.check(self.catalog, self.teams):
            self.services.providers.check(model)

    def catalog_for(self, request: RunRequest) -> Catalog:
        catalog = self.catalog
        if request.depth is not None and request.depth < catalog.limits.depth:
            catalog = replace(catalog, limits=catalog.limits.model_copy(update={"depth": request.depth}))
        if request.model or request.instructions:
            model = (request.model,) if request.model else catalog.model
            catalog = replace(catalog, model=model, instructions=request.instructions)
        return catalog

    def live_run(self, id: str, session: str, request: RunRequest, accepted_at: float) -> LiveRun:
        output = OutputFormat(request.output_schema) if request.output_schema else None
        return LiveRun(id, session, request, accepted_at, self.catalog_for(request), self.teams, output)

    def post(self, run: LiveRun) -> None:
        """Give an accepted run to its session."""
        slot = self.slot(run.session)
        if run.id not in slot.runs:
            self.runs[run.id] = slot.runs[run.id] = run
            slot.lingers |= run.request.session is not None
            slot.arrivals.append(run)
            slot.changed.notify()

    def adopt(self, record: RunRecord) -> LiveRun:
        """Take up an unfinished run from the journal."""
        run = self.runs.get(record.id) or self.live_run(
            record.id, record.session, RunRequest.model_validate_json(record.request), record.accepted_at
        )
        self.post(run)
        return run

    def remove(self, run: LiveRun) -> None:
        if self.runs.get(run.id) is run:
            del self.runs[run.id]
        if (slot := self.slots.get(run.session)) and slot.runs.get(run.id) is run:
            del slot.runs[run.id]
            slot.changed.notify()
        run.crew = None
        run.left.set()

    def release(self, lease: Lease) -> None:
        """Nobody waits for it: a session must be able to close while storage is away."""
        asyncio.ensure_future(self.services.journal.release(lease)).add_done_callback(_ignore_failure)

    def conclude(self, run: LiveRun, result: Result, committed: asyncio.Future[None]) -> None:
        """Announce a result once it is durable, even if whoever reached it has died by then."""

        def announce(_: object) -> None:
            run.closing = False
            if committed.cancelled() or committed.exception():
                return
            run.result = result
            if run.crew:
                run.crew.forget()
            self.remove(run)
            data = result.model_dump(include={"status", "error", "usage"}) | {"seconds": time.time() - run.accepted_at}
            self.services.bus.publish_nowait(Event("run_finished", run.session, run.id, data=data))

        run.closing = True
        committed.add_done_callback(announce)


def _ignore_failure(done: asyncio.Future[None]) -> None:
    """A lease that was not released ends with its owner."""
    _ = done.cancelled() or done.exception()
