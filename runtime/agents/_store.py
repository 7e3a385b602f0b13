"""What the agents of one session share: the conversation, files, a budget, and the suppressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from runtime._values import json_of
from runtime.agents._conversation import TURN_PREFIX, Conversation
from runtime.agents._session_files import FILE_PREFIX, SessionFiles
from runtime.calls import SPENT, Budget, Services, Spend
from runtime.durable import Announced, Process, Store
from runtime.events import Event
from runtime.journal import OpenedSession, Put, Write
from runtime.subsumption import Change, Suppressions

SUPPRESSIONS = "suppressions"


class SessionStore(Store):
    """A session's store, with what its agents share.

    `on_suppressed` is told the target of each suppression that begins or ends, for the agents that only wait.
    """

    environment: Services

    def __init__(
        self,
        services: Services,
        opened: OpenedSession,
        on_lost: Callable[[BaseException], None],
        on_suppressed: Callable[[SessionStore, str], None],
    ) -> None:
        super().__init__(services, opened, on_lost)
        self._on_suppressed = on_suppressed
        self.conversation = Conversation(self.values)
        self.values = {name: value for name, value in self.values.items() if not name.startswith(TURN_PREFIX)}
        self.budget = Budget("session", Spend.stored(self.values, SPENT))
        stored = self.values.pop(SUPPRESSIONS, None)
        self.suppressions = Suppressions.from_json(stored) if stored else Suppressions()

    @property
    def keeps_awake(self) -> bool:
        return bool(self.suppressions)

    @cached_property
    def files(self) -> SessionFiles:
        return SessionFiles(self.values)

    def put_file(self, path: str, text: str | None) -> Put:
        return self.put(FILE_PREFIX + path, None if text is None else json_of(text))

    def describe(self) -> Mapping[str, object]:
        return {"turns": self.conversation.last, "suppressions": self.suppressions.standing()}

    def announce(self, changes: Iterable[Change], run: str | None = None) -> Put:
        """Publish what happened to the suppressions, and return the write that stores them."""
        for change in changes:
            at = self.environment.clock.now()
            self.environment.bus.publish_nowait(Event(change.type, self.session, run, data=change.data, at=at))
            if change.type != "suppression_refused":
                self._on_suppressed(self, change.target)
        return Put(self.session, SUPPRESSIONS, self.suppressions.to_json() if self.suppressions else None)

    def announce_in(self, process: Process, changes: Sequence[Change]) -> list[Write]:
        """As `announce`, with the writes that put the events into a process's stream. Commit them at once."""
        return [self.announce(changes, process.run.id), *map(process.write, entries_for(changes))]

    def end_turn(self, coordinator: Process) -> list[Write]:
        return self.announce_in(coordinator, self.suppressions.end_turn()) if self.suppressions else []


def entries_for(changes: Iterable[Change]) -> list[Announced]:
    return [Announced(type=change.type, data=dict(change.data)) for change in changes]
