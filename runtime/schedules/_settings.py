"""A schedule as the user writes it, and what it needs of a runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, Protocol, Self

from pydantic import Field, field_validator, model_validator

from runtime._settings import Duration, Settings, name_of
from runtime.calls import RunLimits
from runtime.journal import Write
from runtime.sessions import RunData, RunRequest

ScheduleName = Annotated[str, name_of("a schedule")]

STATE_PREFIX = "schedule/"  # of the runtime-wide values, which retention leaves alone
_LONGEST_PERIOD = 3660 * 86400


class Schedule(Settings):
    """A task that a role or a team gets at set times. With neither, the default team gets it.

    Attributes:
        cron: Five fields, read in `timezone`.
        every: In place of `cron`: whole seconds, counted from the Unix epoch.
        overlap: What becomes of a firing while the last one's run is unfinished.
        missed: Which of the firings that came due with no runtime up are made up for.
        session: The session of all its runs. By default each has a fresh one.
        timeout: For each run.
        account: Whose runs they are.
        limits: For each run, as in `Runtime.submit`.
        data: Likewise.
        instructions: Likewise.
    """

    task: str
    cron: str | None = None
    every: Duration | None = None
    timezone: str = "UTC"
    role: str | None = None
    team: str | None = None
    overlap: Literal["skip", "queue", "cancel", "allow"] = "skip"
    missed: Literal["latest", "skip", "all"] = "latest"
    session: str | None = None
    timeout: Annotated[Duration, Field(gt=0)] | None = None
    account: str | None = None
    limits: RunLimits = None
    data: RunData = None
    instructions: str = ""

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, cron: str | None) -> str | None:
        from runtime.schedules._timing import parse_cron

        return cron if cron is None else parse_cron(cron)

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        from runtime.schedules._timing import find_zone

        return find_zone(name).key

    @field_validator("every")
    @classmethod
    def _check_every(cls, seconds: float | None) -> float | None:
        if seconds is None:
            return None
        if not 1 <= seconds <= _LONGEST_PERIOD or abs(seconds - round(seconds)) > 1e-6:
            raise ValueError(f'it must be whole seconds, from 1 s to 10 years, such as "15m"; not {seconds:g} s')
        return round(seconds)

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if (self.cron is None) == (self.every is None):
            raise ValueError('give it either cron, such as "0 2 * * *", or every, such as "15m"')
        if self.role is not None and self.team is not None:
            raise ValueError("it names both a role and a team; keep one")
        return self


def request_for(schedule: Schedule, id: str | None = None) -> RunRequest:
    """The run that a firing starts."""
    asked = schedule.model_dump(exclude={"cron", "every", "timezone", "overlap", "missed"})
    return RunRequest.of(id=id, on_busy="parallel", **asked)  # its `overlap` decides, and it must interrupt nobody


class Runner(Protocol):
    """What starts and ends a schedule's runs: this runtime's sessions, or a cluster's workers."""

    async def submit(self, request: RunRequest, *, along: Sequence[Write]) -> object:
        """Accept the run in one commit with `along`; or, if its id is taken, write nothing."""

    async def cancel(self, id: str) -> object:
        """Return once the run has ended."""
