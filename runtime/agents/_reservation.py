"""What a model call holds of the run's, the session's and the day's budgets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from runtime.agents._budget import SPENT, UNLIMITED, Claim, Purse, Spend, today
from runtime.agents._incarnation import Incarnation
from runtime.agents._task import AgentTask
from runtime.errors import BeamtreeError, UsageError
from runtime.model import Request, Usage
from runtime.providers import estimate_tokens

BUDGETED_OUTPUT = 4096  # a reservation needs a cap, if neither the role nor the model has one
LEAST_OUTPUT = 256  # a call with less room than this would only be cut off
_CHARS_PER_TOKEN = 3


class NoRoomToRetry(BeamtreeError):
    """After an attempt that broke off, the same request no longer fits. One with a lower cap may."""


class Reservation:
    """Whoever takes it must settle it, even if taking it fails."""

    def __init__(self, agent: Incarnation, claim: Claim) -> None:
        self.claim = claim
        self._agent = agent
        self._held: list[tuple[Purse, Claim]] = []

    async def take(self) -> None:
        """It may lower the claim. Raises "budget_exceeded"."""
        with self._agent.waiting("budget", "calls in flight to settle their share of the budget"):
            for purse, limit in _budgets(self._agent.task):
                self.claim = await purse.reserve(self.claim, limit)
                self._held.append((purse, self.claim))

    async def renew(self, chars: int) -> None:
        """Pay for an attempt that broke off after so much text, and reserve the next, whose cap is fixed by now."""
        self.settle(self.estimate(chars)._replace(steps=0))
        self.claim = replace(self.claim, least_output=self.claim.output_tokens)
        try:
            await self.take()
        except BeamtreeError as error:
            if error.kind == "budget_exceeded":
                raise NoRoomToRetry(error.kind, error.message) from None
            raise

    def estimate(self, chars: int) -> Spend:
        """No provider reports what an unfinished request used, yet it is billed."""
        return replace(self.claim, output_tokens=min(self.claim.output_tokens, chars // _CHARS_PER_TOKEN)).most

    def settle(self, spent: Spend) -> None:
        while self._held:
            purse, claim = self._held.pop()
            purse.settle(claim, spent)
        crew = self._agent.crew
        session = spent.counted(crew.allowed["session"], crew.session, SPENT)
        if any(spent) and (counters := session + spent.counted(crew.allowed["day"], "", today())):
            crew.store.commit(*counters)


def claim_for(task: AgentTask, request: Request) -> Claim:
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


def affords_subagent(parent: AgentTask) -> bool:
    """Whether the budgets have room for a subagent's first call, beside the closing calls of those above it."""
    crew = parent.crew
    if not crew.budgeted:
        return True
    least = _closing_calls(parent).plus(Spend(1, 2 * LEAST_OUTPUT, 1e-6))
    if least.exceeds(crew.allowed["run"].minus(crew.budget.spent)):
        return False
    if least.exceeds(crew.allowed["session"].minus(crew.store.budget.spent)):
        return False
    # The day's spending may be kept by another process, so its end is known only from a refusal.
    outcomes = (child.history.outcome for child in crew.children.get(parent.id, ()))
    kinds = (outcome.error.kind for outcome in outcomes if outcome and outcome.error)
    return crew.allowed["day"] == UNLIMITED or "budget_exceeded" not in kinds


def _budgets(task: AgentTask) -> Iterator[tuple[Purse, Spend]]:
    """Always in this order, so that two calls never each hold what the other waits for."""
    crew = task.crew
    kept_back = _closing_calls(task.parent) if task.awaited_by and task.parent else Spend()
    budgets = (
        (crew.budget, crew.allowed["run"]),
        (crew.store.budget, crew.allowed["session"]),
        (crew.services.day, crew.allowed["day"]),
    )
    return ((purse, limit.minus(kept_back)) for purse, limit in budgets if limit != UNLIMITED)


def _closing_calls(parent: AgentTask) -> Spend:
    """What subagents must leave, so that each agent above them can still read their results and answer."""
    total = Spend()
    for task in parent.lineage():
        last = task.history.last_reply.usage if task.history.last_reply else Usage()
        total = total.plus(Spend(1, 2 * last.tokens + 2 * LEAST_OUTPUT, 3 * last.cost))
    return total
