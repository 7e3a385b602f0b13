"""Who holds which key, indexed by session and by role."""

from __future__ import annotations

import heapq
from collections.abc import Awaitable, Callable, Iterator

from actors.lowlevel import Process, Wait
from registry._key import Key

_RESTART = "restart"

Waker = Callable[[Key], Awaitable[object]]


class _RoleHolders(dict[int, Process]):
    """The holders of one role in one session. Every free index below `scanned` is in `freed`."""

    __slots__ = ("freed", "scanned")

    def __init__(self) -> None:
        self.scanned = 0
        self.freed: list[int] = []

    def lowest_free(self) -> int:
        while self.freed and self.freed[0] in self:
            heapq.heappop(self.freed)
        if self.freed:
            return self.freed[0]
        while self.scanned in self:
            self.scanned += 1
        return self.scanned

    def free(self, index: int) -> None:
        del self[index]
        if index < self.scanned:
            heapq.heappush(self.freed, index)
            if len(self.freed) > self.scanned:  # It holds repeats; a fresh scan is cheaper than keeping them.
                self.scanned, self.freed = 0, []


class Table:
    """The holder of each key. A dead process stays for as long as its supervisor means to restart it."""

    def __init__(self) -> None:
        self._by_session: dict[str, dict[str, _RoleHolders]] = {}
        self._by_role: dict[str, dict[str, _RoleHolders]] = {}
        self._waiting: dict[Key, dict[Wait, None]] = {}
        self.values: dict[Key, object] = {}  # Each lasts as long as the incarnation that holds its key.
        self.down: dict[Key, tuple[Process, str]] = {}
        """Children that hold no key and have no task, yet are to be listed, each with its status."""
        self.wakers: dict[type, Waker] = {}
        """For classes whose actors may leave memory: what a `Via` awaits when nobody holds its key."""

    def get(self, key: Key) -> Process | None:
        try:
            roles = self._by_session.get(key.session)
        except AttributeError:  # Unlike a check, this costs a good key nothing.
            raise TypeError(f"a key is a Key(session, role, index), or Key.parse(text), not {key!r}") from None
        group = roles.get(key.role) if roles else None
        return group.get(key.index) if group else None

    def put(self, key: Key, process: Process) -> None:
        roles = self._by_session.setdefault(key.session, {})
        group = roles.get(key.role)
        if group is None:
            group = roles[key.role] = self._by_role.setdefault(key.role, {})[key.session] = _RoleHolders()
        group[key.index] = process
        self.announce(key)

    def release(self, key: Key, process: Process) -> None:
        """Free the key, if `process` is the one that holds it."""
        if self.get(key) is not process:
            return
        group = self._by_session[key.session][key.role]
        group.free(key.index)
        if self.values:
            self.values.pop(key, None)
        if not group:
            _prune(self._by_session, key.session, key.role)
            _prune(self._by_role, key.role, key.session)
        self.announce(key)

    def next_index(self, session: str, role: str) -> int:
        group = self._by_session.get(session, {}).get(role)
        return group.lowest_free() if group else 0

    def select(self, session: str | None, role: str | None) -> Iterator[tuple[Key, Process]]:
        """Safe from another thread: it walks copies, and copying a dict is atomic."""
        for session_name, role_name, group in self._groups(session, role):
            for index, process in group.copy().items():
                yield Key(session_name, role_name, index), process

    def _groups(self, session: str | None, role: str | None) -> Iterator[tuple[str, str, _RoleHolders]]:
        if session is None and role is not None:
            for name, group in self._by_role.get(role, {}).copy().items():
                yield name, role, group
        elif session is not None and role is not None:
            if found := self._by_session.get(session, {}).get(role):
                yield session, role, found
        else:
            for name in list(self._by_session) if session is None else [session]:
                for role_name, group in self._by_session.get(name, {}).copy().items():
                    yield name, role_name, group

    async def wait_for_change(self, key: Key, holder: Process, timeout: float | None) -> None:
        wait = Wait(holder, _RESTART)
        waiting = self._waiting.setdefault(key, {})
        waiting[wait] = None
        try:
            await wait.outcome(timeout)
        finally:
            del waiting[wait]
            if not waiting and self._waiting.get(key) is waiting:
                del self._waiting[key]

    def nudge(self, process: Process) -> None:
        """If `process` is waiting for a restart, have it look again: that wait may now be part of a cycle."""
        if process.waiting is not None and process.waiting.what is _RESTART:
            process.waiting.resolve()

    def announce(self, key: Key) -> None:
        """Wake those who wait on this key, in the order they came."""
        if self._waiting:
            for wait in self._waiting.pop(key, ()):
                wait.resolve()


def _prune(index: dict[str, dict[str, _RoleHolders]], outer: str, inner: str) -> None:
    del index[outer][inner]
    if not index[outer]:
        del index[outer]
