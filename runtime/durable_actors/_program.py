"""The actor at a durable actor's key, and its program: handle the first message of the mailbox, again and again."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from actors import Refusal
from runtime._recorded import Raised
from runtime.agents import AgentContext
from runtime.durable import ProcessActor
from runtime.durable_actors._handlers import find_handler, first_problem
from runtime.durable_actors._outbox import empty_outbox
from runtime.durable_actors._process import CHANGE, ActorProcess
from runtime.durable_actors._records import Message, Reply
from runtime.errors import BeamtreeError, UsageError

_FULL_OUTBOX = 1000
_LOOK_AGAIN = 60.0
_MOST_ENTRIES, _MOST_CHARS = 1000, 4_000_000  # that a run's history gains before it is renewed


class ActorContext(AgentContext):
    process: ActorProcess

    async def wait_for_change(self, status: str, what: str, until: float | None = None) -> None:
        """Until the mailbox or the outbox changes, or that moment. The run may leave memory meanwhile."""
        timer = None if until is None else self.services.clock.call_at(until, lambda: self.wake(CHANGE))
        try:
            self.run._holder.note_question(self.run)
            self._asking[CHANGE] = woken = asyncio.get_running_loop().create_future()
            with self.waiting(status, what):
                await self.wait_for(woken, until)
        finally:
            if timer:
                timer.cancel()

    def describe(self) -> Mapping[str, object]:
        facts, records = dict(super().describe()), self.process.records
        if facts["status"] == "idle":
            facts["waiting_on"] = None
        if outgoing := next(iter(list(records.outbox.values())), None):
            facts |= {"status": "sending", "waiting_on": f"room at {outgoing.to}"} if not facts["waiting_on"] else {}
        message = next(iter(list(records.mailbox.values())), None)
        counts = {
            "timers": len(records.timers),
            "outbox": len(records.outbox),
            "dead_letters": len(records.dead_letters),
        }
        return {**facts, **counts, "handler": message and message.handler, "task": None}


class ActorProgram(ProcessActor):
    context_class = ActorContext
    _process: ActorProcess

    async def main(self, context: ActorContext) -> None:
        actor, records = self._process, self._process.records
        self.start_task(empty_outbox(context, actor))
        while not actor.must_renew:
            next_timer = actor.fire_timers()
            if not records.mailbox:
                await context.wait_for_change("idle", "a message", next_timer)
            elif len(records.outbox) >= _FULL_OUTBOX:
                await context.wait_for_change("sending", f"room at {next(iter(records.outbox.values())).to}")
            elif problem := _problem_of(actor):
                await context.wait_for_change("misconfigured", problem, context.now() + _LOOK_AGAIN)
            else:
                await _handle(context, *next(iter(records.mailbox.items())))
                if _has_long_history(actor):
                    break
                await asyncio.sleep(0)
            context.check_alive()
        actor.make_way()


def _problem_of(actor: ActorProcess) -> str | None:
    try:
        actor.read()
    except BeamtreeError as error:
        return error.message
    return None


def _has_long_history(actor: ActorProcess) -> bool:
    records = actor.records
    live = len(records.mailbox) + len(records.timers) + len(records.outbox)
    entries = actor.run.root.state.length + actor.history.length
    return entries > _MOST_ENTRIES + 2 * live or actor.written > _MOST_CHARS


async def _handle(context: ActorContext, stamp: str, message: Message) -> None:
    process = context.process
    if (accepted := process.accepting.pop(stamp, None)) and not accepted.done():
        with context.waiting("journal", "the journal"):  # no step may act on a message that could still be lost
            await asyncio.wait([accepted])
    async with context.work():
        actor = process.instance(stamp)
    try:
        handler = find_handler(type(actor), message.handler)
        arguments = handler.arguments(message)
    except (UsageError, TypeError, ValueError) as error:
        raise BeamtreeError("bad_message", f"it no longer fits its handler ({first_problem(error)})") from None

    async def run(ctx: Any) -> object:
        actor.ctx = ctx
        return await handler.function(actor, *arguments)

    value, refusal = None, None
    try:
        value = await run(None)
    except Refusal as error:
        if isinstance(error, BeamtreeError):  # the runtime's, and no answer of the handler's
            raise
        refusal = error
    context.check_alive()
    if refusal:
        process.complete(
            actor, Reply(handler=handler.name, refused=Raised.of(refusal)), f"{type(refusal).__name__}: {refusal}"
        )
    else:
        heard = message.waits or message.id is not None
        reply = handler.reply(value, context.limits.task_chars) if heard else Reply(handler=handler.name)
        process.complete(actor, reply, None)
