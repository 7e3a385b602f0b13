"""Which replicas fire a schedule, and by what times."""

from __future__ import annotations

from typing import NamedTuple

from runtime.replicas import Replicas


class ScheduleClaim(NamedTuple):
    """A replica's statement that it has had a schedule with that `timing` from the moment `since`."""

    timing: str
    since: float


def claims_of_others(replicas: Replicas, schedule: str) -> dict[str, ScheduleClaim]:
    """By replica. One that has died is here until its lease ends."""
    return {
        name: ScheduleClaim(*each.schedules[schedule])
        for name, each in replicas.others.items()
        if schedule in each.schedules
    }
