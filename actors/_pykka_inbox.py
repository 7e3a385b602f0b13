"""A bounded inbox for a pykka actor. `Queue(maxsize)` will not do: it blocks `stop()`, and strands late senders."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pykka import ActorDeadError
from pykka._envelope import Envelope
from pykka.messages import ProxyCall, ProxyGetAttr, ProxySetAttr, _ActorStop

from actors._node import handler_name
from actors._process import Process
from actors._ref import CALL_TIMEOUT


@dataclass(frozen=True, slots=True)
class KernelMessage:
    """A message from the kernel's mailbox, on its way to the thread."""

    method: Callable[..., object]
    args: tuple[object, ...]
    reply: asyncio.Future[Any]
    is_cast: bool


class Inbox:
    """A pykka actor's thread-safe queue. Every envelope is taken by `get` or answered here, however late it comes."""

    def __init__(self, process: Process) -> None:
        self.reader: int | None = None
        self.size = 0
        self._process = process
        self._queue: deque[tuple[Envelope[Any], bool]] = deque()  # With whether each takes a slot.
        self._closed = False
        lock = threading.Lock()
        self._has_mail = threading.Condition(lock)
        self._has_room = threading.Condition(lock)

    def put(self, envelope: Envelope[Any], /) -> None:
        """What pykka's refs and proxies call. Raises MailboxFull if no room comes, or the sender must not wait."""
        if isinstance(envelope.message, _ActorStop):
            return self.post(envelope)
        process = self._process
        with self._has_room:
            if process.overflow == "block":
                self._wait_for_room()
            elif self.size >= process.capacity and not self._make_room(envelope):
                return None
            return self._append(envelope, takes_slot=True)

    def post(self, envelope: Envelope[Any]) -> None:
        """Queue without taking a slot."""
        with self._has_mail:
            self._append(envelope, takes_slot=False)

    def get(self) -> Envelope[Any] | None:
        """The next envelope, or None once closed."""
        with self._has_mail:
            while not (self._queue or self._closed):
                self._has_mail.wait()
            if self._closed:
                return None
            envelope, took_slot = self._queue.popleft()
            if took_slot:
                self.size -= 1
                self._has_room.notify()
            return envelope

    def empty(self) -> bool:
        return not self._queue

    def qsize(self) -> int:
        return self.size

    def close(self) -> None:
        with self._has_mail:
            self._closed, self.size = True, 0
            while self._queue:
                self._bounce(self._queue.popleft()[0])
            self._has_mail.notify_all()
            self._has_room.notify_all()

    def reject(self, envelope: Envelope[Any], error: Exception, why: str) -> None:
        """Give `error` to whoever waits for a reply; if nobody does, record a dead letter."""
        if envelope.reply_to is not None:
            envelope.reply_to.set_exception((type(error), error, error.__traceback__))
        else:
            process = self._process
            self.on_loop(process.node.dead_letter, process.name, Label(envelope.message), why)

    def on_loop(self, callback: Callable[..., object], *args: object) -> None:
        node = self._process.node
        with suppress(RuntimeError):  # The thread has outlived the loop.
            node.loop.call_soon_threadsafe(callback, *args, context=node.context)

    def _append(self, envelope: Envelope[Any], *, takes_slot: bool) -> None:
        if self._closed:
            self._bounce(envelope)
        else:
            self._queue.append((envelope, takes_slot))
            self.size += takes_slot
            self._has_mail.notify()

    def _wait_for_room(self) -> None:
        process = self._process
        # The actor would wait for itself; the event loop would hold up every other actor.
        patience = 0 if threading.get_ident() in (self.reader, process.node.thread) else CALL_TIMEOUT
        if not self._has_room.wait_for(lambda: self.size < process.capacity, patience):
            raise process.full()

    def _make_room(self, newcomer: Envelope[Any]) -> bool:
        victim = newcomer
        if self._process.overflow == "drop_oldest":
            oldest = next(entry for entry in self._queue if entry[1])
            self._queue.remove(oldest)
            self.size -= 1
            victim = oldest[0]
        self.on_loop(self._count_drop)
        self.reject(victim, self._process.full(), "mailbox full")
        return victim is not newcomer

    def _count_drop(self) -> None:
        self._process.dropped += 1

    def _bounce(self, envelope: Envelope[Any]) -> None:
        message = envelope.message
        if isinstance(message, KernelMessage) and not message.is_cast:
            return  # The kernel answers its caller.
        if envelope.reply_to is not None or not isinstance(message, _ActorStop):
            self.reject(envelope, ActorDeadError(f"{self._process.name} ended before it got the message"), "exited")


class Label:
    """Stands for the handler of a pykka message in reports, and holds none of its arguments."""

    def __init__(self, message: object) -> None:
        if isinstance(message, ProxyCall | ProxyGetAttr | ProxySetAttr):
            self.__qualname__ = ".".join(message.attr_path)
        elif isinstance(message, KernelMessage):
            self.__qualname__ = handler_name(message.method)
        else:
            self.__qualname__ = "on_stop" if isinstance(message, _ActorStop) else "on_receive"
