"""The calls that wait for one provider."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from runtime.providers._admission._limiter import Limiter
from runtime.providers._admission._protocol import Denial, Permit, Ticket
from runtime.providers._admission._queue import FairQueue

_REVIEW_EVERY = 0.25  # seconds; a review reads every waiting ticket

# A request takes several turns of the loop to reach the server, and its 429 several more to come back. On a busy loop
# turns are long, and hundreds of permits would be out before the first refusal was seen. So the number in flight
# climbs by only this much a turn, beyond the level at which the server has been keeping up.
_GRANTS_PER_TURN = 4


@dataclass(slots=True)
class _Waiter:
    ticket: Ticket
    arrived: float
    waiting: Callable[[str], None]
    answer: asyncio.Future[Permit | Denial]
    told: str


class WaitQueue:
    """It outlives its dispatcher, as an ETS table with an heir does: a crash forgets no call, permit or pause."""

    def __init__(self, limiter: Limiter) -> None:
        self.limiter = limiter
        self.changed = asyncio.Event()
        self.served = False
        self._waiters: dict[str, _Waiter] = {}
        self._queue = FairQueue()
        self._was_closed = False  # for some waiter, when it was last told why it waits
        self._next_review = -math.inf
        self._dismissal: Denial | None = None
        self._granted_this_turn = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def open(self) -> None:
        """A dispatcher takes over. The last one may have crashed between two steps of a change to the queue."""
        self.served, self._dismissal, self._queue = True, None, FairQueue()
        for waiter in self._waiters.values():
            self._queue.push(waiter.ticket)

    async def join(self, ticket: Ticket, waiting: Callable[[str], None]) -> Permit | Denial:
        loop, limiter = asyncio.get_running_loop(), self.limiter
        if ticket.backoff and limiter.outage(ticket, loop.time()) is None:
            waiting("backoff")
            await asyncio.sleep(ticket.backoff)
        now = loop.time()
        outage = limiter.outage(ticket, now)
        if self._dismissal:
            return self._dismissal
        if denial := limiter.denial(ticket, now, outage, now):
            return denial
        free = self.served and not (limiter.delay(ticket, now) or limiter.model_delay(ticket, now))
        if free and not self._waiters and self._turn_has_room(now):
            return self._permit(ticket, now)
        if len(self._waiters) >= limiter.settings.max_queue + free * limiter.free_places():
            return Denial("queue_full", f"{len(self)} calls are waiting; try later, or raise max_queue", final=True)
        waiting(reason := outage.kind if outage else "queue")
        self._was_closed |= outage is not None
        waiter = self._waiters[ticket.id] = _Waiter(ticket, now, waiting, loop.create_future(), reason)
        self._queue.push(ticket)
        self.changed.set()
        return await waiter.answer

    def leave(self, ticket: Ticket) -> None:
        if self._waiters.pop(ticket.id, None):
            self._queue.remove(ticket)
        if self._waiters:
            self.changed.set()

    def serve(self, now: float) -> float:
        """Answer whoever can be answered, and return the seconds until that may change by itself."""
        delay, heads = self._grant_all(now), self._queue.heads()
        if not heads or not (self._was_closed or any(self.limiter.outage(ticket, now) for ticket in heads)):
            return delay
        if now >= self._next_review:
            self._review(heads, now)
        return min(delay, self._next_review - now)

    def dismiss(self, denial: Denial) -> None:
        """No dispatcher is coming back."""
        for waiter in self._waiters.values():
            if not waiter.answer.done():
                waiter.answer.set_result(denial)
        self._waiters, self._queue, self._dismissal = {}, FairQueue(), denial

    def _grant_all(self, now: float) -> float:
        while self._turn_has_room(now):
            held: dict[str, float] = {}  # nobody overtakes at the same limit, or large requests would starve
            for ticket in self._queue.heads():
                if delay := held.get(ticket.model) or self.limiter.model_delay(ticket, now):
                    held[ticket.model] = delay
                elif delay := self.limiter.delay(ticket, now):
                    return min([delay, *held.values()])
                else:
                    self._grant(ticket, now)
                    break
            else:
                return min(held.values(), default=math.inf)
        return math.inf  # the next turn sets `changed`

    def _grant(self, ticket: Ticket, now: float) -> None:
        answer = self._waiters[ticket.id].answer
        if not answer.done():
            answer.set_result(self._permit(ticket, now))
        del self._waiters[ticket.id]
        self._queue.take(ticket)

    def _turn_has_room(self, now: float) -> bool:
        return self._granted_this_turn < _GRANTS_PER_TURN or self.limiter.below_proven_level(now)

    def _permit(self, ticket: Ticket, now: float) -> Permit:
        if not self._granted_this_turn:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._granted_this_turn += 1
        return self.limiter.grant(ticket, now)

    def _next_turn(self) -> None:
        self._granted_this_turn = 0
        if self._waiters:
            self.changed.set()

    def _review(self, heads: list[Ticket], now: float) -> None:
        """Send away those who have waited long enough, and tell the others if the reason has changed."""
        outages = {ticket.model: self.limiter.outage(ticket, now) for ticket in reversed(heads)}
        self._was_closed, self._next_review = any(outages.values()), now + _REVIEW_EVERY
        for waiter in list(self._waiters.values()):
            if waiter.answer.done():
                continue
            outage = outages[waiter.ticket.model]
            if denial := self.limiter.denial(waiter.ticket, waiter.arrived, outage, now):
                waiter.answer.set_result(denial)
            elif (reason := outage.kind if outage else "queue") != waiter.told:
                waiter.told = reason
                try:
                    waiter.waiting(reason)
                except Exception as error:  # the caller's code, and so the caller's failure
                    waiter.answer.set_exception(error)
