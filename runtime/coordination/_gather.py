"""One fan-out: ask the members, and close when the outcome is settled, all have ended or time is up.

Who came first, who was suppressed at that moment and whether time ran out all depend on timing. They are recorded
as the fan-out closes, and a coordinator that replays reads them back instead of deciding again.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass

from runtime._values import FinalStatus, Value
from runtime.agents import Assignment, Outcome
from runtime.coordination._context import CoordinatorContext
from runtime.coordination._outcome import SETTLED_WITHOUT_IT, MemberResult, TeamOutcome, as_member, failed
from runtime.coordination._policies import Everyone, PolicyError, Tally
from runtime.durable import Children
from runtime.model import Failure
from runtime.subsumption import SubsumptionLayer

AskRole = Callable[..., Awaitable[MemberResult]]
"""Has one role work on a team's task. It takes the assignment's id, and its other fields by name."""


@dataclass(frozen=True, slots=True)
class Seat:
    """A member's place in a fan-out.

    No verdict is reached while one that is `required` works. Its `earlier` answer stands if it gives none.
    """

    name: str
    assignment: Assignment
    required: bool = False
    earlier: MemberResult | None = None

    def standing(self, attempt: MemberResult) -> MemberResult:
        return self.earlier if self.earlier and not attempt.output and attempt.status != "suppressed" else attempt


class Closing(Value):
    """How a fan-out closed. Seats go by their position: `ended` is in order of arrival, and the rest were stopped."""

    ended: tuple[int, ...]
    suppressed: dict[int, str]
    timed_out: bool
    verdict: TeamOutcome | None


@dataclass(frozen=True, slots=True)
class Gathered:
    """What came of a fan-out, with the tally's `verdict` if it reached one.

    In the order of the seats, `attempts` is what came of each this time, and `members` the answer that stands.
    """

    members: list[MemberResult]
    attempts: list[MemberResult]
    timed_out: bool
    verdict: TeamOutcome | None


async def gather(
    context: CoordinatorContext,
    name: str,
    seats: Sequence[Seat],
    *,
    until: float | None,
    layered: bool = False,
    tally: Callable[[], Tally] = Everyone,
) -> Gathered:
    """Ask the seats, `until` a moment. `name` is unique in the run. If this is cancelled, the members work on."""
    fan_out = _FanOut(context, seats, tally)
    closing = await context.step(name, Closing, lambda: fan_out.run(until, layered))
    stopped = await fan_out.stop_the_rest("cancelled")  # on replay this finds the outcomes of those that had ended
    outcomes, ended = fan_out.ended | stopped, set(closing.ended)
    attempts = [
        _attempt(seat, outcomes[n], closing.suppressed.get(n)) if n in ended else _unneeded(seat, outcomes[n])
        for n, seat in enumerate(seats)
    ]
    members = [seats[n].standing(attempt) if n in ended else attempt for n, attempt in enumerate(attempts)]
    return Gathered(members, attempts, closing.timed_out, closing.verdict)


async def gather_one(
    context: CoordinatorContext, name: str, assignment: Assignment, until: float | None
) -> MemberResult:
    return (await gather(context, f"{assignment.id}/closing", [Seat(name, assignment)], until=until)).members[0]


class _FanOut:
    """Asks the seats, and counts their answers as they come."""

    def __init__(self, context: CoordinatorContext, seats: Sequence[Seat], new_tally: Callable[[], Tally]) -> None:
        self._context = context
        self._seats = seats
        self._new_tally = new_tally
        self._tally = new_tally()
        self._required = {n for n, seat in enumerate(seats) if seat.required}
        self._held: set[int] = set()  # completed, but not counted while suppressed
        self._has_new_answer = False
        self.ended: dict[int, Outcome] = {}

    async def run(self, until: float | None, layered: bool) -> Closing:
        if closing := await self._ask_in_waves(self._waves(layered), until):
            return closing
        # Stop first: after a restart past the deadline, this is what finds the answers that were in time.
        stopped = await self.stop_the_rest("timed_out")
        self.ended |= stopped
        return self._closing(timed_out=any(outcome.status == "timed_out" for outcome in stopped.values()))

    async def stop_the_rest(self, status: FinalStatus) -> dict[int, Outcome]:
        rest = [n for n in range(len(self._seats)) if n not in self.ended]
        outcomes = await self._context.stop((self._seats[n].assignment for n in rest), status)
        return dict(zip(rest, outcomes, strict=True))

    def _waves(self, layered: bool) -> list[list[int]]:
        waves: dict[int, list[int]] = {}
        for n, seat in enumerate(self._seats):
            layer = SubsumptionLayer.of(self._context.run.roles[seat.assignment.role].level) if layered else 0
            waves.setdefault(layer, []).append(n)
        return [waves[layer] for layer in sorted(waves, reverse=True)]

    async def _ask_in_waves(self, waves: list[list[int]], until: float | None) -> Closing | None:
        """Ask one layer after another. None if time runs out.

        A layer that overruns its share of the time works on, but no longer holds up those below.
        """
        context, seat_of = self._context, {seat.assignment.id: n for n, seat in enumerate(self._seats)}
        with Children(context) as working:
            for begun, wave in enumerate(waves):
                if until is not None and context.extended(until) <= context.now():
                    return None
                context.check_alive()
                for n in wave:
                    working.add(agent := context.agent(self._seats[n].assignment))
                began = agent.history.began_at  # not now, so that a replay gives the layer no more time
                while working and (
                    ended := await context.next_in_time(
                        working, until and began + (until - began) / (len(waves) - begun)
                    )
                ):
                    self.ended[seat_of[ended.id]] = ended.outcome
                    # The running tally is only a hint: an answer that it counted may have been suppressed since.
                    if self._seems_settled(seat_of[ended.id]) and (closing := self._closing()).verdict:
                        return closing
        return self._closing() if len(self.ended) == len(self._seats) else None

    def _seems_settled(self, arrived: int) -> bool:
        try:
            return self._verdict([*self._held, arrived]) is not None
        except PolicyError:
            return True

    def _closing(self, *, timed_out: bool = False) -> Closing:
        """Count again, from the suppressions as they stand now."""
        suppressed = {n: why for n in self.ended if (why := self._suppression_of(n))}
        self._tally = self._new_tally()
        try:
            verdict = self._verdict(self.ended)
        except PolicyError as error:
            verdict = failed(error.kind, error.message)
        return Closing(ended=tuple(self.ended), suppressed=suppressed, timed_out=timed_out, verdict=verdict)

    def _verdict(self, uncounted: Iterable[int]) -> TeamOutcome | None:
        """Count answers, and give the verdict if there is one.

        Earlier answers alone settle nothing while a member works, and an answer that may yet be released is pending.
        """
        self._held = set()
        for n in uncounted:
            member = self._seats[n].standing(as_member(self._seats[n].name, self.ended[n]))
            if member.status == "completed" and self._suppression_of(n):
                self._held.add(n)
            elif member.status == "completed":
                self._tally.count(n, member, is_earlier=(is_earlier := member.id != self.ended[n].id))
                self._has_new_answer |= not is_earlier
        working = len(self._seats) - len(self.ended)
        undecided = {n for n in self._held if working and self._context.may_be_freed(self.ended[n].id)}
        if not self._required <= self.ended.keys() - undecided:
            return None
        verdict = self._tally.verdict(pending=working + len(undecided))
        return None if working and verdict and verdict.output and not self._has_new_answer else verdict

    def _suppression_of(self, n: int) -> str | None:
        outcome, earlier = self.ended[n], self._seats[n].earlier
        return self._context.suppression_of(earlier.id if earlier and not outcome.output else outcome.id)


def without_answer(member: MemberResult, status: FinalStatus, why: str) -> MemberResult:
    partial = None if status == "suppressed" else member.output or member.partial
    error = Failure(kind=status, message=why)
    return member.model_copy(update={"status": status, "output": None, "partial": partial, "error": error})


def _attempt(seat: Seat, outcome: Outcome, suppression: str | None) -> MemberResult:
    member = as_member(seat.name, outcome)
    return without_answer(member, "suppressed", suppression) if suppression else member


def _unneeded(seat: Seat, outcome: Outcome) -> MemberResult:
    """A member that was stopped. Even if it finished meanwhile, its answer had no part in the outcome."""
    return without_answer(as_member(seat.name, outcome), "cancelled", SETTLED_WITHOUT_IT)
