"""The way into a subscription to one run, for events that are not published in this process."""

from __future__ import annotations

from collections.abc import Callable

from runtime.events._event import Event
from runtime.events._subscription import Subscription


class Inlet:
    """The writing end of a subscription, which keeps its filter, its bound and its `drop_strategy`."""

    def __init__(self, subscription: Subscription, run: str) -> None:
        self.run = run
        self.session = subscription._session
        self._subscription = subscription

    def on_end(self, callback: Callable[[], object]) -> None:
        self._subscription._on_end = callback

    def take_over(self) -> None:
        """From now on it gets only what is `put`, and nothing that is published."""
        self._subscription._is_taken_over = True

    async def put(self, event: Event) -> None:
        if (room := self._subscription._offer(event, can_wait=True)) is not None:
            await room

    def end(self) -> None:
        self._subscription._end()
