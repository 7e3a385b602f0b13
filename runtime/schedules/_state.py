"""What the journal holds of a schedule, and every rule that changes it. It does no I/O, and takes the time.

An instant is decided once: it joins `queued` or is skipped, and `through` moves past it. A queued firing leaves the
queue in the commit that accepts its run. So it happens once, even when retention has since freed the run's id.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, Self

from runtime._values import Failure, Value
from runtime.journal import RunRecord
from runtime.schedules._claims import ScheduleClaim
from runtime.schedules._settings import Schedule
from runtime.schedules._timing import Timing
from runtime.sessions import result_of

MOST_QUEUED = 100
ON_TIME = 60.0  # a firing that is noticed later than this was missed
_MOST_WATCHED = 10  # of the unfinished runs that overlap = "allow" lets gather
_ERROR_CHARS = 500

SkipReason = Literal["missed", "overlap", "queue_full"]


class LastRun(Value):
    """How a firing's run ended. It outlives the run."""

    run: str
    status: str
    error: Failure | None
    finished_at: float


class Skip(Value):
    """Consecutive firings that started no run, by the ids that the first and the last would have had."""

    first: str
    last: str
    why: SkipReason


class ScheduleState(Value):
    """What the journal holds of one schedule. A field may be added, but never changed.

    Attributes:
        timing: The timing in force, by which every replica fires.
        through: Every instant up to this one has been decided.
        queued: The run ids of the firings that are yet to start, in order.
        running: The runs that were unfinished when last looked at.
        cancelling: Those are to be cancelled, for the firing that is queued.
        by_hand: When it was last fired by hand, in milliseconds.
        last: How the latest run ended.
        skipped: The latest skip.
        unlogged: Skips that the log has yet to get. They are stored first, so that no crash hides one.
    """

    timing: str
    through: float
    queued: tuple[str, ...] = ()
    running: tuple[str, ...] = ()
    cancelling: bool = False
    by_hand: int = 0
    last: LastRun | None = None
    skipped: Skip | None = None
    unlogged: tuple[Skip, ...] = ()

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Rules:
    """One schedule's transitions."""

    def __init__(self, name: str, schedule: Schedule) -> None:
        self.name = name
        self.schedule = schedule
        self.timing = Timing(schedule.cron, schedule.every, schedule.timezone)

    def read(self, stored: str | None, since: float, others: Collection[ScheduleClaim] = ()) -> ScheduleState:
        """A schedule that is new, has new times or cannot be read owes nothing from before `since`.

        The stored times stay in force while one of the `others` has them, so replicas that disagree never take turns.
        """
        timing = str(self.timing)
        since = min([since, *(each.since for each in others if each.timing == timing)])
        with suppress(ValueError):
            state = ScheduleState.model_validate_json(stored or "")
            if state.timing == timing or any(each.timing == state.timing for each in others):
                return state
            return state.but(timing=timing, through=max(state.through, since))
        return ScheduleState(timing=timing, through=since)

    def in_force(self, state: ScheduleState) -> Timing:
        if state.timing != str(self.timing):
            with suppress(ValueError):  # this machine may lack the zone
                return Timing.parse(state.timing)
        return self.timing

    def run_id(self, instant: float) -> str:
        moment = datetime.fromtimestamp(instant, UTC).replace(tzinfo=None)
        return f"{self.name}@{moment.isoformat(timespec='milliseconds' if moment.microsecond else 'seconds')}Z"

    def observe(self, state: ScheduleState, records: Sequence[RunRecord | None]) -> ScheduleState:
        """Take in the records of the runs in `running`. Retention may have removed some."""
        for record in records:
            if record and record.finished_at is not None:
                error = result_of(record).error
                error = error and Failure(kind=error.kind, message=error.message[:_ERROR_CHARS])
                last = LastRun(run=record.id, status=record.status, error=error, finished_at=record.finished_at)
                state = state.but(last=last)
        running = tuple(record.id for record in records if record and record.finished_at is None)
        return state.but(running=running, cancelling=state.cancelling and bool(running))

    def advance(self, state: ScheduleState, up_since: float, now: float) -> ScheduleState:
        """Decide the instants that have come due. Those from before `up_since` were missed."""
        timing = self.in_force(state)
        if (first := timing.next(state.through)) > now:
            return state
        missed = self.schedule.missed
        most = MOST_QUEUED if missed == "all" else 1
        due = timing.latest(state.through, now, most + 1)
        on_time = due[-1] >= max(up_since, now - ON_TIME)
        kept = due[-most:] if on_time or missed != "skip" else []
        lost = due[: len(due) - len(kept)]
        state = state.but(through=due[-1])
        if lost:
            state = _skipping(state, (self.run_id(first), self.run_id(lost[-1])), "missed")
        if not kept:
            return state
        was_refused = self.startable(state) is not None  # or the runtime died before it could start that one
        return self._admit(state, tuple(map(self.run_id, kept)), late=len(kept) > 1 or not on_time or was_refused)

    def fire_by_hand(self, state: ScheduleState, now: float) -> tuple[ScheduleState, str]:
        """Its id has milliseconds, which no timed firing's has."""
        at = max(int(now * 1000), state.by_hand + 1)
        at += at % 1000 == 0
        return self._admit(state.but(by_hand=at), (id := self.run_id(at / 1000),), late=False), id

    def startable(self, state: ScheduleState) -> str | None:
        """The firing whose turn it is."""
        return state.queued[0] if state.queued and (self.schedule.overlap == "allow" or not state.running) else None

    def started(self, state: ScheduleState) -> ScheduleState:
        return state.but(queued=state.queued[1:], running=(*state.running, state.queued[0])[-_MOST_WATCHED:])

    def _admit(self, state: ScheduleState, ids: tuple[str, ...], *, late: bool) -> ScheduleState:
        """Firings that are made up for wait their turn, since their lateness is no overlap."""
        overlap, queued = self.schedule.overlap, state.queued
        why: SkipReason = "missed" if late else "overlap"
        if overlap == "queue" or (late and self.schedule.missed == "all") or (overlap == "allow" and not late):
            queued, dropped, why = (queued + ids)[-MOST_QUEUED:], (queued + ids)[:-MOST_QUEUED], "queue_full"
        elif overlap == "skip" and not late and (state.running or queued):
            dropped = ids
        else:
            queued, dropped = ids, queued
            state = state.but(cancelling=overlap == "cancel" and bool(state.running))
        return _skipping(state.but(queued=queued), dropped, why)


def without_runs(stored: str, runs: Container[str], *, drop_last: bool) -> str | None:
    """A stored state that neither watches those runs nor says how one ended. None if that changes nothing."""
    with suppress(ValueError):
        state = ScheduleState.model_validate_json(stored)
        last = None if drop_last or (state.last and state.last.run in runs) else state.last
        if (new := state.but(last=last, running=tuple(id for id in state.running if id not in runs))) != state:
            return new.model_dump_json()
    return None


def _skipping(state: ScheduleState, ids: Sequence[str], why: SkipReason) -> ScheduleState:
    if not ids:
        return state
    skip = Skip(first=ids[0], last=ids[-1], why=why)
    return state.but(skipped=skip, unlogged=(*state.unlogged, skip))
