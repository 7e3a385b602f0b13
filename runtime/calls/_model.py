"""A model call, the link that publishes it, and the end of its chain."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from runtime.calls._caller import Caller
from runtime.durable import Entry, Halted, Wait
from runtime.errors import BeamtreeError
from runtime.events import Draft, Event
from runtime.journal import Write
from runtime.model import Reply, Request
from runtime.subsumption import SubsumptionLayer

_WAITS = {
    "setup": "set-up",
    "rate_limited": "a rate limit",
    "circuit_open": "an open circuit",
    "model": "the first token",
}
_HELD_BACK = ("draining", "suppressed")  # then the call is made later, or was never sent


@dataclass(slots=True)
class ModelCall:
    """One call, with all its retries.

    Attributes:
        is_answer: The reply is the caller's own words, not a summary, so its text is published and its tokens count.
        checks: Each may raise to refuse the call, just before each of its requests is sent.
        load: Gives the request's attachments their bytes, if it has any.
        before_send: Awaited when a request has its permit.
        after_refusal: Called when a request has failed with no text, and the call waits again.
        before_retry: Awaited after a request broke off in mid-text, with how many characters it had sent.
        writes: To be committed with the reply.
        cut: A reply that the output cap cut, to be committed if the call then fails.
        held: If it is a list, "model_finished" goes there, for whoever publishes the text.
        is_recorded: Its requests and their usage have entries of their own, as they do under middleware.
        is_from_history: Its messages follow from its caller's history, and so need no record of their own.
        id: What a middleware knows it by.
        event_id: In its events, if its caller may make several calls at once.
        least_output: How far a budget may lower the request's own output cap. By default it may not.
        within_work: It is part of work that a drain waits for, so a drain does not refuse it.
    """

    request: Request
    models: tuple[str, ...]
    layer: SubsumptionLayer
    is_answer: bool = True
    checks: list[Callable[[], None]] = field(default_factory=list)
    load: Callable[[Request], Awaitable[Request]] | None = None
    before_send: Callable[[], Awaitable[None]] | None = None
    after_refusal: Callable[[], None] | None = None
    before_retry: Callable[[int], Awaitable[None]] | None = None
    writes: list[Write | Entry] = field(default_factory=list)
    cut: Reply | None = None
    had_tokens: bool = False
    in_flight: bool = False
    chars: int = 0
    purpose: Literal["answer", "summary", "probe"] = "answer"
    held: list[Event] | None = None
    is_recorded: bool = False
    is_from_history: bool = False
    id: str = ""
    event_id: str | None = None
    least_output: int | None = None
    within_work: bool = False


NextModel = Callable[[Caller, ModelCall], Awaitable[Reply]]


async def model_events(caller: Caller, call: ModelCall, next: NextModel) -> Reply:
    which = {"call_id": call.event_id} if call.event_id else {}
    await caller.publish("model_started", models=list(call.models), **which)
    caller.begin_call(call)
    try:
        reply = await next(caller, call)
    except BeamtreeError as error:
        failure = {"kind": error.kind, "message": error.message}
        await caller.publish("model_finished", model=call.models[0], stop=None, usage=None, error=failure, **which)
        caller.end_call(call)
        if error.kind not in _HELD_BACK:
            await caller.record_failure(call, error)
        raise
    except BaseException as error:
        caller.abandon_call(call, error)
        raise
    caller.end_call(call)
    # No await from here to the commit: a kill in between would lose a reply that is paid for.
    usage = vars(reply.usage)
    finished = caller.event("model_finished", model=reply.model, stop=reply.stop, usage=usage, error=None, **which)
    if call.held is None:
        caller.services.bus.publish_nowait(finished)
    else:
        call.held.append(finished)
    return reply


async def send(caller: Caller, call: ModelCall) -> Reply:
    """Hand the call to the providers' dispatcher."""
    call.chars = 0
    try:
        with caller.waiting("calling", f"model {call.models[0]}") as wait:
            observer, session = _Observer(caller, call, wait), caller.run.session
            try:
                return await caller.services.providers.complete(
                    call.models,
                    call.request,
                    session=session,
                    account=caller.account,
                    layer=call.layer,
                    observer=observer,
                    before_send=observer.before_send,
                    load=call.load,
                )
            finally:
                observer.close()
    except BeamtreeError as error:
        call.in_flight = False
        if error.kind == "timed_out":
            raise Halted("timed_out", error.message) from error
        raise


class _Observer:
    """Shows a call's waits in `dump`, publishes its text, and makes its checks before each request."""

    def __init__(self, caller: Caller, call: ModelCall, wait: Wait) -> None:
        self._caller = caller
        self._call = call
        self._wait = wait
        self._task = asyncio.current_task()
        self._draft = Draft(caller.process.state.length, call.models, [])
        if call.is_answer:
            caller.services.bus.progress.begin_draft(caller.run.id, caller.process.id, self._draft)

    def close(self) -> None:
        caller = self._caller
        caller.services.bus.progress.end_draft(caller.run.id, caller.process.id, self._draft)

    def _check_may_send(self) -> None:
        return self._caller.check_alive() if self._call.within_work else self._caller.check_may_work()

    async def before_send(self) -> None:
        self._check_may_send()
        self._wait.status, self._wait.what = "journal", "the journal"
        if self._call.before_send:
            await self._call.before_send()
        await self._caller.wait_confirmed()

    def waiting(self, what: str, provider: str) -> None:
        """A call may queue for long, so a drain waits for it only while its request is out."""
        call, wait, drain = self._call, self._wait, self._caller.services.drain
        if call.in_flight and what != "model" and call.after_refusal:
            call.after_refusal()
        call.in_flight = False
        if what == "model":
            for check in (self._check_may_send, *call.checks):
                check()
            drain.enter(self._task, self._caller.run.session)
            call.in_flight = True
        else:
            drain.leave(self._task)
        wait.provider = provider
        wait.status = {"model": "calling", "queue": "queued"}.get(what, what)
        wait.what = f"provider {provider}: {_WAITS.get(what, what)}"

    async def text(self, chunk: str) -> None:
        caller, wait = self._caller, self._wait
        caller.note_progress()
        self._call.chars += len(chunk)
        if wait.status != "streaming":
            wait.status, wait.what = "streaming", f"provider {wait.provider}: streaming"
        if self._call.is_answer:
            self._draft.chunks.append(chunk)
            if (bus := caller.services.bus).progress.followers:
                bus.progress.note(caller.run.id, "text")
            if bus.wants("text", caller.run.session, caller.run.id):
                await bus.publish(caller.event("text", text=chunk))

    async def reset(self, reason: str) -> None:
        caller, call = self._caller, self._call
        if call.is_answer:
            self._draft = Draft(self._draft.position, call.models, [], reason)
            caller.services.bus.progress.begin_draft(caller.run.id, caller.process.id, self._draft)
            await caller.publish("reset", reason=reason)
        if call.before_retry:
            chars, call.chars, call.in_flight = call.chars, 0, False
            self._wait.status, self._wait.what = "budget", "room in the budget for another attempt"
            await call.before_retry(chars)
