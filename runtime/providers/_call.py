"""One model call, from the first ticket to a whole reply: retries, fallbacks and the deadline.

It runs in the caller's task. So cancelling the caller closes its stream, and a dispatcher's crash does not touch it.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from actors.lowlevel import log
from runtime._call_ids import call_ids, with_unique_ids
from runtime.errors import BeamtreeError
from runtime.model import Reply, Request, Usage
from runtime.providers._admission import Admission, Denial, Permit, Ticket, TicketOutcome
from runtime.providers._attempt import Attempt, CallObserver
from runtime.providers._route import Route
from runtime.providers._tokens import estimate_tokens
from runtime.providers._verbatim import VerbatimReply
from runtime.providers._wire import Fault, MessagesRefused
from supervisors import Backoff

BACKOFF = Backoff(0.25, 8.0, jitter=0.5)
_LONGEST_TURN = 8.0  # seconds of waiting for one closed provider before trying the next again
_RETRIES_IN_PLACE = 2  # a request that fails every time must not be each probe, or the first after each pause
_USUAL_OUTPUT_TOKENS = 500
_CANCELLED = TicketOutcome("cancelled")
_NOT_THE_REQUESTS_FAULT = ("out_of_money", "server_error", "unreachable", "local_setup", "missing_key")


class RoutedCall:
    """One model call, which tries its routes in order until one gives a whole reply."""

    def __init__(
        self,
        admission: Admission,
        routes: Sequence[Route],
        request: Request,
        session: str,
        layer: int,
        observer: CallObserver | None,
        before_send: Callable[[], Awaitable[None]] | None,
        account: str | None = None,
        load: Callable[[Request], Awaitable[Request]] | None = None,
    ) -> None:
        self._account = account
        self._admission = admission
        self._routes = routes
        self._request = request
        self._session = session
        self._layer = layer
        self._observer = observer
        self._before_send = before_send
        self._load = load
        self._input_tokens = estimate_tokens(request)
        self._now = asyncio.get_running_loop().time
        self._began = self._now()
        self._waiting_on = ("queue", routes[0])
        self._last_fault = ""
        self._discarded: Usage | None = None  # of the replies that were cut, and asked for again

    async def run(self, timeout: float | None) -> Reply:
        try:
            async with asyncio.timeout(timeout) as self._deadline:
                return await self._try_routes()
        except TimeoutError:
            if not self._deadline.expired():
                raise
        what, route = self._waiting_on
        kind = what if what in ("rate_limited", "circuit_open", "unreachable") else "timed_out"
        cause = f"; the last fault: {self._last_fault}" if self._last_fault else ""
        raise BeamtreeError(kind, f"{route.name}: no reply within {timeout:g} s (waiting on: {what}){cause}")

    async def _try_routes(self) -> Reply:
        """Go down the list without waiting. If all are closed, wait for each in turn, longer each time round."""
        routes, patience = list(self._routes), 0.0
        denials: dict[Route, Denial] = {}
        while True:
            for route in list(routes):
                result = await self._try(route, patience if len(routes) > 1 else None)
                if isinstance(result, Reply):
                    return result
                denials[route] = result
                if result.final:
                    routes.remove(route)
                if not routes:
                    causes = "; then ".join(f"{each.name}: {denial.message}" for each, denial in denials.items())
                    raise self._error(route, result.kind, causes)
            if patience:  # a long pause is denied at once, however patient we are
                self._waiting(routes[0], denials[routes[0]].kind)
                await asyncio.sleep(patience / _LONGEST_TURN)
            patience = min(2 * patience or 1.0, _LONGEST_TURN)

    async def _try(self, route: Route, patience: float | None) -> Reply | Denial:
        """Retry one model until it answers or should be left. `patience` is None if there is no other."""
        if why := route.refuses_attachments(self._request):
            return Denial("attachment_refused", why, final=True)
        while True:
            if not route.provider.ready and (denial := await self._prepare(route)):
                return denial
            request, cap = self._request, route.cap(self._request)
            if route.cut and cap and cap <= route.cut_at:  # there turned out to be no more room
                if self._observer and route.cut.message.text:
                    await self._observer.text(route.cut.message.text)
                return self._counted(route.cut.model_copy(update={"usage": Usage()}))
            if cap != request.max_output_tokens:
                request = request.model_copy(update={"max_output_tokens": cap})
            try:
                key = await keys.key_of(self._account) if (keys := route.provider.account_keys) else None
            except Fault as error:
                return Denial(error.kind, error.message, final=True)
            ticket, outcome = self._ticket(route, patience, key.id if key else ""), _CANCELLED
            route.backoff, fault = 0.0, None
            try:
                permit = await self._admission.acquire(ticket, partial(self._waiting, route))
                if isinstance(permit, Denial):
                    return Denial(permit.kind, permit.message, permit.final or patience is None)
                if self._load:
                    request = await self._load(request)
                if self._before_send:
                    await self._before_send()
                if route.provider.account_keys is not keys:  # a reload may have changed its key, or where that goes
                    continue
                self._waiting(route, "model")
                attempt = Attempt(route.provider.settings, self._observer, partial(self._admission.observe, ticket))
                reply = await attempt.run(route.provider.sender(key), route.model, route.name, request)
                outcome = TicketOutcome("ok", "", None, reply.usage.input_tokens, reply.usage.output_tokens)
            except Fault as error:
                fault = error.with_traceback(None)  # its frames hold the request's body, and the call may wait long
                read = ticket.input_tokens * attempt.spoke
                outcome = TicketOutcome(fault.kind, fault.message, fault.retry_after, read, down=fault.down)
            finally:
                self._admission.settle(ticket, outcome)
            if fault is None:
                reply = _finished(reply, route, request)
                route.limits.longest_input = max(route.limits.longest_input, self._input_tokens)
                if not (reply.stop == "length" and cap and self._raise_cap(route, reply, cap)):
                    return self._counted(reply)
            if attempt.spoke and self._observer:
                await self._observer.reset(fault.kind if fault else "truncated")
            assert isinstance(permit, Permit)
            if (
                fault
                and not route.lower_cap(fault, self._request, cap)
                and (denial := self._recover(route, fault, permit))
            ):
                return denial

    def _raise_cap(self, route: Route, cut: Reply, cap: int) -> bool:
        """Whether to ask again with more room."""
        if route.room or not (route.chooses_cap(self._request) and route.limits.raise_cap(route.settings, cap)):
            return False
        route.cut, route.cut_at, self._discarded = cut, cap, self._counted(cut).usage
        return True

    def _counted(self, reply: Reply) -> Reply:
        return reply.model_copy(update={"usage": reply.usage + self._discarded}) if self._discarded else reply

    def _error(self, route: Route, kind: str, message: str) -> BeamtreeError:
        if kind != "bad_request" or not (blame := route.last_fault and route.last_fault.blame):
            return BeamtreeError(kind, message)
        return MessagesRefused(message, route.name, self._input_tokens > route.limits.longest_input, blame == "filter")

    def _recover(self, route: Route, fault: Fault, permit: Permit) -> Denial | None:
        """Decide on another attempt, or say why there is none."""
        settings, self._last_fault = route.provider.settings, fault.message
        route.faults, route.last_fault = route.faults + 1, fault
        log(
            logging.INFO,
            "provider.fault",
            model=route.name,
            kind=fault.kind,
            error=fault.message,
            session=self._session,
        )
        if not fault.retry:
            # A fallback that is set up wrongly must not fail a call that the first choice may yet serve.
            unfit = route is not self._routes[0] and fault.kind in ("bad_key", "bad_request")
            if unfit or fault.blame == "attachments" or fault.kind in _NOT_THE_REQUESTS_FAULT:
                return Denial(fault.kind, fault.message, final=True)
            raise self._error(route, fault.kind, f"{route.name}: {fault.message}")
        if fault.kind == "rate_limited":  # admission does the waiting
            route.refusals, route.refused_at = route.refusals + 1, min(route.refused_at, self._now())
            if route.refusals >= settings.max_attempts and self._now() >= route.refused_at + settings.max_wait:
                return Denial(fault.kind, f"{fault.message} (refused {route.refusals} times)", final=True)
            return None
        if permit.in_outage and fault.kind in ("server_error", "unreachable"):
            return None  # a probe is made for everybody's sake, so it is not one of this call's attempts
        route.failures, route.delay = route.failures + 1, BACKOFF.after(route.delay)
        if route.failures >= settings.max_attempts:
            return Denial(fault.kind, f"{fault.message} (attempts: {route.failures})", final=True)
        route.backoff = route.delay * (1 - BACKOFF.jitter * random.random())
        return None

    async def _prepare(self, route: Route) -> Denial | None:
        """Importing an SDK or downloading the local model happens once, and is not charged to the deadline."""
        self._waiting(route, "setup")
        began, deadline = self._now(), self._deadline.when()
        self._deadline.reschedule(None)
        try:
            while True:
                try:
                    await route.provider.prepare()
                    return None
                except Fault as fault:
                    route.failures, route.delay = route.failures + 1, BACKOFF.after(route.delay)
                    if not fault.retry or route.failures >= route.provider.settings.max_attempts:
                        return Denial(fault.kind, fault.message, final=True)
        finally:
            self._began += self._now() - began
            self._deadline.reschedule(deadline and deadline + self._now() - began)

    def _ticket(self, route: Route, patience: float | None, key: str) -> Ticket:
        now, deadline = self._now(), self._deadline.when()
        return Ticket(
            id=os.urandom(12).hex(),
            provider=route.provider.name,
            model=route.model,
            session=self._session,
            layer=self._layer,
            input_tokens=self._input_tokens,
            output_tokens=self._request.max_output_tokens or _USUAL_OUTPUT_TOKENS,
            age=now - self._began,
            patience=patience if patience is not None else math.inf if deadline is None else deadline - now,
            has_fallback=patience is not None,
            retry=0 < route.faults <= _RETRIES_IN_PLACE,
            backoff=route.backoff,
            account=self._account,
            key=key,
        )

    def _waiting(self, route: Route, what: str) -> None:
        self._waiting_on = (what, route)
        if self._observer:
            self._observer.waiting("circuit_open" if what == "unreachable" else what, route.provider.name)


def _finished(reply: Reply, route: Route, request: Request) -> Reply:
    changes: dict[str, object] = {} if reply.model == route.name else {"model": route.name}
    if cost := route.settings.cost(reply.usage):
        changes["usage"] = reply.usage.model_copy(update={"cost": reply.usage.cost + cost})
    if reply.message.tool_calls and not isinstance(reply, VerbatimReply):
        reply = with_unique_ids(reply, call_ids(request.messages))  # some servers send none, or always the same
    return reply.model_copy(update=changes) if changes else reply
