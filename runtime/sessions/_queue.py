"""A session's queue: the runs that wait for earlier ones to end. It is a value of the session, so its owner keeps it.

Each waits for the run just ahead of it, and the commit that ends a run wakes those that wait for it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from runtime._result import Unread
from runtime._values import json_of
from runtime.durable import Received, Store
from runtime.journal import Put

QUEUE = "queue"
ANSWER = "answer/"  # with a steer's id: the result of the run that read it, which retention cannot take from there
EXCERPT_CHARS = 500


class Place(NamedTuple):
    """A queued run's.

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


def places_in(stored: str | None) -> dict[str, Place]:
    """By the runs' ids, in order of arrival."""
    return {id: Place(*fields) for id, fields in json.loads(stored).items()} if stored else {}


def places_of(store: Store) -> dict[str, Place]:
    return places_in(store.values.get(QUEUE))


def put_place(store: Store, id: str, place: Place | None) -> Put:
    places = {**places_of(store), id: place}
    kept = sorted(((id, each) for id, each in places.items() if each), key=lambda each: each[1].arrived)
    return store.put(QUEUE, json_of(dict(kept)) if kept else None)


def unread_by(mailboxes: Iterable[list[Received]], places: dict[str, Place]) -> tuple[Unread, ...]:
    """What has been said to a run, or queued behind it, and has not been read by all whom it is for."""
    sent = dict.fromkeys(Unread(text=x.text[:EXCERPT_CHARS], run=x.run) for each in mailboxes for x in list(each))
    return *sent, *(Unread(text=place.text, run=id) for id, place in places.items() if not place.joined)
