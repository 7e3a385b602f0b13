"""The supervised actor that owns the journal's connection."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import pykka

from actors import Actor, ActorDied, PykkaActor, threaded
from actors.lowlevel import log
from registry import Registry
from runtime._keys import system_key
from runtime.errors import BeamtreeError
from runtime.journal._batch import Answer, Batch
from runtime.journal._journal import Journal
from runtime.journal._notices import MAY_HAVE_MISSED, channels_of
from runtime.journal._outbox import Outbox
from runtime.journal._store import JournalStore
from supervisors import ChildSpec

T = TypeVar("T")

_SWEEP_SECONDS = 60.0
_VIRTUAL_SWEEP_SECONDS = 6 * 3600.0  # so that days pass quickly
_RESTART_PAUSE = 0.01


class Writer(pykka.ThreadingActor):
    """The thread that does all that blocks. The store outlives it, so a journal in memory survives a restart."""

    def __init__(self, store: JournalStore) -> None:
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

    def __init__(self, store: JournalStore, outbox: Outbox) -> None:
        super().__init__(store)
        self._store = store
        self._outbox = outbox

    async def init(self) -> None:
        await super().init()
        self.send_every(min(_SWEEP_SECONDS, self._store.retention.max_age), threaded(Writer.sweep))
        self.send_every(_SWEEP_SECONDS, JournalActor.finish_erasure)
        await self.finish_erasure()

    async def finish_erasure(self) -> None:
        if self._store.db.unscrubbed:
            self.start_task(asyncio.to_thread(_finish_erasure, self._store))

    async def run(self, batch: Batch) -> Answer:
        return await _RUN(self, batch)

    def describe(self) -> Mapping[str, object]:
        return {**super().describe(), **_describe(self._store, self._outbox)}


class LoopJournalActor(Actor):
    """The journal's actor for a runtime on virtual time, which does the writer's work on the event loop."""

    def __init__(self, store: JournalStore, outbox: Outbox) -> None:
        self._store = store
        self._outbox = outbox

    async def init(self) -> None:
        self._store.take_over()
        await self.sweep()
        self.send_every(min(_VIRTUAL_SWEEP_SECONDS, self._store.retention.max_age), LoopJournalActor.sweep)

    async def run(self, batch: Batch) -> Answer:
        answer = self._store.run(batch)
        self._finish_retention()
        return answer

    async def sweep(self) -> None:
        self._store.retention.due = True
        self._finish_retention()
        _finish_erasure(self._store)

    def describe(self) -> Mapping[str, object]:
        return _describe(self._store, self._outbox)

    def _finish_retention(self) -> None:
        while self._store.retention.due:
            self._store.sweep()


def _finish_erasure(store: JournalStore) -> None:
    """Of a `forget` that a crash cut short, or that could not scrub the files."""
    try:
        if not store.is_scrubbing:
            store.scrub()
    except BeamtreeError as error:
        log(logging.WARNING, "journal.not_scrubbed", cause=error.message)


def _describe(store: JournalStore, outbox: Outbox) -> dict[str, object]:
    stuck = outbox.stuck
    failure = stuck or store.failure
    facts: dict[str, object] = {
        "storage": store.db.name,
        "queued": len(outbox),
        "size": store.retention.size,
        "max_size": store.retention.max_size,
        "trouble": failure and failure.cause,
    }
    if stuck is not None:
        facts |= {"status": "waiting", "waiting_on": f"storage: {stuck.cause}"}
    return facts


async def run_blocking(work: Callable[[], T], *, threaded: bool) -> T:
    return await asyncio.to_thread(work) if threaded else work()


class OwnedJournal(Journal):
    """A journal whose connection is in this process."""

    def __init__(self, store: JournalStore, registry: Registry, *, threaded: bool) -> None:
        super().__init__(
            Outbox(self.run_batch), lambda name, hear: store.db.listen(channels_of(name), hear, MAY_HAVE_MISSED)
        )
        self._store = store
        self._threaded = threaded
        self._class: type[Any] = JournalActor if threaded else LoopJournalActor
        self._run: Callable[[Any, Batch], Awaitable[Answer]] = self._class.run
        self._actor = registry.via(system_key("journal"), self._class)
        self._closing = False
        self._scrubbing = asyncio.Lock()

    def child_spec(self) -> ChildSpec[Any]:
        return ChildSpec(self._class, self._actor.key, (self._store, self._outbox))

    async def run_batch(self, batch: Batch) -> Answer:
        """Answer a batch, such as one from a `relayed_journal`. Waits out a restart of the journal's actor."""
        while not self._closing:
            try:
                return await self._actor.call(self._run, batch, timeout=None)
            except ActorDied:
                await asyncio.sleep(_RESTART_PAUSE)
        return await run_blocking(partial(self._store.run, batch), threaded=self._threaded)

    async def scrub(self) -> None:
        async with self._scrubbing:  # so that callers do not each hold a thread; those that waited share one pass
            await run_blocking(self._store.scrub, threaded=self._threaded)

    async def _close(self) -> None:
        """The actor has stopped by now, so whatever is still queued goes to the store directly."""
        self._closing = True
        await self._outbox.close()
