"""The registry: unique keys, and ways to find, reach and inspect those who hold them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple

from actors import NOPROC, Actor, ActorDied, DeadLetter, Reason, Ref, Refusal
from actors.lowlevel import Node, Process, actor_class, current, deliver, process_of
from registry._key import Key
from registry._snapshots import Snapshot, key_of, label_of, running_process, stack_of, take_snapshot
from registry._table import Table
from registry._via import Via

A = TypeVar("A", bound=Actor)
Ts = TypeVarTuple("Ts")


class KeyTaken(Refusal):
    """Another actor holds the key, or is being restarted under it."""


@dataclass(frozen=True, slots=True)
class Delivery:
    """What became of a broadcast."""

    delivered: tuple[Key, ...]
    full: tuple[Key, ...]
    down: tuple[Key, ...]


@dataclass(frozen=True, slots=True)
class _Alias:
    table: Table
    key: Key
    process: Process

    def notify(self, reason: Reason) -> None:
        self.table.release(self.key, self.process)


class Registry:
    """The names of one tree of actors. Any answer may be stale by the next `await`."""

    def __init__(self) -> None:
        self._node = Node(self)
        self._table = Table()

    @classmethod
    def current(cls) -> Registry:
        """The registry of the actor whose code is running."""
        process = current.get()
        if process is None or not isinstance(process.node.registry, Registry):
            raise RuntimeError("Registry.current() works only inside an actor")
        return process.node.registry

    def __contains__(self, key: Key) -> bool:
        """Whether the key is taken, if only by an actor that is about to be restarted."""
        return self._table.get(key) is not None

    def lookup(self, key: Key) -> Ref[Any] | None:
        """The living holder of `key`."""
        holder = self._table.get(key)
        return holder.ref if holder is not None and holder.alive else None

    def via(self, key: Key, cls: type[A]) -> Via[A]:
        """An address that follows the key across restarts."""
        return Via(self._node, self._table, key, cls)

    def key_of(self, ref: Ref[Any]) -> Key | None:
        """The key that an actor was started under."""
        return key_of(process_of(ref))

    def select(self, *, session: str | None = None, role: str | None = None) -> dict[Key, Ref[Any]]:
        """The living actors of a session, of a role, or of both."""
        return {key: holder.ref for key, holder in self._table.select(session, role) if holder.alive}

    def next_index(self, session: str, role: str) -> int:
        """The lowest free index. It is not reserved: `start_child(..., free_index=True)` takes it atomically."""
        return self._table.next_index(session, role)

    def register(self, key: Key, ref: Ref[Any]) -> None:
        """Give this incarnation a further key, until it ends. Raises KeyTaken or ActorDied."""
        if not ref.alive:
            raise ActorDied(ref.name, NOPROC)
        if key in self:
            raise KeyTaken(f"{key} is already registered")
        process = process_of(ref)
        self._table.put(key, process)
        if key != process.key:
            process.watch(_Alias(self._table, key, process))

    def unregister(self, key: Key, ref: Ref[Any]) -> None:
        """Free `key`, if `ref` holds it."""
        process = process_of(ref)
        self._table.release(key, process)
        process.unwatch(_Alias(self._table, key, process))

    def broadcast(
        self,
        cls: type[A],
        handler: Callable[[A, *Ts], Awaitable[object]],
        /,
        *args: *Ts,
        session: str | None = None,
        role: str | None = None,
    ) -> Delivery:
        """Cast, once each, to the actors of class `cls` in a session or role. It never waits for a full mailbox."""
        delivered: list[Key] = []
        full: list[Key] = []
        down: list[Key] = []
        cls = actor_class(cls)
        holders = {holder: key for key, holder in self._table.select(session, role) if issubclass(holder.cls, cls)}
        for holder, key in holders.items():
            (delivered if deliver(holder, (handler, args, None)) else full if holder.alive else down).append(key)
        return Delivery(tuple(delivered), tuple(full), tuple(down))

    # The rest needs no answer from any actor, and may be called from any thread, even while the loop is frozen.

    def snapshot(self, key: Key) -> Snapshot | None:
        holder = self._table.get(key)
        return None if holder is None else take_snapshot(key, holder)

    def snapshots(self, *, session: str | None = None, role: str | None = None) -> Iterator[Snapshot]:
        """One snapshot per key, each taken as it is asked for; then the zombies, whose keys may be in use again."""
        for key, holder in self._table.select(session, role):
            yield take_snapshot(key, holder)
        for zombie in self.zombies():
            if session in (None, zombie.key.session) and role in (None, zombie.key.role):
                yield zombie

    def zombies(self) -> list[Snapshot]:
        """Dead actors whose code is still running, because it swallowed its cancellation."""
        return [take_snapshot(label_of(zombie), zombie, "zombie") for zombie in list(self._node.zombies)]

    def dead_letters(self) -> list[DeadLetter]:
        """The latest casts that were not handled, oldest first."""
        return list(self._node.dead_letters)

    def running(self) -> Snapshot | None:
        """The actor whose code has the loop right now. If the loop is frozen, this is who froze it."""
        process = running_process(self._node)
        return None if process is None else take_snapshot(label_of(process), process)

    def stack(self, key: Key) -> list[str]:
        """Where the actor and its tasks are, a line per frame, outermost first."""
        holder = self._table.get(key) or next((each for each in list(self._node.zombies) if each.key == key), None)
        return [] if holder is None else stack_of(holder)
