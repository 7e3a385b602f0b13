"""Takes the messages that an actor's handlers have committed to the actors that they are for.

Each receiver records the last stamp that it has had from each sender. So sending again is safe, however much later.
"""

from __future__ import annotations

import asyncio
import logging
from itertools import islice

from actors.lowlevel import log
from registry import Key
from runtime.agents import AgentContext
from runtime.durable_actors._process import ActorProcess
from runtime.durable_actors._records import Delivery
from runtime.errors import BeamtreeError

_BATCH, _RECEIVERS_AT_ONCE = 100, 100
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0


async def empty_outbox(context: AgentContext, actor: ActorProcess) -> None:
    """For as long as the actor runs. A receiver that is full or away holds up no other."""
    busy: set[str] = set()

    async def serve(to: str) -> None:
        while context.alive and (batch := dict(islice(actor.outgoing(to), _BATCH))):
            if actor.last_commit:
                await asyncio.wait([actor.last_commit])
            messages = tuple(each.message for each in batch.values())
            if await _deliver(context, actor, Delivery(Key.parse(to), messages, str(actor.key), tuple(batch))):
                actor.sent(batch)
        busy.discard(to)

    async with asyncio.TaskGroup() as group:
        while True:
            for each in actor.records.outbox.values():
                if len(busy) >= _RECEIVERS_AT_ONCE:
                    break
                if each.to not in busy:
                    busy.add(each.to)
                    group.create_task(serve(each.to))
            await actor.arrived.wait()


async def _deliver(context: AgentContext, actor: ActorProcess, delivery: Delivery) -> bool:
    """False if the sender has stopped meanwhile, so that its commit may have failed."""
    pause = _FIRST_PAUSE
    while context.alive:
        try:
            await actor.host.send(delivery)
            break
        except BeamtreeError as error:
            if pause == _LONGEST_PAUSE:
                log(logging.WARNING, "actor.undelivered", key=delivery.sender, to=str(delivery.to), cause=error.message)
        await asyncio.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
    return context.alive
