"""Short messages between replicas, for what may be missed because it can also be read from the journal."""

from __future__ import annotations

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import Callable

from actors.lowlevel import log
from runtime._signals import unawaited
from runtime.journal import Journal, Notify, Write


class Notices:
    """This replica's sender and receiver of notices. An unknown topic is ignored, as a later version's may be."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._listeners: defaultdict[str, list[Callable[..., object]]] = defaultdict(list)

    def listen(self, topic: str, listener: Callable[..., object]) -> None:
        """It is called on the loop, with the notice's arguments."""
        self._listeners[topic].append(listener)

    def send(self, to: str | None, topic: str, *args: object) -> None:
        """To one replica or, with None, to all, this one included. It follows the commits that are queued."""
        commit_unawaited(self._journal, Notify(to, topic, args))

    def send_or_drop(self, to: str | None, topic: str, *args: object) -> None:
        """For what would be untrue if it came late: it does not wait for storage that is away."""
        commit_unawaited(self._journal.fail_fast, Notify(to, topic, args))

    def hear(self, payload: str) -> None:
        try:
            for topic, *args in json.loads(payload):
                for listener in self._listeners.get(topic, ()):
                    listener(*args)
        except Exception as error:
            log(logging.ERROR, "replicas.notice_failed", exc_info=error)


def commit_unawaited(journal: Journal, *writes: Write) -> asyncio.Future[None]:
    return unawaited(journal.commit(None, *writes))
