"""A bounded mailbox. An idle one holds no queue at all."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import Any, Final, Literal, TypeAlias

from actors._exits import ActorDied, MailboxFull, Reason
from actors._node import Node
from actors._waiting import Wait

Overflow: TypeAlias = Literal["block", "drop_oldest", "drop_newest"]
Handler: TypeAlias = Callable[..., Awaitable[Any]]
# The last item says who is owed a reply: a caller, nobody (a cast), or SIGNAL.
Message: TypeAlias = tuple[Handler, tuple[Any, ...], Wait | Literal[False] | None]

SIGNAL: Final = False
DEFAULT_CAPACITY: Final = 1000
RESERVE_FACTOR: Final = 10


class Mailbox:
    """Messages and signals in one queue, in order of arrival.

    A signal takes no slot: `limit` is the capacity plus the signals that are queued. While any sender is blocked
    the queue is at its limit or over it, so a newcomer cannot overtake. An actor that keeps messages for later can
    `hold` their slots.
    """

    __slots__ = ("blocked", "capacity", "dropped", "held", "idle", "limit", "node", "overflow", "queue")

    def __init__(self, node: Node, capacity: int, overflow: Overflow) -> None:
        self.node = node
        self.capacity = self.limit = capacity
        self.overflow = overflow
        self.dropped = 0
        self.held: int | None = None
        self.queue: deque[Message] | None = None
        self.blocked: OrderedDict[Wait, Message] | None = None
        self.idle: Wait | None = None

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The slots that are taken. It is over the capacity while the reserve is in use."""
        size = max(0, len(self.queue or ()) - self.limit + self.capacity)
        if size <= self.capacity:
            return size
        # Or another thread is looking between the two updates that a signal makes.
        return sum(message[2] is not SIGNAL for message in list(self.queue or ())) + (self.held or 0)

    def offer(self, message: Message) -> bool:
        """Queue the message if there is room."""
        queue = self.queue
        if queue is None:
            if self.limit <= 0:
                return False
            queue = self.queue = deque()
            if self.idle is not None:
                self.idle.resolve()
        elif len(queue) >= self.limit:
            return False
        queue.append(message)
        return True

    def post(self, handler: Handler, *args: object) -> None:
        """Queue a signal, which always fits."""
        self.limit += 1
        self._append((handler, args, SIGNAL))

    def post_first(self, handler: Handler, *args: object) -> None:
        """Queue a signal ahead of everything but those with the same handler."""
        ahead = sum(1 for _ in takewhile(lambda queued: queued[0] is handler, self.queue or ()))
        self.post(handler, *args)
        assert self.queue is not None
        self.queue.insert(ahead, self.queue.pop())

    def use_reserve(self, message: Message) -> bool:
        """Queue, past the capacity, a cast that could never get room by waiting. False if even that is too much.

        Other senders then wait until the queue is under its capacity again. A mailbox that holds slots has no reserve.
        """
        reserve = max(DEFAULT_CAPACITY, RESERVE_FACTOR * self.capacity)
        if self.held is not None or len(self.queue or ()) >= self.limit + reserve:
            return False
        self._append(message)
        return True

    def _append(self, message: Message) -> None:
        if self.queue is None:
            self.queue = deque()
            if self.idle is not None:
                self.idle.resolve()
        self.queue.append(message)

    def hold(self, slots: int) -> None:
        """Say how many messages have left the queue and still take a slot.

        From the first call on, blocked senders get in only here, so every handler that takes a slot must call it.
        """
        self.limit += (self.held or 0) - slots
        self.held = slots
        while self.blocked is not None and len(self.queue or ()) < self.limit:
            self.admit()

    def shed(self, message: Message) -> bool:
        """Apply a dropping policy to a full mailbox. Returns whether `message` got in."""
        assert self.queue is not None
        victim = message
        if self.overflow == "drop_oldest":
            position = next(i for i, queued in enumerate(self.queue) if queued[2] is not SIGNAL)
            victim = self.queue[position]
            del self.queue[position]
            self.queue.append(message)
        self.dropped += 1
        handler, _, call = victim
        if call:
            call.fail(self.full())
        else:
            self.node.dead_letter(self.name, handler, "mailbox full")
        return victim is not message

    def full(self) -> MailboxFull:
        return MailboxFull(f"the mailbox of {self.name} is full ({self.capacity} messages)")

    def block(self, sender: Wait, message: Message) -> None:
        if self.blocked is None:
            self.blocked = OrderedDict()
        self.blocked[sender] = message

    def unblock(self, sender: Wait) -> None:
        if self.blocked is not None:
            self.blocked.pop(sender, None)

    def admit(self) -> None:
        """Give the slot that was just freed to the sender that has waited longest."""
        while self.blocked:
            sender, message = self.blocked.popitem(last=False)
            if not sender.finished:
                self._append(message)
                if message[2] is None:
                    sender.resolve()
                return
        self.blocked = None

    def bounce(self, reason: Reason) -> None:
        """Answer everything that will now never be handled."""
        messages = list(self.queue or ())
        for sender, message in (self.blocked or {}).items():
            if not sender.finished:
                messages.append(message)
                if message[2] is None:
                    sender.resolve()
        self.queue, self.blocked, self.limit = None, None, self.capacity - (self.held or 0)
        for handler, _, call in messages:
            if call:
                call.fail(ActorDied(self.name, reason))
            elif call is None:
                self.node.dead_letter(self.name, handler, f"exited ({reason})")
