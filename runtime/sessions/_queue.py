"""A session's queue: the runs that wait for earlier ones to end.

Each has its place in a value of the session, so the session's owner keeps the queue. It waits for the run just ahead of
it, and the commit that ends a run wakes those that wait for it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from runtime._result import Unread
from runtime._values import json_of
from runtime.durable import Received, Store
from runtime.journal import Put

QUEUE = "queue/"  # with a run's id: its place
ANSWER = "answer/"  # with a steer's id: the result of the run that read it, which retention cannot take from there
EXCERPT_CHARS = 500


class QueuePlace(NamedTuple):
    """A queued run's place.

    Attributes:
        behind: The run just ahead of it.
        text: The start of its task.
        joined: The run to which its task has been sent, as a message.
        settled: It has steered or interrupted those ahead of it, if it was to, and now only waits.
    """

    behind: str
    arrived: float
    text: str
    joined: str | None = None
    settled: bool = False

    @property
    def waits_for(self) -> str:
        return self.joined or self.behind


def place_in(values: Mapping[str, str], id: str) -> QueuePlace | None:
    """A run's place, from its session's values."""
    return QueuePlace(*json.loads(stored)) if (stored := values.get(QUEUE + id)) else None


def places_in(values: Mapping[str, str]) -> dict[str, QueuePlace]:
    """All places, by the runs' ids, in order of arrival. Any thread may call it."""
    queued = ((name, stored) for name, stored in list(values.items()) if name.startswith(QUEUE))
    places = [(name.removeprefix(QUEUE), QueuePlace(*json.loads(stored))) for name, stored in queued]
    return dict(sorted(places, key=lambda each: each[1].arrived))


def put_place(store: Store, id: str, place: QueuePlace | None) -> Put:
    return store.put(QUEUE + id, json_of(place) if place else None)


def unread_by(mailboxes: Iterable[list[Received]], places: dict[str, QueuePlace]) -> tuple[Unread, ...]:
    """What has been said to a run, or queued behind it, and has not been read by all whom it is for."""
    sent = dict.fromkeys(Unread(text=x.text[:EXCERPT_CHARS], run=x.run) for each in mailboxes for x in list(each))
    return *sent, *(Unread(text=place.text, run=id) for id, place in places.items() if not place.joined)
