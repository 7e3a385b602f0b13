"""One model call by an agent: reserved against every budget, observed while it streams, and settled."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from runtime.agents._budget import SPENT, UNLIMITED, Claim, Purse, Spend, today
from runtime.agents._incarnation import Incarnation, Wait
from runtime.agents._task import AgentTask
from runtime.errors import BeamtreeError, UsageError
from runtime.model import Reply, Request, Usage
from runtime.providers import estimate_tokens
from runtime.subsumption import SubsumptionLayer

BUDGETED_OUTPUT = 4096  # a reservation needs a cap, if neither the role nor the model has one
LEAST_OUTPUT = 256  # a call with less room than this would only be cut off
_WAITS = {
    "setup": "set-up",
    "rate_limited": "a rate limit",
    "circuit_open": "an open circuit",
    "model": "the first token",
}


async def call_model(agent: Incarnation, request: Request, *, streamed: bool = True) -> Reply:
    """Raises BeamtreeError, also for a reply that a budget cut short. Only a `streamed` call publishes its text."""
    observer = _Observer(agent, streamed)
    if not agent.crew.budgeted:
        return await _send(agent, request, observer)
    wanted = claim = _claim(agent.task, request)
    held: list[tuple[Purse, Claim]] = []
    spent = Spend()
    try:
        with agent.waiting("budget", "calls in flight to settle their share of the budget"):
            for purse, limit in _budgets(agent.task):
                claim = await purse.reserve(claim, limit)
                held.append((purse, claim))
        if any(min(limit.tokens, limit.cost) < math.inf for limit in agent.crew.allowed.values()):
            request = request.model_copy(update={"max_output_tokens": claim.output_tokens})
        reply = await _send(agent, request, observer)
        spent = Spend(1, reply.usage.tokens, reply.usage.cost)
    except BaseException:
        if observer.in_flight or observer.chars:  # no provider reports what an abandoned request used, yet it is billed
            spent = replace(claim, output_tokens=min(claim.output_tokens, observer.chars // 3)).most
        raise
    finally:
        _settle(agent, held, spent)
    if reply.stop == "length" and claim.output_tokens < wanted.output_tokens:
        raise CutByBudget(reply, claim.output_tokens)
    return reply


class CutByBudget(BeamtreeError):
    def __init__(self, reply: Reply, tokens: int) -> None:
        super().__init__("budget_exceeded", f"the budget left room for only {tokens} tokens of the answer; raise it")
        self.reply = reply


def affords_subagent(parent: AgentTask) -> bool:
    """Whether the run's budget has room for a subagent's first call, beside the closing calls of those above it."""
    if (limit := parent.crew.allowed["run"]) == UNLIMITED:
        return True
    room = limit.minus(parent.crew.budget.spent).minus(_closing_calls(parent))
    return not Spend(1, 2 * LEAST_OUTPUT, 1e-6).exceeds(room)


def _settle(agent: Incarnation, held: Iterable[tuple[Purse, Claim]], spent: Spend) -> None:
    for purse, claim in held:
        purse.settle(claim, spent)
    crew = agent.crew
    counters = spent.counted(crew.allowed["session"], crew.session, SPENT) + spent.counted(
        crew.allowed["day"], "", today()
    )
    if spent.steps and counters:
        crew.store.commit(*counters)


def _budgets(task: AgentTask) -> Iterator[tuple[Purse, Spend]]:
    """Always in this order, so that two calls never each hold what the other waits for."""
    crew = task.crew
    kept_back = _closing_calls(task.parent) if task.awaited_by and task.parent else Spend()
    budgets = (
        (crew.budget, crew.allowed["run"].minus(kept_back)),
        (crew.store.budget, crew.allowed["session"]),
        (crew.services.day, crew.allowed["day"]),
    )
    return ((purse, limit) for purse, limit in budgets if limit != UNLIMITED)


def _closing_calls(parent: AgentTask) -> Spend:
    """What subagents must leave, so that each agent above them can still read their results and answer."""
    total = Spend()
    for task in parent.lineage():
        last = task.history.last_reply.usage if task.history.last_reply else Usage()
        total = total.plus(Spend(1, 2 * last.tokens + 2 * LEAST_OUTPUT, 3 * last.cost))
    return total


def _claim(task: AgentTask, request: Request) -> Claim:
    """Priced for the dearest model that the call could fall back to."""
    models = {name: task.crew.services.providers.model_settings(name) for name in task.models}
    if any(limit.cost < math.inf for limit in task.crew.allowed.values()):
        for name, model in models.items():
            if not {"input_price", "output_price"} & model.model_fields_set:
                raise UsageError("no_price", f"a cost limit is set, but {name} has no price; give it one in the config")
    cap = request.max_output_tokens or min(model.max_output_tokens or BUDGETED_OUTPUT for model in models.values())
    return Claim(
        input_tokens=estimate_tokens(request),
        output_tokens=cap,
        least_output=request.max_output_tokens or min(cap, LEAST_OUTPUT),
        input_price=max(model.cost(Usage(input_tokens=1)) for model in models.values()),
        output_price=max(model.cost(Usage(output_tokens=1)) for model in models.values()),
    )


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

    def __init__(self, agent: Incarnation, streamed: bool) -> None:
        self.in_flight = False
        self.chars = 0
        self._agent = agent
        self._streamed = streamed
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
