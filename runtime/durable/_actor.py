"""The actor of a durable process. Its program runs in a task, so its mailbox is served whatever the program does."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actors import Actor, ActorDied
from actors.lowlevel import process_of, refuse_held_cycle
from runtime._values import Failure
from runtime.durable._context import Context
from runtime.durable._entries import InboxRead, Received
from runtime.durable._process import Halted, Process
from runtime.durable._run import Run
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Delivered, Write


@dataclass(slots=True)
class Letter:
    """A message on its way. Should the actor die, `committed` tells its sender whether to send it again."""

    text: str
    id: str | None = None
    waits: bool = True
    withdrawn: bool = False
    readers: int = 1
    committed: asyncio.Future[None] | None = None

    def check_room(self, process: Process) -> None:
        """Raises "busy", or Deadlock if the sender would wait for ever."""
        if process.is_full and not self.waits:
            raise BeamtreeError("busy", f"{process.key} has {process.capacity} unread messages; wait for its next step")
        if process.is_full and process.actor:
            refuse_held_cycle(process.actor)

    async def send(self, run: Run[Any], process: Process, readers: Iterable[Process] = ()) -> bool:
        """Send it to a process, which may pass it on to `readers`. False, after a change in the run, to try again."""
        for each in (process, *readers):
            self.check_room(each)
        self.withdrawn, self.committed = False, None
        try:
            if process.actor and process.actor.alive and not process.ended:
                with suppress(ActorDied):
                    await process.actor.ref.call(ProcessActor.deliver, self, timeout=None)
            elif not run.left:
                await run.changed.wait()
            if self.committed:
                await asyncio.shield(self.committed)
        except BeamtreeError as error:
            if error.kind != "fenced":
                raise
            self.committed = None
        finally:
            self.withdrawn = True
        return self.committed is not None


class ProcessActor(Actor):
    """A BeamtreeError from `main` is the process's result. Any other exception is a crash."""

    context_class: type[Context[Any]] = Context

    def __init__(self, run: Run[Any], process: Process) -> None:
        self._run = run
        self._process = process
        self._context = self.context_class(run, process, self.ref)
        process.actor = process_of(self.ref)

    async def main(self, context: Any) -> None:
        """The program. After a crash it runs again from the top. It ends by finishing its process."""
        raise NotImplementedError

    async def init(self) -> None:
        self._process.activity = self._context
        self._process.hold_unread()
        self._run.changed.notify()
        self.start_task(self._run_program())

    def describe(self) -> Mapping[str, object]:
        return self._context.describe()

    async def _run_program(self) -> None:
        context = self._context
        try:
            context.check_alive()
            await self.main(context)
        except BeamtreeError as error:
            context.check_alive()
            if error.kind in ("draining", "stopped") and self._run.environment.drain.begun:
                with context.waiting("draining", "the runtime to stop"):  # the next start takes the work up
                    await asyncio.Future()
            status = error.status if isinstance(error, Halted) else "failed"
            self._process.stop(status, Failure(kind=error.kind, message=error.message))
        except asyncio.CancelledError as error:
            if context.alive:  # not our own cancellation, but one that the program let out
                raise RuntimeError("something that the agent awaited was cancelled") from error
            raise

    async def deliver(self, letter: Letter) -> None:
        """Journal a message, and reply once that is durable. It keeps its slot until the program reads it."""
        process, run = self._process, self._run
        process.arriving = True
        process.hold_unread()
        try:
            self._check(letter)
            receipt = [] if letter.id is None else [Delivered(run.id, run.session, self._address(), letter.id)]
            if receipt and await run.environment.journal.delivered(run.session, self._address(), letter.id or ""):
                letter.committed = run.commit()
            elif writes := await self._accept(letter):
                letter.committed = run.commit(*writes, *receipt)
        finally:
            process.arriving = False
            process.hold_unread()
        if letter.committed:
            self.defer(asyncio.shield(letter.committed))

    def _check(self, letter: Letter) -> None:
        """Raise UsageError for a message that the program could not read."""

    def _address(self) -> str:
        return str(self._process.key)

    async def _accept(self, letter: Letter) -> list[Write]:
        if letter.withdrawn:
            return []
        if self._process.ended == "parked" or self._process.store.lost:
            await asyncio.Future()  # this actor is about to end, and its caller will hear of that
        if not self._process.accepts_messages:
            raise UsageError("not_working", f"{self._process.key} can no longer read a message")
        return [self._process.write(Received(text=letter.text))]


class Coordinator(ProcessActor):
    """The actor of a run. It reads the run back, and passes each message on once all its readers have room."""

    async def init(self) -> None:
        if not (self._run.ready or self._process.ended):
            await self._run.load()
        await super().init()

    def _address(self) -> str:
        return self._run.id

    async def _accept(self, letter: Letter) -> list[Write]:
        run, root = self._run, self._process
        while run.ready and not letter.withdrawn:
            readers, kept = run.readers()
            if not (readers or kept):
                raise UsageError("not_working", f"run {run.id} has no agent that can still read a message")
            if (full := next((each for each in readers if each.is_full), None)) is None:
                entry, letter.readers = Received(text=letter.text), len(readers) or 1
                writes: list[Write] = [each.write(entry) for each in ([*readers, root] if kept else readers)]
                for each in readers:
                    each.hold_unread()
                return [*writes, root.write(InboxRead())] if readers and kept else writes
            if not letter.waits:
                letter.check_room(full)
            await run.changed.wait()
        return []
