"""The calls that wait for one provider."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from runtime.providers._admission._limiter import Limiter, Outage
from runtime.providers._admission._protocol import Denial, Permit, Ticket
from runtime.providers._admission._queue import FairQueue

SHORTEST_SLEEP = 0.002
_REVIEW_EVERY = 0.25  # seconds; a review reads every waiting ticket

# A request takes several turns of the loop to reach the server, and its 429 several more to come back. On a busy loop
# turns are long, and hundreds of permits would be out before the first refusal was seen. So the number in flight
# climbs by only this much a turn, beyond the level at which the server has been keeping up.
_GRANTS_PER_TURN = 4


@dataclass(slots=True)
class _Waiter:
    """A call in the queue. `told` is the last reason for waiting that it was given."""

    ticket: Ticket
    arrived: float
    waiting: Callable[[str], None]
    answer: asyncio.Future[Permit | Denial]
    told: str


class WaitQueue:
    """One provider's waiting calls, which it answers as its limiter allows.

    It outlives its dispatcher, as an ETS table with an heir does: a crash forgets no call, permit or pause.
    """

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
        self._by_account: Counter[str] = Counter()  # of the waiters that have one
        self._alarms: dict[str, asyncio.TimerHandle] = {}  # each resumes an account's key that is held

    def __len__(self) -> int:
        return len(self._waiters)

    @property
    def keys_held(self) -> int:
        return len(self._alarms)

    def is_catching_up(self, now: float) -> bool:
        """Whether calls wait only for a turn of the loop or for the pace of a first burst, and so for no limit."""
        return any(self.limiter.is_unlimited(ticket, now) for ticket in self._queue.heads())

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
        free = self.served and not any(limiter.delays(ticket, now))
        if free and not self._waiters and self._turn_has_room(now):
            return self._permit(ticket, now)
        if len(self._waiters) >= limiter.settings.max_queue + free * limiter.free_places() and not self._has_share(
            ticket
        ):
            return Denial("queue_full", f"{len(self)} calls are waiting; try later, or raise max_queue", final=True)
        waiting(reason := outage.kind if outage else "queue")
        self._was_closed |= outage is not None
        waiter = self._waiters[ticket.id] = _Waiter(ticket, now, waiting, loop.create_future(), reason)
        self._queue.push(ticket)
        if ticket.account is not None:
            self._by_account[ticket.account] += 1
        self.changed.set()
        return await waiter.answer

    def leave(self, ticket: Ticket) -> None:
        if ticket.id in self._waiters:
            self._forget(ticket)
            self._queue.remove(ticket)
        self.resume(ticket.key)

    def resume(self, key: str) -> None:
        """Something has changed for that key, so its calls are looked at again."""
        if alarm := self._alarms.pop(key, None):
            alarm.cancel()
            self._queue.resume(key)
        if self._waiters:
            self.changed.set()

    def resume_all(self) -> None:
        for key in ("", *self._alarms):
            self.resume(key)

    def serve(self, now: float) -> float:
        """Answer whoever can be answered, and return the seconds until that may change by itself."""
        delay, heads = self._grant_all(now), self._queue.heads()
        if not self._waiters or not (self._was_closed or any(self.limiter.outage(ticket, now) for ticket in heads)):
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
        self._by_account.clear()
        self.resume_all()

    def _has_share(self, ticket: Ticket) -> bool:
        """A queue that others have filled takes an account's equal share of it still, up to twice its size in all."""
        most, counts = self.limiter.settings.max_queue, self._by_account
        if len(self._waiters) >= 2 * most:
            return False
        own = len(self._waiters) - counts.total() if ticket.account is None else counts[ticket.account]
        return own < most / (len(counts) + (ticket.account not in counts))

    def _forget(self, ticket: Ticket) -> None:
        del self._waiters[ticket.id]
        if ticket.account is not None:
            self._by_account[ticket.account] -= 1
            if not self._by_account[ticket.account]:
                del self._by_account[ticket.account]

    def _grant_all(self, now: float) -> float:
        while self._turn_has_room(now) and self.limiter.free_places() > 0:
            if (delay := self._serve_one(now)) is not None:
                return delay
        return math.inf  # the next turn sets `changed`, or the end of a request does

    def _serve_one(self, now: float) -> float | None:
        """Grant a permit, or hold an account aside; or else return the seconds until a head may go.

        Nobody overtakes at the same limit, or large requests would starve.
        """
        models: dict[str, float] = {}
        own_key: dict[str | None, float] = {}  # the provider's: on one model, or with None on all
        for ticket in self._queue.heads():
            delays, model = self.limiter.delays(ticket, now), ticket.model
            if ticket.key and (delays.key or delays.key_on_model or self._queue.is_held(ticket.key, model)):
                self._hold(ticket, max(delays.key, delays.key_on_model) or math.inf, now)
                return None
            if not ticket.key and (delay := own_key.get(model) or delays.key_on_model):
                own_key[model] = delay
            elif delay := models.get(model) or delays.model:
                models[model] = delay
            elif not ticket.key and (delay := own_key.get(None) or delays.key):
                own_key[None] = delay
            elif delays.provider:
                return min([delays.provider, *models.values(), *own_key.values()])
            else:
                self._grant(ticket, now)
                return None
        return min([*models.values(), *own_key.values()], default=math.inf)

    def _hold(self, ticket: Ticket, delay: float, now: float) -> None:
        self._queue.hold(ticket)
        self._was_closed |= self.limiter.outage(ticket, now) is not None
        when, alarm = now + max(delay, SHORTEST_SLEEP), self._alarms.get(ticket.key)
        if alarm is None or when < alarm.when():
            if alarm:
                alarm.cancel()
            self._alarms[ticket.key] = asyncio.get_running_loop().call_at(when, self.resume, ticket.key)

    def _grant(self, ticket: Ticket, now: float) -> None:
        answer = self._waiters[ticket.id].answer
        if not answer.done():
            answer.set_result(self._permit(ticket, now))
        self._forget(ticket)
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
        outages: dict[tuple[str, str], Outage | None] = {}
        for ticket in (*heads, *(waiter.ticket for waiter in self._waiters.values())):
            if (ticket.key, ticket.model) not in outages:
                outages[ticket.key, ticket.model] = self.limiter.outage(ticket, now)
        self._was_closed, self._next_review = any(outages.values()), now + _REVIEW_EVERY
        for waiter in list(self._waiters.values()):
            if waiter.answer.done():
                continue
            outage = outages[waiter.ticket.key, waiter.ticket.model]
            if denial := self.limiter.denial(waiter.ticket, waiter.arrived, outage, now):
                waiter.answer.set_result(denial)
            elif (reason := outage.kind if outage else "queue") != waiter.told:
                waiter.told = reason
                try:
                    waiter.waiting(reason)
                except Exception as error:  # the caller's code, and so the caller's failure
                    waiter.answer.set_exception(error)
