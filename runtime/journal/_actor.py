"""The supervised actor that owns the journal's connection."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import pykka

from actors import ActorDied, PykkaActor, threaded
from registry import Registry
from runtime._keys import system_key
from runtime.journal._batch import Answer, Batch
from runtime.journal._client import Client, Outbox
from runtime.journal._store import Store
from supervisors import ChildSpec

_SWEEP_SECONDS = 60.0
_RESTART_PAUSE = 0.01


class Writer(pykka.ThreadingActor):
    """Does all that blocks. The store outlives it, which is how a journal in memory survives a restart."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._step_is_queued = False

    def on_start(self) -> None:
        self._store.take_over()
        self.sweep()

    def run(self, batch: Batch) -> Answer:
        answer = self._store.run(batch)
        self._queue_step()
        return answer

    def sweep(self) -> None:
        self._store.retention.due = True
        self._queue_step()

    def on_receive(self, message: object) -> None:
        self._step_is_queued = False
        self._store.sweep()
        self._queue_step()

    def _queue_step(self) -> None:
        """Retention goes through the inbox a step at a time, so that batches get in between."""
        if self._store.retention.due and not self._step_is_queued:
            self._step_is_queued = True
            with suppress(pykka.ActorDeadError):
                self.actor_ref.tell("retention step")


_RUN = threaded(Writer.run)


class JournalActor(PykkaActor[Writer]):
    """The writer's place in the tree."""

    _pykka_class = Writer

    def __init__(self, store: Store, outbox: Outbox) -> None:
        super().__init__(store)
        self._store = store
        self._outbox = outbox

    async def init(self) -> None:
        await super().init()
        self.send_every(min(_SWEEP_SECONDS, self._store.retention.max_age), threaded(Writer.sweep))

    def describe(self) -> Mapping[str, object]:
        store, stuck = self._store, self._outbox.stuck
        trouble = stuck or store.trouble
        facts = {
            **super().describe(),
            "storage": store.db.name,
            "queued": len(self._outbox),
            "size": store.retention.size,
            "max_size": store.retention.max_size,
            "trouble": trouble and trouble.cause,
        }
        if stuck is not None:
            facts |= {"status": "waiting", "waiting_on": f"storage: {stuck.cause}"}
        return facts


class OwnedJournal(Client):
    """A journal whose connection is in this process."""

    def __init__(self, store: Store, registry: Registry) -> None:
        super().__init__(Outbox(self.run_batch))
        self._store = store
        self._actor = registry.via(system_key("journal"), JournalActor)
        self._closing = False

    def child_spec(self) -> ChildSpec[JournalActor]:
        return ChildSpec(JournalActor, self._actor.key, (self._store, self._outbox))

    async def run_batch(self, batch: Batch) -> Answer:
        """Answer a batch, such as one from a `relayed_journal`. Waits out a restart of the journal's actor."""
        while not self._closing:
            try:
                return await self._actor.call(_RUN, batch, timeout=None)
            except ActorDied:
                await asyncio.sleep(_RESTART_PAUSE)
        return await asyncio.to_thread(self._store.run, batch)

    async def _close(self) -> None:
        """The actor has stopped by now, so whatever is still queued goes to the store directly."""
        self._closing = True
        await self._outbox.close()
