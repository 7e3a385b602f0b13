"""One model call by an agent: reserved against every budget, observed while it streams, and settled."""

from __future__ import annotations

import asyncio
import math
from dataclasses import replace

from runtime.agents._budget import Spend
from runtime.agents._incarnation import Incarnation, Wait
from runtime.agents._reservation import NoRoomToRetry, Reservation, claim_for
from runtime.errors import BeamtreeError
from runtime.model import Reply, Request
from runtime.subsumption import SubsumptionLayer

_WAITS = {
    "setup": "set-up",
    "rate_limited": "a rate limit",
    "circuit_open": "an open circuit",
    "model": "the first token",
}


async def call_model(agent: Incarnation, request: Request, *, streamed: bool = True) -> Reply:
    """Raises BeamtreeError, also for a reply that a budget cut short. Only a `streamed` call publishes its text."""
    if not agent.crew.budgeted:
        return await _send(agent, request, _Observer(agent, streamed))
    wanted = claim = claim_for(agent.task, request)
    while True:
        reservation = Reservation(agent, claim)
        try:
            reply = await _send_reserved(agent, request, reservation, streamed)
            break
        except NoRoomToRetry:  # halved, so that this happens only a few times
            claim = replace(claim, output_tokens=max(reservation.claim.output_tokens // 2, claim.least_output))
    if reply.stop == "length" and (cap := reservation.claim.output_tokens) < wanted.output_tokens:
        raise CutByBudget(reply, cap)
    return reply


class CutByBudget(BeamtreeError):
    def __init__(self, reply: Reply, tokens: int) -> None:
        super().__init__("budget_exceeded", f"the budget left room for only {tokens} tokens of the answer; raise it")
        self.reply = reply


async def _send_reserved(agent: Incarnation, request: Request, reservation: Reservation, streamed: bool) -> Reply:
    observer, spent = _Observer(agent, streamed, reservation), Spend()
    try:
        await reservation.take()
        if any(min(limit.tokens, limit.cost) < math.inf for limit in agent.crew.allowed.values()):
            request = request.model_copy(update={"max_output_tokens": reservation.claim.output_tokens})
        reply = await _send(agent, request, observer)
        spent = Spend(1, reply.usage.tokens, reply.usage.cost)
        return reply
    except BaseException:
        if observer.in_flight:
            spent = reservation.estimate(observer.chars)
        raise
    finally:
        reservation.settle(spent)


async def _send(agent: Incarnation, request: Request, observer: _Observer) -> Reply:
    task, models = agent.task, agent.task.models
    await agent.publish("model_started", models=list(models))
    try:
        with agent.waiting("calling", f"model {models[0]}") as observer.wait:
            reply = await agent.services.providers.complete(
                models,
                request,
                session=task.key.session,
                layer=SubsumptionLayer.of(task.role.level),
                observer=observer,
            )
    except BeamtreeError as error:
        observer.in_flight = False
        failure = {"kind": error.kind, "message": error.message}
        await agent.publish("model_finished", model=models[0], stop=None, usage=None, error=failure)
        raise
    # No await from here to the commit: a kill in between would lose a reply that is paid for.
    finished = task.event("model_finished", model=reply.model, stop=reply.stop, usage=vars(reply.usage), error=None)
    agent.services.bus.publish_nowait(finished)
    return reply


class _Observer:
    wait: Wait

    def __init__(self, agent: Incarnation, streamed: bool, reservation: Reservation | None = None) -> None:
        self.in_flight = False
        self.chars = 0
        self._agent = agent
        self._streamed = streamed
        self._reservation = reservation
        self._step = asyncio.current_task()

    def waiting(self, what: str, provider: str) -> None:
        """A call may queue for long, so its step begins only as its request is sent."""
        self.in_flight = False
        if what == "model":
            self._agent.check_may_step()
            self._agent.services.drain.enter(self._step)
            self.in_flight = True
        else:
            self._agent.services.drain.leave(self._step)
        self.wait.provider = provider
        self.wait.status = {"model": "calling", "queue": "queued"}.get(what, what)
        self.wait.what = f"provider {provider}: {_WAITS.get(what, what)}"

    async def text(self, chunk: str) -> None:
        agent = self._agent
        agent.progressed_at = agent.clock()
        self.chars += len(chunk)
        if self.wait.status != "streaming":
            self.wait.status, self.wait.what = "streaming", f"provider {self.wait.provider}: streaming"
        if self._streamed and agent.services.bus.wants("text", agent.crew.session, agent.crew.run):
            await agent.publish("text", text=chunk)

    async def reset(self, reason: str) -> None:
        if self._streamed:
            await self._agent.publish("reset", reason=reason)
        if self._reservation:
            chars, self.chars, self.in_flight = self.chars, 0, False
            self.wait.status, self.wait.what = "budget", "room in the budget for another attempt"
            await self._reservation.renew(chars)
