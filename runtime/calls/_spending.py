"""The link that holds a model call's share of the budgets: the run's, the session's, the account's and the day's."""

from __future__ import annotations

import math
from dataclasses import replace

from runtime.calls._budget import LEAST_OUTPUT, Claim, Reservation, Spend
from runtime.calls._caller import Caller
from runtime.calls._model import ModelCall, NextModel
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import RESERVATION_LOST
from runtime.model import Reply, Usage
from runtime.providers import estimate_tokens

_CHARS_PER_TOKEN = 3


class _NoRoomToRetry(BeamtreeError):
    """After an attempt that broke off, the same request no longer fits. One with a lower cap may."""


async def budget(caller: Caller, call: ModelCall, next: NextModel) -> Reply:
    """Raises "budget_exceeded", also for a reply that a budget cut short.

    A reservation needs an output cap. If one of our own choosing cuts the reply, it is asked for with a higher one.
    """
    if not caller.budgets.limited:
        return await next(caller, call)
    chooses_cap = caller.budgets.cap_output and not call.request.max_output_tokens
    claim = _claim_for(caller, call)
    wanted = claim.output_tokens
    while True:
        reservation = _Reservations(caller, claim)
        try:
            reply = await reservation.spend_on(call, next)
        except _NoRoomToRetry:  # halved, so that this happens only a few times
            claim = replace(claim, output_tokens=max(reservation.claim.output_tokens // 2, claim.least_output))
            continue
        except BeamtreeError as error:
            if error.kind != RESERVATION_LOST:
                raise
            continue  # from the start, since it must not keep a provider's permit while it waits for room
        reply = reply.model_copy(update={"usage": reply.usage + call.cut.usage}) if call.cut else reply
        call.cut, cap = None, reservation.claim.output_tokens
        if reply.stop != "length":
            return reply
        if cap < wanted:
            call.cut = reply
            why = f"the budget left room for only {cap} tokens of the answer; raise it"
            raise BeamtreeError("budget_exceeded", why)
        if not (chooses_cap and (higher := caller.services.providers.raise_output_cap(reply.model, cap))):
            return reply
        claim, wanted, call.cut = replace(claim, output_tokens=higher, least_output=cap + 1), higher, reply
        if call.is_answer:
            await caller.publish("reset", reason="truncated")


class _Reservations:
    """The reservations of one request, one in each budget."""

    def __init__(self, caller: Caller, claim: Claim) -> None:
        self.claim = claim
        self._caller = caller
        self._held: list[Reservation] = []

    async def spend_on(self, call: ModelCall, next: NextModel) -> Reply:
        spent = Spend()
        call.before_send, call.after_refusal, call.before_retry = self._charge, self._refund, self._renew
        try:
            await self._take()
            if self._caller.budgets.cap_output:
                call.request = call.request.model_copy(update={"max_output_tokens": self.claim.output_tokens})
            reply = await next(self._caller, call)
            spent = Spend(1, reply.usage.tokens, reply.usage.cost)
            return reply
        except BaseException:
            if call.in_flight:
                spent = self._estimate(call.chars)
                if self._caller.services.replicas.shared and self._caller.process.store.lost:
                    spent = max(spent, self.claim.if_lost)  # during a pause, the whole answer may have come
            raise
        finally:
            self._settle(spent)

    async def _take(self) -> None:
        """It may lower the claim."""
        with self._caller.waiting("budget", "calls in flight to settle their share of the budget"):
            for reserve in self._caller.budgets.reservers(self._caller.kept_back(), self._caller.process.store):
                self._held.append(reservation := await reserve(self.claim))
                self.claim = reservation.claim

    async def _charge(self) -> None:
        for reservation in self._held:
            await reservation.charge()

    def _refund(self) -> None:
        for reservation in self._held:
            reservation.refund()

    async def _renew(self, chars: int) -> None:
        """Pay for an attempt that broke off after so much text, and reserve the next, whose cap is fixed by now."""
        self._settle(self._estimate(chars)._replace(steps=0))
        self.claim = replace(self.claim, least_output=self.claim.output_tokens)
        try:
            await self._take()
        except BeamtreeError as error:
            if error.kind == "budget_exceeded":
                raise _NoRoomToRetry(error.kind, error.message) from None
            raise

    def _estimate(self, chars: int) -> Spend:
        """No provider reports what an unfinished request used, yet it is billed."""
        return replace(self.claim, output_tokens=min(self.claim.output_tokens, chars // _CHARS_PER_TOKEN)).most

    def _settle(self, spent: Spend) -> None:
        while self._held:
            self._held.pop().settle(spent)


def _claim_for(caller: Caller, call: ModelCall) -> Claim:
    """Priced for the dearest model that the call could fall back to."""
    models, request = {name: caller.services.providers.model_settings(name) for name in call.models}, call.request
    if any(limit.cost < math.inf for limit in caller.budgets.limits()):
        for name, model in models.items():
            if not {"input_price", "output_price"} & model.model_fields_set:
                raise UsageError("no_price", f"a cost limit is set, but {name} has no price; give it one in the config")
    cap = request.max_output_tokens or caller.services.providers.output_cap(call.models[0])
    return Claim(
        input_tokens=estimate_tokens(request),
        output_tokens=cap,
        least_output=min(cap, call.least_output or request.max_output_tokens or LEAST_OUTPUT),
        input_price=max(model.cost(Usage(input_tokens=1)) for model in models.values()),
        output_price=max(model.cost(Usage(output_tokens=1)) for model in models.values()),
    )
