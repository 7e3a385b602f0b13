"""The way in to a runtime's durable actors: start or wake one, journal a message, and wait for its reply."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

from actors import CallTimeout
from registry import Key
from runtime._settings import suggest
from runtime._signals import Latch
from runtime.agents import check_name
from runtime.durable import Store
from runtime.durable_actors._actor import DurableActor
from runtime.durable_actors._records import ActorMessage, ActorReply, Delivery
from runtime.durable_actors._run import ActorRun, request_for
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Accept, Delivered, Rewind
from runtime.replicas import Elsewhere, new_name
from runtime.sessions import ACTOR_RUN, RunDirectory

_CHECK_FOR_A_CYCLE = 1.0  # seconds; actors other than the receiver may close one


@dataclass
class _PendingReply:
    """A reply, for as long as somebody waits for it."""

    reply: ActorReply | None = None
    arrived: Latch = field(default_factory=Latch)


@dataclass
class _WakeQueue:
    """The senders that wait to wake an actor. `elsewhere` is the last that one of them learnt of its owner."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    elsewhere: Elsewhere | None = None


class DurableActors:
    """The durable actors of one runtime. Use it on the runtime's loop."""

    def __init__(self, directory: RunDirectory, classes: Callable[[], Mapping[str, type[DurableActor[Any]]]]) -> None:
        self._replicas = directory.environment.replicas
        self._deliver_there = self._replicas.calls.expose("actor", self.deliver)
        self.directory = directory
        self._classes = classes
        self._journal = directory.environment.journal.fail_fast
        self._locks: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()
        self._waking: WeakValueDictionary[Key, _WakeQueue] = WeakValueDictionary()
        self._awaited: WeakValueDictionary[tuple[Key, bool, str], _PendingReply] = WeakValueDictionary()
        self._callers: dict[asyncio.Timeout, None] = {}  # in order, so that a stop is the same every time
        self._closed = False

    def new_run(self, id: str) -> ActorRun:
        return ActorRun(self.directory, self, id)

    def class_at(self, key: Key) -> type[DurableActor[Any]]:
        if not isinstance(key, Key):
            raise UsageError("bad_request", f"a durable actor's address is a Key, not {key!r:.80}")
        if (cls := (classes := self._classes()).get(key.role)) is None:
            remedy = suggest(key.role, classes) if classes else "name its class under `actors`"
            raise UsageError("unknown_actor", f"the config has no durable actor {key.role!r}; {remedy}")
        check_name("session", key.session)
        return cls

    async def request(self, key: Key, message: ActorMessage, timeout: float | None) -> ActorReply | None:
        """A caller's message. Raises CallTimeout or BeamtreeError."""
        try:
            async with asyncio.timeout(timeout) as caller:
                self._callers[caller] = None
                try:
                    return await self.send(Delivery(key, (message,)))
                finally:
                    del self._callers[caller]
        except TimeoutError:
            effect = "the message may yet be handled, and one with an id is safe to send again"
            if self._closed:
                raise BeamtreeError("stopped", f"the runtime stopped before {key} answered; {effect}") from None
            raise CallTimeout(f"{key} did not answer in {timeout:g} s; {effect}. `why` shows its wait") from None

    async def send(self, delivery: Delivery) -> ActorReply | None:
        """Take a delivery to the replica that has its session. Returns the reply, if it is a call's."""

        def forward(owner: str) -> Awaitable[ActorReply | None]:
            nonlocal delivery
            delivery = _with_receipt(delivery)  # the owner may be one that this replica has yet to hear of
            return self._deliver_there(owner, delivery)

        if self._replicas.others:  # its session may move before the reply
            delivery = _with_receipt(delivery)
        return await self._replicas.calls.at_owner(lambda: self.deliver(delivery), forward)

    def close(self) -> None:
        """Tell all who still wait."""
        self._closed = True
        for caller in self._callers:
            if not caller.expired():
                caller.reschedule(0)

    def forget(self, session: str) -> None:
        """Tell those who wait for the replies of its actors that none will come."""
        for name, awaited in list(self._awaited.items()):
            if name[0].session == session:
                awaited.arrived.set()
                del self._awaited[name]

    def answer(self, key: Key, stamp: str, message: ActorMessage, reply: ActorReply) -> None:
        if awaited := self._awaited.get(_name_of(key, stamp, message)):
            awaited.reply = reply
            awaited.arrived.set()

    async def deliver(self, delivery: Delivery) -> ActorReply | None:
        """Here. Raises Elsewhere, and does nothing, if another replica has the session or is about to."""
        key, message = delivery.to, delivery.messages[0]
        if key.role not in self._classes() and (able := self._replicas.successor({key.role})):
            owner = await self.directory.other_owner(key.session)
            self.directory.note_lacking(key.session, key.role)
            raise Elsewhere(key.session, owner or (None if key.session in self.directory.sessions else able))
        self.class_at(key)
        _wakes_when_due = self.directory.ending(ACTOR_RUN + str(key))
        # One at a time for each id or sender, so that each finds the receipt of the one before.
        async with self._lock(key, delivery.receipt or object()):
            while (awaited := await self._try_to_accept(delivery)) is None:
                pass
        if message.waits and not awaited.reply:
            await self._wait_for_reply(delivery, awaited)
            if not awaited.reply:
                raise BeamtreeError("forgotten", f"the session of {key} was forgotten, and this message with it")
        return awaited.reply if message.waits else None

    async def _wait_for_reply(self, delivery: Delivery, awaited: _PendingReply) -> None:
        """The actor may move to another replica meanwhile, and its reply is then only in the journal."""
        key, receipt, journal = delivery.to, delivery.receipt, self.directory.environment.journal

        async def read_reply() -> None:
            if receipt and (stored := await journal.reply(key.session, *receipt)):
                self.answer(key, "", delivery.messages[0], ActorReply.model_validate_json(stored))

        watches, run = self._replicas.watches, ACTOR_RUN + str(key)
        with watches.watching(run, lambda _: self.directory.in_background(read_reply()), every_commit=True):
            await awaited.arrived.wait()

    async def _try_to_accept(self, delivery: Delivery) -> _PendingReply | None:
        """None if the session's lease changed meanwhile. Nothing was done then."""
        key, first, receipt = delivery.to, delivery.messages[0], delivery.receipt
        store = await self._wake_in_order(key)
        awaited = self._expect(key, "", first) if first.id is not None else _PendingReply()
        known = receipt and await self._journal.reply(key.session, *receipt)
        if known is not None and not delivery.sender:
            awaited.reply = ActorReply.model_validate_json(known) if known else awaited.reply
            return awaited
        messages = delivery.messages
        if known and not (messages := messages[sum(stamp <= known for stamp in delivery.stamps) :]):
            return awaited
        async with self._lock(key, "room", bool(delivery.sender)):
            run = await self._run_with_room(delivery)
            if receipt and run.store is not store:
                return None
            if first.waits:
                run.actor.read()  # a caller hears at once of a state that cannot be read
            last = delivery.stamps[-1] if delivery.sender else None
            receipts = [Delivered(run.id, key.session, *receipt, last, lasting=bool(last))] if receipt else []
            stamp, committed = run.actor.accept(messages, *receipts)
        awaited = self._expect(key, stamp, first) if first.waits else awaited
        try:
            await asyncio.shield(committed)
        except BeamtreeError as error:
            if error.kind != "fenced":
                raise
            return None
        return awaited

    async def _wake_in_order(self, key: Key) -> Store:
        """Senders keep their order. Those that wait share one search for the owner, or each would wait for its own."""
        queue = self._waking.setdefault(key, _WakeQueue())
        known_before = queue.elsewhere
        async with queue.lock:
            if queue.elsewhere and queue.elsewhere is not known_before:
                raise Elsewhere(key.session, queue.elsewhere.replica)
            try:
                return (await self._ready_run(key)).store
            except Elsewhere as error:
                queue.elsewhere = Elsewhere(key.session, error.replica)  # a traceback would keep the queue alive
                raise

    async def _run_with_room(self, delivery: Delivery) -> ActorRun:
        while not (actor := (run := await self._ready_run(delivery.to)).actor).has_room(delivery):
            actor.senders += 1
            try:
                await run.changed.wait_at_most(_CHECK_FOR_A_CYCLE if delivery.sender else None)
            finally:
                actor.senders -= 1
        return run

    async def _ready_run(self, key: Key) -> ActorRun:
        """Its run, which is ready until the caller next waits."""
        directory, id = self.directory, ACTOR_RUN + str(key)
        while True:
            if directory.environment.drain.begun and not self._replicas.successor({key.role}):
                await directory.check_here(key.session)
                raise BeamtreeError("draining", "the runtime is stopping, and nothing was sent; try once it is back")
            if (run := cast("ActorRun | None", directory.runs.get(id))) is None:
                async with self._lock(key, "start"):
                    if id not in directory.runs:
                        await directory.act_on_session(key.session, partial(self._load_or_start, key, id))
            elif run.ready:
                return run
            else:
                await run.wait_for_change()

    async def _load_or_start(self, key: Key, id: str, store: Store) -> None:
        """Under the session's lease, so that only one runtime starts it."""
        directory, limits = self.directory, self.directory.configuration().settings.limits
        if not directory.make_room(most := limits.active_runs):
            raise BeamtreeError("busy", f"{most:,} runs are at work; try again soon, or raise limits.active_runs")
        record = await self._journal.run(id)
        if record is None and directory.parked + len(directory.waiting) >= (most := limits.waiting_runs):
            why = f"{most:,} runs and durable actors wait; have some end, or raise limits.waiting_runs"
            raise BeamtreeError("busy", why)
        try:
            if record is None:
                accept = Accept(id, key.session, request_for(key).to_json(), target=key.role)
                await asyncio.shield(store.commit(accept))
            elif record.finished_at is not None:
                await asyncio.shield(store.commit(Rewind(id)))
        except BeamtreeError as error:
            if error.kind not in ("unknown_run", "run_exists"):  # retention, or a caller that gave up, was just ahead
                raise
        else:
            directory.adopt(id, key.session)

    def _expect(self, key: Key, stamp: str, message: ActorMessage) -> _PendingReply:
        return self._awaited.setdefault(_name_of(key, stamp, message), _PendingReply())

    def _lock(self, *name: object) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())


def _name_of(key: Key, stamp: str, message: ActorMessage) -> tuple[Key, bool, str]:
    return key, message.id is None, stamp if message.id is None else message.id


def _with_receipt(delivery: Delivery) -> Delivery:
    """So that it is safe to deliver again, and its reply is stored."""
    if delivery.receipt:
        return delivery
    return replace(delivery, messages=(delivery.messages[0].model_copy(update={"id": new_name("m")}),))
