"""A durable actor as a durable process: each change to its records, as one commit."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Protocol

from pydantic import BaseModel

from actors.lowlevel import log
from registry import Key
from runtime._recorded import Raised
from runtime._values import Failure, FinalStatus, encodable
from runtime.agents import AgentProcess, History
from runtime.durable import MAILBOX, Noted
from runtime.durable_actors._actor import DurableActor, Effects
from runtime.durable_actors._records import (
    ActorMessage,
    ActorRecords,
    ActorReply,
    Delivery,
    NoteTable,
    Outgoing,
    StoredDeadLetter,
    StoredTimer,
    V,
    callers_of,
)
from runtime.durable_actors._state import read_state, write_state
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import ACCOUNT, Delivered, Push, Write
from runtime.sessions import ACTOR_RUN, DEAD_LETTERS, RunDirectory, TaskRun
from runtime.workflows import Context

RENEW = "renew"  # a note: no handler may begin until the run has been renewed
CHANGE = "#change"  # the wait of a program that is between two messages
MOST_TIMERS = 1000
_MOST_SENT = 10_000
_FULL_OUTBOX = 1000
_HEADROOM = 1000  # slots that only other actors' messages may take, so that callers are held back first
_DEAD_LETTERS_KEPT, _DEAD_LETTER_LIST_CHARS = 20, 200_000
_EARLY = 0.001

_serial = itertools.count()


class ActorHost(Protocol):
    """What an actor's process needs of `DurableActors`."""

    directory: RunDirectory

    async def send(self, delivery: Delivery) -> ActorReply | None: ...
    def class_at(self, key: Key) -> type[DurableActor[Any]]: ...
    def answer(self, key: Key, stamp: str, message: ActorMessage, reply: ActorReply) -> None: ...


class ActorProcess(AgentProcess):
    """A durable actor's process. The current message is the mailbox's first, and stays until its handler's commit.

    Attributes:
        senders: How many wait for room in its mailbox.
        last_commit: Once it is done, all that `records` held when it was queued is durable.
        written: The characters of the notes that it has written since it was read back.
    """

    run: TaskRun

    def __init__(self, run: TaskRun, key: Key, history: History, host: ActorHost, records: ActorRecords) -> None:
        super().__init__(run, run.store, key, history, None)
        self.host = host
        self.records = records
        self.senders = self.written = 0
        self.last_commit: asyncio.Future[None] | None = None
        self.accepting: dict[str, asyncio.Future[None]] = {}
        self._read: tuple[type, BaseModel] | None = None
        self._defaults_kept: type | None = None

    # Its class and its state

    def read(self) -> tuple[type[DurableActor[Any]], BaseModel]:
        """Raises BeamtreeError if the config lacks its class, or if that cannot read its state."""
        cls = self.host.class_at(self.key)
        if self._read is None or self._read[0] is not cls:
            self._read = cls, read_state(cls, self.records.state.get(""))
        return cls, self._read[1]

    @property
    def class_name(self) -> str:
        try:
            return self.host.class_at(self.key).__name__
        except UsageError:
            return "DurableActor"

    @property
    def is_code(self) -> bool:
        return True

    @property
    def has_old_settings(self) -> bool:
        """A reload has replaced the roles and limits that its run was read back with, or an account has its session."""
        run = self.run
        is_reloaded = run.configuration is not self.host.directory.configuration()
        return is_reloaded or run.settings.account != run.store.values.get(ACCOUNT)

    def keep_defaults(self) -> None:
        """A model's defaults, or a migration, may give a time or a new id, which a replay must find unchanged."""
        cls, state = self.read()
        if self._defaults_kept is not cls or not self.records.state:
            self._defaults_kept = cls
            with suppress(UsageError):  # the handler may yet shrink it, or end
                if (stored := write_state(cls, state, self.run.limits.task_chars)[0]) != self.records.state.get(""):
                    self._commit(self._put(self.records.state, "", stored))

    def instance(self, stamp: str, context: Context) -> DurableActor[Any]:
        """It takes the state, which must therefore be read again unless the handler commits."""
        (cls, state), self._read = self.read(), None
        actor = cls()
        actor.key, actor.state, actor.ctx = self.key, state, context
        actor._effects_ = Effects(stamp, self.run.limits.task_chars, self.host.class_at)
        return actor

    # The mailbox

    @property
    def capacity(self) -> int:
        try:
            return self.host.class_at(self.key).mailbox
        except UsageError:
            return MAILBOX

    @property
    def accepts_messages(self) -> bool:
        """Those of `Runtime.send`, which only a handler's `ctx.receive` can read."""
        return bool(self.records.mailbox) and not self.ended

    @property
    def has_senders(self) -> bool:
        return bool(self.senders) or super().has_senders

    @property
    def outbox_is_full(self) -> bool:
        """It handles no message until its outbox has room."""
        return len(self.records.outbox) >= _FULL_OUTBOX

    def has_room(self, delivery: Delivery) -> bool:
        if not delivery.sender:
            return len(self.records.mailbox) < self.capacity
        return len(self.records.mailbox) < self.capacity + _HEADROOM or self._is_blocked_by(delivery.sender)

    def _is_blocked_by(self, sender: str) -> bool:
        """Its outbox waits for that actor, or for one here that is blocked by it. Waiting for room would deadlock."""
        actors, seen = [self], {str(self.key)}
        for actor in actors:  # it grows as we go
            receivers = {each.to for each in actor.records.outbox.values()} - seen if actor.outbox_is_full else set()
            if sender in receivers:
                return True
            seen |= receivers
            runs = (self.host.directory.runs.get(ACTOR_RUN + to) for to in receivers)
            actors += filter(None, (getattr(run, "actor", None) for run in runs))
        return False

    def accept(self, messages: Iterable[ActorMessage], *also: Write) -> tuple[str, asyncio.Future[None]]:
        """Returns the stamp of the last, and the commit."""
        stamped = {self._stamp(): each for each in messages}
        committed = self._commit(*(self._put(self.records.mailbox, *each) for each in stamped.items()), *also)
        self.accepting |= dict.fromkeys(stamped, committed)
        return next(reversed(stamped)), committed

    def fire_timers(self) -> float | None:
        """Move those that are due into the mailbox. Returns when the next one is."""
        timers, now = self.records.timers, self.store.environment.clock.now() + _EARLY
        if due := sorted((name for name in timers if timers[name].due <= now), key=lambda name: timers[name].due):
            messages = [timers[name].message for name in due]
            self.accept(messages, *(self._put(timers, name, None) for name in due))
        return min((each.due for each in timers.values()), default=None)

    # The end of a message

    def complete(self, actor: DurableActor[Any], reply: ActorReply) -> None:
        """Commit all that a handler did. Raises UsageError, and changes nothing, if that cannot be stored."""
        records, effects = self.records, actor._effects_
        stored, state = (None, None) if effects.ends else write_state(type(actor), actor.state, effects.most_chars)
        timers = dict.fromkeys([*records.timers, *effects.timers]) if effects.ends else effects.timers
        self._check_counts(effects)
        writes = [] if stored == records.state.get("") else [self._put(records.state, "", stored)]
        self._read = None if state is None else (type(actor), state)
        for stamp, message in list(records.mailbox.items())[1:] if timers or effects.ends else ():
            if message.timer is not None and (effects.ends or message.timer in timers):
                writes.append(self._put(records.mailbox, stamp, None))
        now = self.store.environment.clock.now()
        for name, timer in timers.items():
            writes.append(self._put(records.timers, name, timer and StoredTimer(due=now + timer[0], message=timer[1])))
        for each in effects.sent:
            if each.to == str(self.key):
                writes.append(self._put(records.mailbox, self._stamp(), each.message))
            else:
                writes.append(self._put(records.outbox, self._stamp(), each))
        if reply.refused and not records.mailbox[effects.stamp].waits:
            name = reply.refused.classes[-1].partition(":")[2]
            writes += self._dead_letter(effects.stamp, f"refused ({name}: {reply.refused.text})")
        history = self.history
        # A renewal is what gives the next message its own budgets and its own count of crashes.
        if effects.ends or self.children or history.unread or history.crashes or history.interruptions:
            writes.append(self._renewal())
        self._finish_message(effects.stamp, reply, writes)

    def stop(self, status: FinalStatus, error: Failure) -> None:
        """Give up the current message, which becomes a dead letter. The actor goes on after a renewal."""
        if self.ended:
            return
        if self.records.mailbox and not self.must_renew:
            stamp, message = next(iter(self.records.mailbox.items()))
            why = f"{self.key} gave up a message to {message.handler}, and its state is as before: {error.message}"
            reply = ActorReply(handler=message.handler, refused=Raised.of(BeamtreeError("dead_letter", why)))
            log(logging.ERROR, "actor.dead_letter", key=str(self.key), handler=message.handler, cause=error.message)
            closed = [write for id in list(self.state.questions) for write in self.run.close_question(id)]
            self._finish_message(stamp, reply, [*closed, *self._dead_letter(stamp, error.message), self._renewal()])
        self.end_for_renewal()

    def end_for_renewal(self) -> None:
        """End this process, for its coordinator to renew the run."""
        if not self.ended:
            self.finish("completed", self.run.commit())

    @property
    def must_renew(self) -> bool:
        return RENEW in self.run.root.state.notes

    def sent(self, stamps: Iterable[str]) -> None:
        """Those messages of the outbox have been accepted."""
        self._commit(*(self._put(self.records.outbox, stamp, None) for stamp in stamps))

    def outgoing(self, to: str) -> Iterable[tuple[str, Outgoing]]:
        return ((stamp, each) for stamp, each in self.records.outbox.items() if each.to == to)

    def on_crash(self, restarting: bool) -> None:
        """It has the event of any user's actor, and not an agent's."""

    def _crashed(self, reason: str) -> None:
        if self.records.mailbox:  # else it would count against a message that is yet to come
            super()._crashed(reason)

    def _check_counts(self, effects: Effects) -> None:
        records = self.records
        added = sum(bool(timer) - (name in records.timers) for name, timer in effects.timers.items())
        if len(records.timers) + added > MOST_TIMERS:
            why = f"an actor has at most {MOST_TIMERS:,} timers; cancel some, or share them among more actors"
            raise UsageError("too_large", why)
        to_itself = sum(each.to == str(self.key) for each in effects.sent)
        if len(effects.sent) > _MOST_SENT or (to_itself > 1 and len(records.mailbox) + to_itself > _MOST_SENT):
            why = f"a handler may send {_MOST_SENT:,} messages, and fill its own mailbox to as many; send fewer at once"
            raise UsageError("too_large", why)

    def _finish_message(self, stamp: str, reply: ActorReply, writes: list[Write]) -> None:
        message, key, host = self.records.mailbox[stamp], self.key, self.host
        if message.id is not None:
            text = reply.model_dump_json(exclude_defaults=True)
            writes.append(Delivered(self.run.id, key.session, callers_of(key), message.id, text))

        def answer(committed: asyncio.Future[None]) -> None:
            if not (committed.cancelled() or committed.exception()):
                host.answer(key, stamp, message, reply)

        self._commit(self._put(self.records.mailbox, stamp, None), *writes).add_done_callback(answer)
        self.run.changed.notify()

    def _dead_letter(self, stamp: str, reason: str) -> list[Write]:
        """The actor keeps the message. The list of all actors' dead letters has no arguments, which may be private."""
        letters, message = self.records.dead_letters, self.records.mailbox[stamp]
        reason, at = encodable(reason[:1000]), self.store.environment.clock.now()
        writes = [self._put(letters, next(iter(letters)), None)] if len(letters) >= _DEAD_LETTERS_KEPT else []
        listed = json.dumps({"to": str(self.key), "handler": message.handler, "reason": reason, "at": at, "n": stamp})
        return [
            *writes,
            self._put(letters, stamp, StoredDeadLetter(message=message, reason=reason, at=at)),
            Push("", DEAD_LETTERS, listed, _DEAD_LETTER_LIST_CHARS, self.run.id, DEAD_LETTERS + stamp),
        ]

    def _renewal(self) -> Write:
        return self.run.root.write(Noted(name=RENEW, value="true"))

    def _put(self, table: NoteTable[V], name: str, value: V | None) -> Write:
        if value is None:
            table.pop(name, None)
        else:
            table[name] = value
        name, text = table.note(name)
        self.written += len(text)
        return self.run.root.write(Noted(name=name, value=text))

    def _commit(self, *writes: Write) -> asyncio.Future[None]:
        self.last_commit = self.run.commit(*writes)
        if self.activity:
            self.activity.wake(CHANGE)
        return self.last_commit

    def _stamp(self) -> str:
        """A session's epoch rises with each lease, whatever the clocks say."""
        return f"{self.store.lease.epoch:014x}-{next(_serial):010x}"
