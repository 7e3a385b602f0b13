"""The actor of a durable process. Its program runs in a task, so its mailbox is served whatever the program does."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from actors import Actor, ActorDied, Deadlock
from actors.lowlevel import current, process_of, refuse_held_cycle
from runtime._attachment import Attachment, blob_name
from runtime.durable._context import ProcessContext
from runtime.durable._entries import InboxRead, Received
from runtime.durable._process import Process
from runtime.durable._run import Run
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Delivered, Keep, Write
from supervisors import Backoff

_RECHECK = Backoff(1.0, 60.0, jitter=0)  # between checks of whether code that waits for the sender can still make room


@dataclass(slots=True)
class Letter:
    """A message with the state of its delivery.

    Attributes:
        id: One id is delivered once.
        waits: Its sender waits for room in a full mailbox, and is not refused.
        withdrawn: Its sender has stopped waiting, so it must not be accepted.
        forwarded: It has been sent to another replica.
        readers: How many processes got it.
        committed: Set once it is accepted. Should the actor die, this tells its sender whether to send it again.
        attachments: With their bytes, where the message has references.
    """

    message: Received
    id: str | None = None
    waits: bool = True
    withdrawn: bool = False
    forwarded: bool = False
    readers: int = 1
    recheck: float = _RECHECK.initial
    committed: asyncio.Future[None] | None = None
    attachments: Sequence[Attachment] = ()

    def check_room(self, process: Process) -> None:
        """Raises "busy", or Deadlock if the sender would wait for ever."""
        if process.is_full and not self.waits:
            raise BeamtreeError("busy", f"{process.key} has {process.capacity} unread messages; wait for its next step")
        if process.is_full and process.actor:
            refuse_held_cycle(process.actor)

    async def send(self, run: Run[Any], process: Process, readers: Iterable[Process] = ()) -> bool:
        """Send it to a process, which may pass it on to `readers`. False, after a change in the run, to try again."""
        is_answer = self.message.question is not None or self._question(run, process) is not None
        for each in () if is_answer else (process, *readers):
            try:
                self.check_room(each)
            except Deadlock as deadlock:
                if len(set(deadlock.cycle)) == 1 or not each.may_yet_receive or _sends_back(each):
                    raise
                await run.changed.wait_at_most(self.recheck)
                self.recheck = _RECHECK.after(self.recheck)
                return False
        self.withdrawn, self.committed = False, None
        try:
            if is_answer:
                await self.commit_once(run, process, partial(self._answer, run, process))
            elif process.actor and process.actor.alive and not process.ended:
                with suppress(ActorDied):
                    await process.actor.ref.call(ProgramActor.deliver, self, timeout=None)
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
            if run.receipts:
                run.changed.notify()
        return self.committed is not None

    async def commit_once(self, run: Run[Any], process: Process, accept: Callable[[], Awaitable[list[Write]]]) -> None:
        """Commit what `accept` gives, with the receipt of its id; unless that id has been delivered."""
        if self.id is None:
            self.committed = run.commit(*writes, *self._blobs(run)) if (writes := await accept()) else None
            return
        receipt = (run.id if process is run.root else str(process.key), self.id)
        while receipt in run.receipts:  # an answer does not queue in the mailbox, so it may meet its own retry
            await run.changed.wait()
        run.receipts |= {receipt}
        try:
            if await run.environment.journal.delivered(run.session, *receipt):
                self.committed = run.commit()
            elif writes := await accept():
                self.committed = run.commit(*writes, *self._blobs(run), Delivered(run.id, run.session, *receipt))
        finally:
            run.receipts -= {receipt}
            run.changed.notify()

    def _blobs(self, run: Run[Any]) -> list[Keep]:
        return [Keep(run.id, blob_name(each), each.data) for each in self.attachments]

    def _question(self, run: Run[Any], process: Process) -> str | None:
        """The id of the oldest open question that this answers: of the process or, for the coordinator, of any."""
        for id, asker in run.questions.items():
            asked = asker.state.questions.get(id) if process in (asker, run.root) and not asker.ended else None
            about, wanted = asked and asked.question.about, self.message.question
            if about and about.kind == "question" and (id == wanted if wanted else about.topic == self.message.topic):
                return id
        return None

    async def _answer(self, run: Run[Any], process: Process) -> list[Write]:
        """The writes that deliver it as an answer. That takes no slot, so a full mailbox cannot lock it out."""
        if not run.ready:
            return []
        if (id := self._question(run, process)) is None:
            if self.message.question:
                why = f"run {run.id} does not ask {self.message.question!r:.80}; `show` tells how it stands"
                raise UsageError("not_waiting", why)
            return []
        asker = run.questions.pop(id)
        about = {"question": id, "topic": asker.state.questions[id].question.about.topic}
        asker.on_question_closed(id)
        return [asker.receive(self.message.model_copy(update=about | {"exact": bool(self.message.question)}))]


def _sends_back(reader: Process) -> bool:
    """Whether the reader waits to send, and somebody waits for room in the present sender's own mailbox."""
    sender = current.get()
    return bool(sender and sender.blocked and reader.activity and reader.activity.describe()["status"] == "sending")


class ProgramActor(Actor):
    """The actor that runs a process's program, `main`, and takes its messages.

    A BeamtreeError from `main` is the process's result. Any other exception is a crash.
    """

    context_class: type[ProcessContext[Any]] = ProcessContext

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
            self._process.fail(error)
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
            await letter.commit_once(run, process, partial(self._accept, letter))
        finally:
            process.arriving = False
            process.hold_unread()
        if letter.committed:
            if run.questions:
                letter.committed.add_done_callback(lambda _: run.flag_approvals())
            self.defer(asyncio.shield(letter.committed))

    async def _accept(self, letter: Letter) -> list[Write]:
        if letter.withdrawn:
            return []
        if self._process.ended == "parked" or self._process.store.lost:
            await asyncio.Future()  # this actor is about to end, and its caller will hear of that
        if not self._process.accepts_messages:
            raise UsageError("not_working", f"{self._process.key} can no longer read a message")
        return [self._process.receive(letter.message)]


class Coordinator(ProgramActor):
    """The actor of a run. It reads the run back, and passes each message on once all its readers have room."""

    async def init(self) -> None:
        if not (self._run.ready or self._process.ended):
            await self._run.load()
        await super().init()

    async def _accept(self, letter: Letter) -> list[Write]:
        run, root = self._run, self._process
        while run.ready and not letter.withdrawn:
            readers, kept = run.readers(letter.message.topic)
            if not (readers or kept):
                raise UsageError("not_working", f"run {run.id} has no agent that can still read a message")
            if (full := next((each for each in readers if each.is_full), None)) is None:
                entry, letter.readers = letter.message, len(readers) or 1
                writes: list[Write] = [each.receive(entry) for each in ([*readers, root] if kept else readers)]
                return [*writes, root.write(InboxRead())] if readers and kept else writes
            if not letter.waits:
                letter.check_room(full)
            await run.changed.wait()
        return []
