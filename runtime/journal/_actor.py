"""The supervised actor that owns the journal's connection."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from actors import Actor, ActorDied
from registry import Registry
from runtime._keys import system_key
from runtime.journal._batch import Answer, Batch
from runtime.journal._client import Client, Outbox
from runtime.journal._store import Store
from supervisors import ChildSpec

_SWEEP_SECONDS = 60.0
_RESTART_PAUSE = 0.01


class JournalActor(Actor):
    def __init__(self, store: Store, outbox: Outbox) -> None:
        self._store = store
        self._outbox = outbox

    async def init(self) -> None:
        self.exit_stack.push_async_callback(asyncio.to_thread, self._store.disconnect)
        self.send_every(min(_SWEEP_SECONDS, self._store.retention.max_age), JournalActor.sweep)
        self.send_after(0, JournalActor.sweep)

    async def run(self, batch: Batch) -> Answer:
        answer = await asyncio.to_thread(self._store.run, batch)
        if self._store.retention.due:
            self.send_after(0, JournalActor.sweep)
        return answer

    async def sweep(self) -> None:
        self._store.retention.due = True
        await asyncio.to_thread(self._store.sweep)
        if self._store.retention.due:
            self.send_after(0, JournalActor.sweep)

    def describe(self) -> Mapping[str, object]:
        store = self._store
        return {"queued": len(self._outbox), "size": store.retention.size, "trouble": store.trouble}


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
                return await self._actor.call(JournalActor.run, batch, timeout=None)
            except ActorDied:
                await asyncio.sleep(_RESTART_PAUSE)
        return await asyncio.to_thread(self._store.run, batch)

    async def _close(self) -> None:
        self._closing = True
        await self._outbox.close()
