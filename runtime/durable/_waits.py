"""The sleeps, timers and receives that a piece of durable code is in."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import count

from runtime.durable._entries import Received
from runtime.durable._operation import Operation

TIMER_SLACK = 0.001  # seconds by which a loop's timer may fire before its moment


class Waits:
    """One replay's waits, by their moments and their topics."""

    def __init__(self) -> None:
        self._until: dict[Operation, float] = {}
        self._due: list[tuple[float, int, Operation]] = []
        self._numbers = count()
        self._receives: dict[str | None, dict[str, Operation]] = {}
        self._sleeps: dict[Operation, None] = {}
        self.questions: dict[Operation, None] = {}

    def __bool__(self) -> bool:
        return bool(self._until)

    def __iter__(self) -> Iterator[Operation]:
        return iter(self._until)

    @property
    def paused(self) -> bool:
        """Whether the code is in `sleep` or `receive`, not just under a timeout."""
        return bool(self._receives or self._sleeps)

    def add(self, wait: Operation, until: float | None) -> None:
        self._until[wait] = math.inf if until is None else until
        if until is not None:
            heapq.heappush(self._due, (until, next(self._numbers), wait))
        if wait.type == "receive":
            self._receives.setdefault(wait.topic, {})[wait.id] = wait
        elif wait.type == "sleep":
            self._sleeps[wait] = None
        if wait.prompt is not None:
            self.questions[wait] = None

    def remove(self, wait: Operation) -> None:
        self._until.pop(wait, None)
        self._sleeps.pop(wait, None)
        self.questions.pop(wait, None)
        if (same := self._receives.get(wait.topic)) and same.pop(wait.id, None) and not same:
            del self._receives[wait.topic]

    def next_due(self) -> float:
        while self._due and self._due[0][2] not in self._until:
            heapq.heappop(self._due)
        return self._due[0][0] if self._due else math.inf

    def pop_due(self, now: float) -> Operation | None:
        if self.next_due() > now + TIMER_SLACK:
            return None
        self.remove(wait := self._due[0][2])
        return wait

    def pop_receiver(self, unread: Iterable[Received]) -> tuple[Operation, Received] | None:
        """The oldest message that a receive waits for, with that receive."""
        for message in unread if self._receives else ():
            same = self._receives.get(message.topic, {})
            if wait := same.get(message.question) if message.question else next(iter(same.values()), None):
                self.remove(wait)
                return wait, message
        return None

    def describe(self) -> tuple[str, str]:
        """The status, and what it waits for."""
        if question := next(iter(self.questions), None):
            return "waiting", f"an answer to {question.prompt!r:.200}"
        if self._receives:
            topic = next(iter(self._receives))
            return "receiving", "a message" if topic is None else f"a message on topic {topic!r}"
        moment = datetime.fromtimestamp(min(self.next_due(), 1e11), UTC)
        return "sleeping", f"{moment:%Y-%m-%d %H:%M:%S} UTC"
