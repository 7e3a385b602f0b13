"""What accounts have spent, read from the counters of their daily budgets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime

from runtime.errors import UsageError
from runtime.journal import spending_prefix

SECONDS_HELD = "seconds_held"  # by unfinished runs; not yet spent
_DAY = 86_400
_MOST_DAYS = 366
_MOST_ROWS = 100_000


@dataclass(frozen=True, slots=True)
class Spending:
    """What one account spent on one UTC day.

    `steps` are model calls, and `seconds` the time of the runs that ended then.
    """

    account: str
    day: date
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0


async def read_spending(
    values: Callable[[str, str], Awaitable[Mapping[str, str]]],
    account: str | None,
    days: int,
    until: date | str | None,
    now: float,
) -> list[Spending]:
    """The latest day first, and by account within a day. `values` is the journal's. Raises UsageError."""
    if not (isinstance(days, int) and 1 <= days <= _MOST_DAYS):
        raise UsageError("bad_request", f"days is a whole number from 1 to {_MOST_DAYS}, not {days!r:.40}")
    if not isinstance(account, str | None):
        raise UsageError("bad_request", f"an account is text, not {account!r:.40}")
    last, rows = now if until is None else _start_of(until), list[Spending]()
    for moment in range(int(last), max(int(last) - days * _DAY, -1), -_DAY):
        of_the_day = _rows(await values("", spending_prefix(moment, account)), moment)
        found = [row for row in of_the_day if account in (None, row.account)]
        if rows and len(rows) + len(found) > _MOST_ROWS:
            raise UsageError("too_large", f"that is over {_MOST_ROWS:,} rows; name an account, or ask for fewer days")
        rows += found
    return rows


def _start_of(day: date | str) -> float:
    try:
        day = day if isinstance(day, date) else date.fromisoformat(day)
    except (TypeError, ValueError):
        raise UsageError("bad_request", f"until is a day, such as 2030-01-31, not {day!r:.40}") from None
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def _rows(counters: Mapping[str, str], moment: float) -> Iterator[Spending]:
    day, prefix = datetime.fromtimestamp(moment, UTC).date(), spending_prefix(moment)
    by_account: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, amount in counters.items():
        account, _, measure = name.removeprefix(prefix).rpartition("/")
        by_account[account][measure] = round(float(amount), 9) or 0.0  # an estimate that is taken back leaves a residue
    for account, spent in sorted(by_account.items()):
        if any(amount for measure, amount in spent.items() if measure != SECONDS_HELD):
            steps, tokens = round(spent["steps"]), round(spent["tokens"])
            yield Spending(account, day, steps, tokens, spent["cost"], round(spent["seconds"], 3))
