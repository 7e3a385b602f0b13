"""Messages that a worker's code sends. They go by way of the head, unless the worker has the session itself."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from registry import Key
from runtime.agents import message_of
from runtime.errors import BeamtreeError, UsageError
from runtime.sessions import Sessions


@dataclass(frozen=True, slots=True)
class Post:
    """The arguments of `TaskDirectory.post`. One `id` is delivered once, so it may be sent any number of times."""

    to: Key | str
    json: bytes  # a user's object might not pickle, and would take the whole link down
    topic: str | None
    id: str

    @classmethod
    def of(cls, to: Key | str, message: object, topic: str | None, id: str) -> Post:
        checked = message_of(message, topic, sys.maxsize)
        return cls(to, checked.text.encode() if checked.is_json else to_json(checked.text), checked.topic, id)


class Poster:
    """Takes the place of a worker's `TaskDirectory.post`. `by_head` finds the right worker, and calls its `deliver`."""

    def __init__(self, sessions: Sessions, by_head: Callable[[Post], Awaitable[None]]) -> None:
        self._directory = sessions.directory
        self._by_head = by_head
        self._here, self._directory.post = self._directory.post, self._send

    async def deliver(self, post: Post) -> None:
        """Raises "session_elsewhere" if the session is another worker's."""
        await self._here(post.to, from_json(post.json), post.topic, post.id)

    async def _send(self, to: Key | str, message: object, topic: str | None, id: str) -> None:
        post = Post.of(to, message, topic, id)
        if self._is_open(to.session) if isinstance(to, Key) else to in self._directory.runs:
            try:
                return await self.deliver(post)
            except BeamtreeError as error:
                if isinstance(error, UsageError):  # anything else may pass, and the head tries until it does
                    raise
        return await self._by_head(post)

    def _is_open(self, name: str) -> bool:
        session = self._directory.sessions.get(name)
        return bool(session and session.store and not session.store.lost)
