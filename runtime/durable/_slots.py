"""A bound on how many processes of a runtime do some costly work at once."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


class _Process(Protocol):
    @property
    def run(self) -> object: ...
    @property
    def blocked_by(self) -> Sequence[object]: ...


@dataclass(slots=True, eq=False)
class Slot:
    """One process's request for room. It is granted when fewer than `most` are held."""

    process: _Process
    most: int
    granted: asyncio.Future[None]


class Slots:
    """The slots of one runtime, granted in the order in which they were asked for.

    A holder that is blocked lends its slot to the others of its run, since it may be waiting for one of them.
    """

    def __init__(self) -> None:
        self._held: dict[Slot, None] = {}
        self._waiting: dict[Slot, None] = {}

    def ask(self, process: _Process, most: int) -> Slot:
        """Granted or not, the slot must be released."""
        slot = Slot(process, most, asyncio.get_running_loop().create_future())
        self._waiting[slot] = None
        self.review()
        return slot

    def release(self, slot: Slot) -> None:
        self._waiting.pop(slot, None)
        self._held.pop(slot, None)
        self.review()

    def review(self) -> None:
        """Grant what can be granted. Call it also when a process has become blocked."""
        while self._waiting and len(self._held) < (first := next(iter(self._waiting))).most:
            self._grant(first)
        blocked_runs = [each.process.run for each in self._held if each.process.blocked_by]
        for slot in [each for each in self._waiting if each.process.run in blocked_runs] if blocked_runs else ():
            if len(self._held) - len(blocked_runs) < slot.most:
                self._grant(slot)

    def _grant(self, slot: Slot) -> None:
        del self._waiting[slot]
        self._held[slot] = None
        if not slot.granted.done():  # else its waiter was cancelled, and is about to release it
            slot.granted.set_result(None)
