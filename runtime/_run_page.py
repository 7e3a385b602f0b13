"""What `Runtime.runs` takes and gives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypedDict

from runtime._moments import Moment
from runtime._run import Run
from runtime._settings import suggest
from runtime.errors import UsageError
from runtime.sessions import Filters


class RunFilters(TypedDict, total=False):
    status: str | Sequence[str]
    role: str | None
    team: str | None
    account: str | None
    error: str | None
    origin: str | None
    since: Moment | None
    until: Moment | None
    text: str | None


class RunPage(list[Run]):
    """`next` is the cursor of the following page, or None on the last. Runs that arrive meanwhile shift nothing."""

    def __init__(self, runs: Iterable[Run], next: str | None) -> None:
        super().__init__(runs)
        self.next = next


def filters_of(session: str | None, unfinished: bool, given: RunFilters) -> Filters:
    if unknown := given.keys() - RunFilters.__optional_keys__:
        remedy = suggest(min(unknown), RunFilters.__optional_keys__)
        raise UsageError("bad_request", f"runs have no filter {min(unknown)!r}; {remedy}")
    return Filters(session, unfinished, **given)
