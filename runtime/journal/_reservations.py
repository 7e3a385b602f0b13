"""Reservations of the daily budgets, for replicas. Here the journal decides what fits, by its own clock's day.

A reservation has a row in each of its budgets. "waiting" keeps its place in line, "held" has its share, and "sent"
has it in the budget's counters instead. So removing a dead replica's rows gives back all but what it may have sent.

Only granting can take a budget past its limit, so only granting locks it. That is the last lock that a transaction
takes, and its holder waits for no other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from runtime.errors import BeamtreeError
from runtime.journal._accounts import day_prefix, spending_prefix
from runtime.journal._database import Database
from runtime.journal._records import RESERVATION_LOST, Amounts, Reserve, ReserveReply
from runtime.journal._replicas import alive_before_outage
from runtime.journal._writes import MarkSent, Unreserve

_MEASURES = ("steps", "tokens", "cost")
_NOTHING = (0.0, 0.0, 0.0)
_COUNTER = "(SELECT amount FROM session_values WHERE session = '' AND name = given.budget || '{0}') AS spent_{0}"
# One statement, so that an amount which moves between a row and a counter meanwhile is seen exactly once.
_USE = f"""(SELECT given.budget, r.replica, r.state, min(r.n) AS n, min(r.id) AS id,
        (SELECT expires_at FROM replicas WHERE name = r.replica) AS expires_at,
        {", ".join(f"sum(r.{each}) AS {each}" for each in _MEASURES)}, {", ".join(map(_COUNTER.format, _MEASURES))}
    FROM ROWS(budget) LEFT JOIN reservations r ON r.budget = given.budget
    GROUP BY given.budget, r.replica, r.state, CASE WHEN r.state = 'waiting' THEN r.id END) AS used"""


@dataclass(slots=True)
class _Use:
    """The use of one budget. `taken` is all that is spent or held, and `reserved` that of the calls under way."""

    taken: Amounts = _NOTHING
    reserved: Amounts = _NOTHING
    waiting: dict[str, Amounts] = field(default_factory=dict)

    def seen_by(self, id: str) -> _Use:
        """As if those that wait ahead of it had their shares."""
        seen = _Use(self.taken, self.reserved)
        for waiter, amount in self.waiting.items():
            if waiter == id:
                break
            seen.hold(amount)
        return seen

    def hold(self, amount: Amounts) -> None:
        self.taken, self.reserved = _sum(self.taken, amount), _sum(self.reserved, amount)


def reserve(lease: float, db: Database, requests: Sequence[Reserve]) -> list[ReserveReply]:
    """A batch may be sent again, so a request that was granted before is granted as it was."""
    earlier = defaultdict[str, list[tuple[int, str]]](list)
    ids = [(each.id,) for each in requests]
    for id, n, budget in db.select("id, n, budget", "reservations WHERE id IN (ROWS) AND state = 'held'", ids):
        earlier[id].append((n, budget))
    names = [tuple(_budget(db.now, account) for account in each.limits) for each in requests]
    db.lock_budgets(budgets := {name for each in names for name in each})
    uses = _uses(lease, db, budgets, {each.replica for each in requests})
    verdicts, rows, served = [], list[tuple[object, ...]](), []
    for request, its_names in zip(requests, names, strict=True):
        id, amount = request.id, request.amount
        if id in earlier:  # if a row has gone since, or the day, it cannot be marked as sent
            kept = tuple(budget for _, budget in sorted(earlier[id]))
            verdicts.append(ReserveReply(kept if len(kept) == len(its_names) else its_names))
            continue
        verdicts.append(verdict := _decide(request, its_names, [uses[name].seen_by(id) for name in its_names]))
        if verdict.full is None:
            served += [(id,)] if request.lines else []
            for name in its_names:
                uses[name].waiting.pop(id, None)
                uses[name].hold(amount)
                rows.append((id, name, request.replica, "held", *amount))
        elif verdict.may_clear:
            for name in its_names[: min(verdict.full + 1, request.lines)]:
                if id not in uses[name].waiting:
                    uses[name].waiting[id] = amount
                    rows.append((id, name, request.replica, "waiting", *amount))
    db.change("DELETE FROM reservations WHERE id IN (ROWS)", served)
    db.change("INSERT INTO reservations (id, budget, replica, state, steps, tokens, cost) ROWS", rows)
    return verdicts


def _decide(request: Reserve, names: tuple[str, ...], uses: list[_Use]) -> ReserveReply:
    limits, amount = list(request.limits.values()), request.amount
    for n, (use, limit) in enumerate(zip(uses, limits, strict=True)):
        in_use = any(use.reserved)
        # An account's calls may wait long for a key, so it holds no more of the runtime's budget than it leaves free.
        holds_most = (
            in_use and use is not uses[-1] and _exceeds(_sum(use.reserved, amount, amount), uses[-1].taken, limits[-1])
        )
        if holds_most or _exceeds(amount, use.taken, limit):
            return ReserveReply(names, n, use.taken, may_clear=in_use)
    return ReserveReply(names)


def _uses(lease: float, db: Database, budgets: Collection[str], asking: set[str]) -> dict[str, _Use]:
    """Without the rows of replicas that are dead, which it removes."""
    columns = "n, budget, replica, expires_at, state, id, steps, tokens, cost, spent_steps, spent_tokens, spent_cost"
    rows = db.select(columns, _USE, listed := [(name,) for name in budgets])
    dead = {replica for _, _, replica, expires_at, *_ in rows if replica and (expires_at or 0) <= db.now} - asking
    if dead and (dead := dead - set(alive_before_outage(lease, db))):
        gone = f"SELECT n FROM reservations WHERE replica IN (ROWS) {db.SKIP_LOCKED}"
        db.change(f"DELETE FROM reservations WHERE n IN ({gone})", [(name,) for name in dead])
        rows = db.select(columns, _USE, listed)
    uses: dict[str, _Use] = {}
    for _, budget, _, _, state, id, *numbers in sorted(rows, key=lambda row: row[0] or 0):
        amount, spent = (tuple(each or 0.0 for each in part) for part in (numbers[:3], numbers[3:]))
        use = uses.setdefault(budget, _Use(spent))
        if state == "waiting":
            use.waiting[id] = amount
        elif state == "held":
            use.hold(amount)
        else:
            use.reserved = _sum(use.reserved, amount)
    return uses


def update_reservations(db: Database, writes: list[MarkSent | Unreserve]) -> None:
    last = {each.id: each for each in writes}.values()
    marks = [(each.id, name, each.sent) for each in last if isinstance(each, MarkSent) for name in each.budgets]
    sql = """UPDATE reservations SET state = '{}' FROM ROWS(id, budget)
        WHERE reservations.id = given.id AND (reservations.budget = given.budget) IS TRUE"""
    sending, today = [(id, name) for id, name, sent in marks if sent], (day_prefix(db.now), spending_prefix(db.now))
    if db.change(sql.format("sent"), [row for row in sending if row[1].startswith(today)]) < len(sending):
        raise BeamtreeError(RESERVATION_LOST, "the call's share of the budget has gone to others, or its day has ended")
    db.change(sql.format("held"), [(id, name) for id, name, sent in marks if not sent])
    db.change("DELETE FROM reservations WHERE id IN (ROWS)", [(x.id,) for x in last if isinstance(x, Unreserve)])


def remove_abandoned(db: Database) -> None:
    """Those of replicas that have gone, in budgets that nobody has asked for since."""
    gone = f"SELECT n FROM reservations WHERE replica NOT IN (SELECT name FROM replicas) {db.SKIP_LOCKED}"
    db.execute(f"DELETE FROM reservations WHERE n IN ({gone})")


def _budget(now: float, account: str | None) -> str:
    return day_prefix(now) if account is None else spending_prefix(now, account)


def _sum(*amounts: Amounts) -> Amounts:
    return tuple(map(sum, zip(*amounts, strict=True)))


def _exceeds(amount: Amounts, taken: Amounts, limit: Amounts) -> bool:
    return any(own > most - used + 1e-9 for own, used, most in zip(amount, taken, limit, strict=True))
