"""One lease on a session: its values, its commits, and the keys of its processes."""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from registry import Key
from runtime.durable._environment import Environment
from runtime.journal import OpenedSession, Put, Write

AWAKE_MARK = "suppressing/"  # the prefix under which format 1 marks the sessions to wake after a restart
_PARKED = "parked"

OnLost = Callable[[BaseException], None]


class Store:
    """A session's values in memory, and its writes under one lease.

    Memory changes as a commit is queued, so it may be ahead of the journal. That is safe because commits keep their
    order, and because one that is fenced ends the session.
    """

    def __init__(self, environment: Environment, opened: OpenedSession, on_lost: OnLost) -> None:
        self.environment = environment
        self.session = opened.lease.session
        self.lease = opened.lease
        self.values = opened.values
        self.was_empty = not (opened.values or opened.unfinished)
        self._on_lost: OnLost | None = on_lost
        # Parked runs keep their keys. To stay small, this has only how many there are, and each role's next index.
        parked: tuple[int, dict[str, int]] = json.loads(self.values[_PARKED]) if _PARKED in self.values else (0, {})
        self.parked, self._reserved = parked
        self.processes: dict[Key, object] = {}
        """The process at each key that is taken, or None until it exists."""
        self._lowest_free: defaultdict[str, int] = defaultdict(int)

    @property
    def lost(self) -> bool:
        return self._on_lost is None

    @property
    def keeps_awake(self) -> bool:
        """Whether it holds something that `dump` should show for a day after the session's last use."""
        return False

    def describe(self) -> Mapping[str, object]:
        return {}

    def commit(self, *writes: Write) -> asyncio.Future[None]:
        """Queue the writes now. Await the result only if what follows needs them to be durable."""
        committed = asyncio.ensure_future(self.environment.journal.commit(self.lease, *writes))
        committed.add_done_callback(self._check)
        return committed

    def put(self, name: str, value: str | None) -> Put:
        """Change a value, and return the write that stores it."""
        if value is None:
            self.values.pop(name, None)
        else:
            self.values[name] = value
        return Put(self.session, name, value)

    def mark_use(self) -> list[Put]:
        """The writes that have it woken after a restart, if it `keeps_awake`."""
        return [Put("", AWAKE_MARK + self.session, str(self.environment.clock.wall()))] if self.keeps_awake else []

    def lose(self, error: BaseException | None = None) -> None:
        """End its lease. If an error is the cause, the lease's holder is told."""
        on_lost, self._on_lost = self._on_lost, None
        if on_lost and error:
            on_lost(error)

    def _check(self, committed: asyncio.Future[None]) -> None:
        error = None if committed.cancelled() else committed.exception()
        if error and getattr(error, "kind", None) in ("fenced", "journal_closed"):
            self.lose(error)

    def take_key(self, role: str, wanted: int | None = None, *, resuming: bool = False) -> Key:
        """Reserve a free key. That is done at once, since the journal needs it before the actor exists."""
        floor = self._reserved.get(role, 0)
        key = Key(self.session, role, wanted) if wanted is not None and (resuming or wanted >= floor) else None
        while key is None or key in self.processes or key in self.environment.registry:
            key = Key(self.session, role, max(floor, self._lowest_free[role]))
            self._lowest_free[role] = key.index + 1
        self.processes[key] = None
        return key

    def free_key(self, key: Key) -> None:
        self.processes.pop(key, None)
        self._lowest_free[key.role] = min(self._lowest_free[key.role], key.index)

    def count_parked(self, change: int, keys: Iterable[Key] = ()) -> Put:
        self.parked = max(self.parked + change, 0)
        for key in keys:
            self._reserved[key.role] = max(self._reserved.get(key.role, 0), key.index + 1)
        if not self.parked:
            self._reserved.clear()
            self._lowest_free.clear()
        return self.put(_PARKED, json.dumps([self.parked, self._reserved]) if self.parked else None)
