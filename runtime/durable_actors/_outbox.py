"""Takes the messages that an actor's handlers have committed to the actors that they are for.

Each receiver records the last stamp that it has had from each sender. So sending again is safe, however much later.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import islice

from actors.lowlevel import log
from registry import Key
from runtime.agents import AgentContext
from runtime.durable_actors._process import ActorProcess
from runtime.durable_actors._records import Delivery
from runtime.errors import BeamtreeError
from supervisors import Backoff

_BATCH, _RECEIVERS_AT_ONCE = 100, 100
_BACKOFF = Backoff(0.1, 10.0, jitter=0)


class OutboxSender:
    """The sender of one actor's outbox. It has a task for each receiver, so one that is full delays no other."""

    def __init__(
        self, context: AgentContext, actor: ActorProcess, start_task: Callable[[Awaitable[None]], object]
    ) -> None:
        self._context, self._actor, self._start_task = context, actor, start_task
        self._busy: set[str] = set()

    def send_all(self) -> None:
        for each in self._actor.records.outbox.values():
            if len(self._busy) >= _RECEIVERS_AT_ONCE:
                break
            if each.to not in self._busy:
                self._busy.add(each.to)
                self._start_task(self._send_to(each.to))

    async def _send_to(self, to: str) -> None:
        actor = self._actor
        while batch := dict(islice(actor.outgoing(to), _BATCH)):
            if actor.last_commit:
                await asyncio.wait([actor.last_commit])
            messages = tuple(each.message for each in batch.values())
            await _deliver(self._context, actor, Delivery(Key.parse(to), messages, str(actor.key), tuple(batch)))
            self._context.check_alive()
            actor.sent(batch)
        self._busy.discard(to)
        self.send_all()


async def _deliver(context: AgentContext, actor: ActorProcess, delivery: Delivery) -> None:
    pause = _BACKOFF.initial
    while True:
        context.check_alive()  # else the commit that made these messages may have failed
        try:
            await actor.host.send(delivery)
            return
        except BeamtreeError as error:
            if pause == _BACKOFF.maximum:
                log(logging.WARNING, "actor.undelivered", key=delivery.sender, to=str(delivery.to), cause=error.message)
        await asyncio.sleep(pause)
        pause = _BACKOFF.after(pause)
