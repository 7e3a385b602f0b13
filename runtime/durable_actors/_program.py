"""The actor at a durable actor's key, and its program: handle the first message of the mailbox, again and again."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping
from typing import Any

from actors import Refusal
from runtime._recorded import Raised
from runtime.agents import AgentContext
from runtime.durable import ProgramActor, is_final, leaves
from runtime.durable_actors._actor import DurableActor
from runtime.durable_actors._handlers import fitting_handler
from runtime.durable_actors._outbox import OutboxSender
from runtime.durable_actors._process import CHANGE, ActorProcess
from runtime.durable_actors._records import ActorMessage, ActorReply
from runtime.errors import BeamtreeError
from runtime.tools import explain
from runtime.workflows import Context, run_code

_RETRY_AFTER = 60.0
_MOST_ENTRIES, _MOST_CHARS = 1000, 4_000_000  # that a run's history gains before it is renewed


class ActorContext(AgentContext):
    """The context of a durable actor's program."""

    process: ActorProcess

    async def wait_for_change(self, status: str, what: str, until: float | None = None) -> None:
        """Until the mailbox or the outbox changes, or that moment. The run may leave memory meanwhile."""
        with self.waiting(status, what), self.run.long_wait():
            await self.wait_until_woken(CHANGE, math.inf if until is None else until)

    def fail(self, error: BeamtreeError) -> None:
        """An actor outlives a message that fails, so the error is only its step's."""

    def describe(self) -> Mapping[str, object]:
        facts, records = dict(super().describe()), self.process.records
        message = next(iter(list(records.mailbox.values())), None)  # a copy, since this may be another thread
        outgoing = next(iter(list(records.outbox.values())), None)
        if facts["status"] == "idle":
            facts |= {"status": "sending", "waiting_on": f"room at {outgoing.to}"} if outgoing else {"waiting_on": None}
        return {
            **facts,
            "type": self.process.class_name,
            "handler": message and message.handler,
            "mailbox": len(records.mailbox),
            "timers": len(records.timers),
            "outbox": len(records.outbox),
            "dead_letters": len(records.dead_letters),
        }


class ActorProgram(ProgramActor):
    """One incarnation of a durable actor. It handles messages until its run must be renewed."""

    context_class = ActorContext
    _process: ActorProcess

    async def main(self, context: ActorContext) -> None:
        actor, records = self._process, self._process.records
        outbox = OutboxSender(context, actor, self.start_task)
        while not actor.must_renew:
            outbox.send_all()
            next_timer = actor.fire_timers()
            if not records.mailbox:
                await context.wait_for_change("idle", "a message", next_timer)
            elif actor.outbox_is_full:
                await context.wait_for_change("sending", f"room at {next(iter(records.outbox.values())).to}")
            elif problem := _problem_of(actor):
                actor.host.directory.note_lacking(actor.key.session)
                await context.wait_for_change("misconfigured", problem, context.now() + _RETRY_AFTER)
            else:
                stamp, message = next(iter(records.mailbox.items()))
                # A renewal forgets the steps, so it must not come in the middle of a message.
                if actor.has_old_settings and stamp not in (actor.history.steps or ()):
                    break
                await _handle(context, stamp, message)
                if stamp not in records.mailbox and _has_long_history(actor):
                    break
                await asyncio.sleep(0)
            context.check_alive()
        actor.end_for_renewal()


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


async def _handle(context: ActorContext, stamp: str, message: ActorMessage) -> None:
    """Raises BeamtreeError to give the message up, and anything else to crash and try it again."""
    process, tries = context.process, list[DurableActor[Any]]()
    if (accepted := process.accepting.pop(stamp, None)) and not accepted.done():
        with context.waiting("journal", "the journal"):  # no step may act on a message that could still be lost
            await asyncio.wait([accepted])
    async with context.work():
        process.keep_defaults()

    async def code(ctx: Context) -> ActorReply:
        tries[:] = [actor := process.instance(stamp, ctx)]  # an operator's decision makes it run again
        handler, arguments = fitting_handler(type(actor), message)
        value = await handler.function(actor, *arguments)
        needs_reply = message.waits or message.id is not None
        return handler.reply(value, context.limits.task_chars) if needs_reply else ActorReply(handler=handler.name)

    try:
        reply = await run_code(context, stamp, code)
    except Exception as error:
        if not is_final(error):
            raise
        first = leaves(error)[0]
        if isinstance(first, BeamtreeError) and _problem_of(process):  # a reload has taken its class away
            return
        if isinstance(first, BeamtreeError) or not isinstance(first, Refusal):
            raise first if isinstance(first, BeamtreeError) else BeamtreeError("step_failed", explain(first)) from None
        reply = ActorReply(handler=message.handler, refused=Raised.of(first))
    context.check_alive()
    process.complete(tries[0], reply)
