"""What the runs of one session share, kept in memory and written through to the journal under the session's lease."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping

from runtime._signals import Pulse
from runtime.agents._budget import SPENT, Budget, Spend
from runtime.agents._conversation import PREFIX, Conversation
from runtime.agents._services import Services
from runtime.errors import BeamtreeError
from runtime.events import Event
from runtime.journal import Opened, Put, Write
from runtime.subsumption import Change, Suppressions

SUPPRESSIONS = "suppressions"


class SessionStore:
    """Memory changes as a commit is queued, so it may be ahead of the journal.

    That is safe because commits keep their order, and because `on_lost` ends the session if one fails.
    """

    def __init__(self, opened: Opened, services: Services, on_lost: Callable[[BaseException], None]) -> None:
        self.name = opened.lease.session
        self.lease = opened.lease
        self.values = {name: value for name, value in opened.values.items() if not name.startswith(PREFIX)}
        self.conversation = Conversation(opened.values)
        self.budget = Budget("session", Spend.stored(opened.values, SPENT))
        stored = self.values.pop(SUPPRESSIONS, None)
        self.suppressions = Suppressions.from_json(stored) if stored else Suppressions()
        self.verdicts = Pulse()
        """Wakes the agents that are parked for an approval: one was decided, or somebody was suppressed."""
        self._services = services
        self._on_lost = on_lost

    def commit(self, *writes: Write) -> asyncio.Future[None]:
        """Queue the writes now. Await the result only if what follows needs them to be durable."""
        committed = asyncio.ensure_future(self._services.journal.commit(self.lease, *writes))
        committed.add_done_callback(self._check)
        return committed

    def put(self, name: str, value: str | None) -> Put:
        """Change a value, and return the write that stores it."""
        if value is None:
            self.values.pop(name, None)
        else:
            self.values[name] = value
        return Put(self.name, name, value)

    def named(self, prefix: str) -> Mapping[str, str]:
        return {name.removeprefix(prefix): value for name, value in self.values.items() if name.startswith(prefix)}

    def announce(self, changes: Iterable[Change], run: str | None = None) -> Put:
        """Publish what happened to the suppressions, and return the write that stores them."""
        self.verdicts.notify()
        for change in changes:
            self._services.bus.publish_nowait(Event(change.type, self.name, run, data=change.data))
        return Put(self.name, SUPPRESSIONS, self.suppressions.to_json() if self.suppressions else None)

    def end_turn(self, run: str) -> list[Put]:
        return [self.announce(self.suppressions.end_turn(), run)] if self.suppressions else []

    def lose(self, why: str) -> None:
        self._on_lost(BeamtreeError("fenced", f"session {self.name} must stop: {why}"))

    def _check(self, committed: asyncio.Future[None]) -> None:
        if not committed.cancelled() and (error := committed.exception()):
            self._on_lost(error)
