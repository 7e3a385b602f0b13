"""Finds runs by filters, a page at a time. The journal narrows them down, and what each run holds decides."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, get_args

from runtime._moments import Moment, parse_moment
from runtime._result import Result
from runtime._settings import suggest
from runtime._values import FinalStatus
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import NEWEST, FoundRun, Origin, RunRecord, Search
from runtime.sessions._request import DEFAULT, PLANNER, TEAM
from runtime.sessions._result import request_of, result_of, target_of

_UNFINISHED = frozenset({"running", "waiting"})
_STATUSES = _UNFINISHED.union(get_args(FinalStatus))
_MOST_CHARS = 1000
_AT_ONCE = 250  # runs: a few milliseconds of work


class Searchable(Protocol):
    """As much of a journal as a search needs."""

    async def search(self, search: Search, before: int, limit: int) -> tuple[list[FoundRun], int | None]: ...


ReadStanding = Callable[[RunRecord], Awaitable[Result]]
"""Reads how an unfinished run stands. Its record tells neither that it waits for a person, nor what it has spent."""


class Match(NamedTuple):
    """A run that passed the filters."""

    record: RunRecord
    result: Result
    origin: Origin | None


@dataclass(frozen=True, slots=True)
class Filters:
    """What a run must match to be listed. But for `session` and `account`, an empty filter counts as none."""

    session: str | None = None
    unfinished: bool = False
    status: str | Sequence[str] = ()
    role: str | None = None
    team: str | None = None
    account: str | None = None
    error: str | None = None
    origin: str | None = None
    since: Moment | None = None
    until: Moment | None = None
    text: str | None = None


async def find_runs(
    journal: Searchable, filters: Filters, limit: int, cursor: str | None, now: float, standing: ReadStanding | None
) -> tuple[list[Match], str | None]:
    """A page, newest first, and the cursor of the next if there is one. Raises UsageError."""
    statuses = _statuses(filters.status)
    search = _search(filters, statuses, now)
    matches: list[Match] = []
    before: int | None = _place(cursor)
    last = before
    while before is not None and limit > 0:
        some, before = await journal.search(search, before, _AT_ONCE if matches else min(limit + 1, _AT_ONCE))
        for number, record, origin in some:
            result = await _result(record, standing)
            if result and (not statuses or result.status in statuses) and _holds(search, record, result):
                if len(matches) == limit:
                    return matches, str(last)
                matches.append(Match(record, result, origin))
                last = number
    return matches, None


async def _result(record: RunRecord, standing: ReadStanding | None) -> Result | None:
    """The run as it stands, or None if it has been removed since it was listed."""
    try:
        return await standing(record) if standing and record.finished_at is None else result_of(record)
    except BeamtreeError as error:
        if error.kind not in ("unknown_run", "result_evicted"):
            raise
        return None


def _holds(search: Search, record: RunRecord, result: Result) -> bool:
    if search.error_kind and search.error_kind != (result.error and result.error.kind):
        return False
    if search.target and search.target != target_of(request_of(record)):
        return False
    if not search.text:
        return True
    said = request_of(record)["task"], result.output, result.partial, result.error and result.error.message
    return any(search.text.casefold() in str(each).casefold() for each in (record.id, record.session, *said) if each)


def _search(filters: Filters, statuses: frozenset[str], now: float) -> Search:
    for name in ("session", "role", "team", "account", "error", "origin", "text"):
        if not isinstance(value := getattr(filters, name), str | None):
            raise UsageError("bad_request", f"{name} must be text, not {type(value).__name__}")
        if value and len(value) > _MOST_CHARS:
            raise UsageError("bad_request", f"{name} has {len(value):,} characters; give at most {_MOST_CHARS:,}")
    if filters.account == "":  # taken for no filter, it would show every account's runs
        raise UsageError("bad_request", "the account is empty; name one, or leave it out")
    if filters.role and filters.team:
        raise UsageError("bad_request", "a run is given to a role or to a team, never both; filter by one")
    since = None if filters.since in (None, "") else parse_moment("since", filters.since or 0, now)
    until = None if filters.until in (None, "") else parse_moment("until", filters.until or 0, now, end_of_day=True)
    if since is not None and until is not None and since > until:
        raise UsageError("bad_request", "since is later than until, so no run could match; swap them")
    who, unfinished = filters.role or filters.team, statuses & _UNFINISHED
    return Search(
        session=filters.session,
        unfinished=filters.unfinished or (bool(statuses) and statuses == unfinished),
        statuses=tuple({"running" if each in unfinished else each for each in statuses}),
        waiting="waiting" in unfinished if len(unfinished) == 1 else None,
        target=TEAM + filters.team if filters.team else filters.role or None,
        target_mark='"plan' if who == PLANNER else "" if who == DEFAULT else f'"{who}"',
        account=filters.account,
        error_kind=filters.error or None,
        origin=filters.origin or None,
        since=since,
        until=until,
        text=filters.text or None,
    )


def _statuses(given: str | Sequence[str] | None) -> frozenset[str]:
    listed = given if isinstance(given, str) else ",".join(map(str, given or ()))
    names = frozenset(each.strip().lower() for each in listed.split(",")) - {""}
    if unknown := names - _STATUSES:
        raise UsageError("bad_request", f"there is no status {min(unknown)!r:.80}; {suggest(min(unknown), _STATUSES)}")
    return names


def _place(cursor: str | None) -> int:
    if not cursor:
        return NEWEST
    if not (isinstance(cursor, str) and cursor.isascii() and cursor.isdecimal() and len(cursor) < 19):
        raise UsageError("bad_request", f"{cursor!r:.80} is not a cursor; give the `next` of the page before")
    return int(cursor)
