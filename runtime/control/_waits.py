"""What an agent that only waits is waiting for, and which of the parked ones a dump lists."""

from __future__ import annotations

from collections.abc import Iterable

from runtime.control.operations import Dump
from runtime.journal import Parked

MOST_PARKED = 1000
_MOST_RESTING = 20

# By how each begins its description, in which `status` and `waiting_on` come first. The journal counts them so.
WAITS = {
    "approval": ("waiting", "approval"),
    "question": ("waiting", "an answer"),
    "outcome_unknown": ("outcome_unknown", ""),
    "diverged": ("diverged", ""),
    "sleeping": ("sleeping", ""),
    "receiving": ("receiving", ""),
}
PREFIXES = tuple(f'{{"status":"{status}","waiting_on":"{what}' for status, what in WAITS.values())


def wait_of(status: str, waiting_on: str | None) -> str | None:
    """One of `WAITS`, or None for an agent that is at work or waits for other agents."""
    return next(
        (name for name, (its, what) in WAITS.items() if status == its and str(waiting_on).startswith(what)), None
    )


def is_meant_to_wait(status: str, waiting_on: str | None) -> bool:
    """Such an agent is never stuck. One that waits for an approval is, after the threshold."""
    return wait_of(status, waiting_on) not in (None, "approval")


def to_list(asking: Iterable[Parked], others: Iterable[Parked], wanted: Dump) -> list[Parked]:
    """The runs that need a person come first. Unless a filter asks for them, a few of the rest stand for all."""
    listed = list(asking)
    known = {each.run for each in listed}
    most = _MOST_RESTING if wanted.session is None and wanted.role is None and wanted.run is None else MOST_PARKED
    resting: set[str] = set()
    for waiter in others:
        if waiter.run not in known and (waiter.run in resting or len(resting) < most):
            resting.add(waiter.run)
            listed.append(waiter)
    return listed[:MOST_PARKED]
