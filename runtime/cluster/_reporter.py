"""Sends a worker's events and logs to the head, which has the cluster's one bus and one log."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Container
from operator import attrgetter

import structlog
from structlog.typing import EventDict

from runtime.cluster._link import Link
from runtime.cluster._protocol import ToHead, Topic
from runtime.events import EVENT_TYPES, Event, EventBus

_fields_of = attrgetter("type", "session", "run", "key", "task", "depth", "data", "at")


class Reporter:
    """A worker's sender of events. It drops only text: the rest are few, since each step needs the head's permit."""

    def __init__(self, link: Link, bus: EventBus, erasing: Container[str]) -> None:
        self._link = link
        self._bus = bus
        self._watched: set[Topic] = set()
        self._lost: Counter[Topic] = Counter()
        self._stop_text: Callable[[], None] | None = None
        bus.listen(self._send, EVENT_TYPES - {"text", "session_forgotten"})
        # Every replica publishes this one, and the head needs it once.
        bus.listen(lambda event: self._send(event) if event.session in erasing else None, ["session_forgotten"])

    def watch(self, topic: Topic, wanted: bool) -> None:
        (self._watched.add if wanted else self._watched.discard)(topic)
        if self._watched and not self._stop_text:
            self._stop_text = self._bus.listen(self._send_text, ["text"])
        elif self._stop_text and not self._watched:
            self._stop_text()
            self._stop_text = None

    def _send_text(self, event: Event) -> None:
        if self._watched.isdisjoint([(None, None), (event.session, None), (None, event.run)]):
            return
        if self._link.is_backlogged:
            self._lost[event.session, event.run] += 1
        else:
            self._send(event)

    def _send(self, event: Event) -> None:
        if self._lost and (lost := self._lost.pop((event.session, event.run), 0)):
            self._send(Event("gap", event.session, event.run, data={"lost": lost}))
        self._link.cast(ToHead.publish, _fields_of(event))


def log_through(link: Link, level: int) -> None:
    """Set up this process's structlog."""
    loop = asyncio.get_running_loop()

    def send(_logger: object, method: str, fields: EventDict) -> EventDict:
        if not link.is_backlogged:
            its_level = logging.getLevelNamesMapping().get(method.upper(), logging.ERROR)
            event = str(fields.pop("event", ""))
            plain = {name: _plain(value) for name, value in fields.items() if name != "level"}
            loop.call_soon_threadsafe(link.cast, ToHead.log, its_level, event, plain)
        raise structlog.DropEvent

    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, structlog.processors.format_exc_info, send],
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )


def _plain(value: object) -> object:
    return value if value is None or type(value) in (bool, int, float) else str(value)
