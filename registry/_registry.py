"""The registry: unique keys, and ways to find, reach and inspect those who hold them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any, TypeVar, TypeVarTuple

from actors import NOPROC, Actor, ActorDied, DeadLetter, Reason, Ref, Refusal
from actors.lowlevel import Node, Process, actor_class, current, deliver, process_of
from registry._groups import Groups
from registry._inspection import Inspection, inspect
from registry._key import Key
from registry._snapshots import (
    UNNAMED,
    Snapshot,
    key_of,
    label_of,
    running_process,
    stack_of,
    take_snapshot,
    unnamed_processes,
)
from registry._table import Table
from registry._via import Via
from registry._watching import Crash, Handled, Usage, crash_of, measure, trace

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
    """Watches an actor, to free a further key of its at its end."""

    table: Table
    key: Key
    process: Process

    def notify(self, reason: Reason) -> None:
        self.table.release(self.key, self.process)


@dataclass(frozen=True, slots=True)
class _Value:
    """Watches an actor, to drop the value under its key at its end."""

    table: Table
    key: Key
    process: Process

    def notify(self, reason: Reason) -> None:
        if self.table.get(self.key) is self.process:
            self.table.values.pop(self.key, None)


class Registry:
    """The names of one tree of actors. Any answer may be stale by the next `await`."""

    def __init__(self) -> None:
        self._node = Node(self)
        self._table = Table()
        self._groups = Groups()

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

    def register(self, key: Key, ref: Ref[Any], value: object = None) -> None:
        """Give this incarnation a further key, until it ends. Raises KeyTaken or ActorDied."""
        if not ref.alive:
            raise ActorDied(ref.name, NOPROC)
        if key in self:
            raise KeyTaken(f"{key} is already registered")
        process = process_of(ref)
        self._table.put(key, process)
        if key != process.key:
            process.watch(_Alias(self._table, key, process))
        if value is not None:
            self.set_value(key, value)

    def unregister(self, key: Key, ref: Ref[Any]) -> None:
        """Free `key`, if `ref` holds it."""
        process = process_of(ref)
        self._table.release(key, process)
        process.unwatch(_Alias(self._table, key, process))
        process.unwatch(_Value(self._table, key, process))

    def value(self, key: Key) -> Any:
        """The value of a key whose holder is alive, or None."""
        return self._table.values.get(key) if self.lookup(key) else None

    def set_value(self, key: Key, value: object) -> None:
        """Give a key a value, until its present holder ends. Raises ActorDied if it has none."""
        holder = self._table.get(key)
        if holder is None or not holder.alive:
            raise ActorDied(str(key), NOPROC)
        self._table.values[key] = value
        holder.watch(_Value(self._table, key, holder))

    def join(self, group: Hashable, ref: Ref[Any], value: object = None) -> None:
        """Put this incarnation in a group, until it leaves or ends. Joining again only replaces its value."""
        if not isinstance(ref, Ref):
            raise TypeError(f"a group takes a Ref, such as self.ref or registry.lookup(key), not {ref!r}")
        if group is None:
            raise ValueError("a group's name can be anything hashable but None")
        if ref.alive:
            self._groups.join(group, process_of(ref), value)

    def leave(self, group: Hashable, ref: Ref[Any]) -> bool:
        """Returns whether it was a member."""
        return self._groups.leave(group, process_of(ref))

    def members(self, group: Hashable) -> dict[Ref[Any], Any]:
        """The living members in the order that they joined, each with its value."""
        return {process.ref: value for process, value in self._groups.members(group).items()}

    def groups(self) -> list[Hashable]:
        """The groups that have a member."""
        return self._groups.names()

    def broadcast(
        self,
        cls: type[A],
        handler: Callable[[A, *Ts], Awaitable[object]],
        /,
        *args: *Ts,
        session: str | None = None,
        role: str | None = None,
        group: Hashable = None,
    ) -> Delivery:
        """Cast, once each, to the actors of class `cls` in a session, role or group. It never waits for room."""
        delivered: list[Key] = []
        full: list[Key] = []
        down: list[Key] = []
        cls = actor_class(cls)
        if group is None:
            found = self._table.select(session, role)
        else:
            members = ((label_of(member), member) for member in self._groups.members(group))
            found = (each for each in members if _matches(each[0], session, role))
        holders = {holder: key for key, holder in found if issubclass(holder.cls, cls)}
        for holder, key in holders.items():
            (delivered if deliver(holder, (handler, args, None)) else full if holder.alive else down).append(key)
        return Delivery(tuple(delivered), tuple(full), tuple(down))

    def on_crash(self, listener: Callable[[Crash], object]) -> Callable[[], None]:
        """Have a plain function called, on the loop, with each crash report. Returns the function that ends this."""
        if not callable(listener) or iscoroutinefunction(listener):
            raise TypeError(f"a crash listener must be a plain function, not an async one, and not {listener!r}")
        node = self._node

        def hear(process: Process, action: str) -> None:
            listener(crash_of(process, action))

        def remove() -> None:
            node.crash_listeners = [each for each in node.crash_listeners if each is not hear]

        node.crash_listeners = [*node.crash_listeners, hear]
        return remove

    def trace(
        self, key: Key, *, count: int = 100, seconds: float = 60.0, values: bool = False
    ) -> AsyncGenerator[Handled, None]:
        """An actor's messages, each once it has been handled. Without `values`, only their types are shown.

        It begins with the iteration, and ends at `count`, at `seconds` or with that incarnation. Raises ActorDied.
        """
        if count < 1 or not seconds > 0:
            raise ValueError(f"a trace needs a count from 1 and more than 0 seconds, not {count!r} and {seconds!r}")
        process, _ = self._find(key)
        if process is None or not process.alive:
            raise ActorDied(str(key), NOPROC)
        return trace(process, count, seconds, values)

    # The rest needs no answer from any actor, and may be called from any thread, even while the loop is frozen.

    def snapshot(self, key: Key) -> Snapshot | None:
        """It also finds a dropped child, and an actor without a key by the stand-in that it is listed under."""
        process, status = self._find(key)
        return None if process is None else take_snapshot(key, process, status)

    def snapshots(
        self, *, session: str | None = None, role: str | None = None, unnamed: bool = False
    ) -> Iterator[Snapshot]:
        """One snapshot per key, each taken as it is asked for; then dropped children; then the zombies.

        With `unnamed`, actors and tasks without a key are listed too, under stand-ins: `_unnamed/Class/number`.
        """
        for key, holder in self._table.select(session, role):
            yield take_snapshot(key, holder, unnamed=unnamed)
        for process in unnamed_processes(self._node) if unnamed and session in (None, UNNAMED) else ():
            if _matches(key := label_of(process), session, role):
                yield take_snapshot(key, process)
        for key, (process, status) in self._table.down.copy().items():
            if (unnamed or status == "dropped") and _matches(key, session, role):
                yield take_snapshot(key, process, status, unnamed=unnamed)
        yield from (zombie for zombie in self.zombies() if _matches(zombie.key, session, role))

    def dropped(self) -> list[Snapshot]:
        """Children that ran out of restarts, and that their supervisors keep. `last_exit` is the cause."""
        down = self._table.down.copy().items()
        return [take_snapshot(key, each, status, unnamed=True) for key, (each, status) in down if status == "dropped"]

    def inspect(self, key: Key, *, values: bool = False) -> Inspection | None:
        """An actor's state, queued messages, links and monitors. Without `values`, only their types are shown."""
        process, status = self._find(key, zombies=True)
        return None if process is None else inspect(take_snapshot(key, process, status, unnamed=True), process, values)

    def measure(self) -> AbstractContextManager[Mapping[Key, Usage]]:
        """Measure every actor's CPU during a `with` block. The mapping is filled in when the block ends."""
        if self._node.thread is None:
            raise RuntimeError("there is nothing to measure until `supervise` has started a tree on this registry")
        return measure(self._node)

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

    def stack(self, key: Key, *, only_cause: bool = False) -> list[str]:
        """Where the actor and its tasks are, a line per frame, outermost first.

        With `only_cause`, tasks that hold up neither its handler nor its oldest deferred reply are left out.
        """
        process, _ = self._find(key, zombies=True)
        return [] if process is None else stack_of(process, only_cause)

    def _find(self, key: Key, *, zombies: bool = False) -> tuple[Process | None, str | None]:
        """Who is listed under `key`, and its status if the process cannot tell that."""
        if (holder := self._table.get(key)) is not None:
            return holder, None
        if (down := self._table.down.get(key)) is not None:
            return down
        for process in unnamed_processes(self._node) if key.session == UNNAMED else ():
            if process.cls.__name__ == key.role and process.number == key.index:
                return process, None
        return next((each for each in list(self._node.zombies) if zombies and label_of(each) == key), None), "zombie"


def _matches(key: Key, session: str | None, role: str | None) -> bool:
    return session in (None, key.session) and role in (None, key.role)
