"""Takes a message for a durable actor to the worker that has its session."""

from __future__ import annotations

import asyncio

from runtime.cluster._link import LinkClosed
from runtime.cluster._pool import Pool
from runtime.cluster._protocol import ToWorker
from runtime.durable_actors import Delivery, Reply
from runtime.errors import BeamtreeError

_PAUSE = 0.1
_NOT_SENT = ("session_elsewhere", "draining")
_IN_DOUBT = ("stopped", "journal_closed")


async def send_from_head(pool: Pool, delivery: Delivery) -> Reply | None:
    """If its worker is lost, one that takes effect only once is sent again, to the next."""
    session, journal = delivery.to.session, pool.tree.services.journal.fail_fast
    while not pool.tree.sessions.draining:
        peer = await pool.place(session, await journal.owner(session))
        try:
            return await peer.link.call(ToWorker.deliver_to_actor, delivery)
        except LinkClosed:
            in_doubt = True
        except BeamtreeError as error:
            if not ((in_doubt := error.kind in _IN_DOUBT) or error.kind in _NOT_SENT):
                raise
        if in_doubt and not delivery.receipt:
            effect = "the message may or may not take effect; one with an id would have been sent again"
            raise BeamtreeError("worker_lost", f"{peer.name} was lost, and {effect}")
        await asyncio.sleep(_PAUSE)
    raise BeamtreeError("draining", "the runtime is stopping; send the message again, with its id, once it is back")
