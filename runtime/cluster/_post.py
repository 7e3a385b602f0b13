"""Messages that a worker's code sends. They go by way of the head, unless the worker has the session itself."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from registry import Key
from runtime.errors import BeamtreeError, UsageError
from runtime.sessions import Sessions

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Post:
    """The arguments of `TaskDirectory.post`. One `id` is delivered once, so it may be sent any number of times."""

    to: Key | str
    message: object
    topic: str | None
    id: str


class Poster:
    """Takes the place of a worker's `TaskDirectory.post`. `by_head` finds the right worker, and calls its `deliver`."""

    def __init__(self, sessions: Sessions, by_head: Callable[[Post], Awaitable[None]]) -> None:
        self._directory = sessions.directory
        self._by_head = by_head
        self._here, self._directory.post = self._directory.post, self._send

    async def deliver(self, post: Post) -> None:
        """Raises "session_elsewhere" if the session is another worker's."""
        send = partial(self._here, post.to, post.message, post.topic, post.id)
        await (self.in_session(post.to.session, send) if isinstance(post.to, Key) else send())

    async def in_session(self, name: str, send: Callable[[], Awaitable[T]]) -> T:
        """The agents of a lost worker are in nobody's memory, so only a session's owner may say that there are none."""
        try:
            return await send()
        except UsageError as error:
            if error.kind != "not_working" or self._is_open(name):
                raise
            if not await self._directory.environment.journal.runs(session=name, unfinished=True, limit=1):
                raise
        return await self._directory.act_on_session(name, lambda _: send())

    async def _send(self, to: Key | str, message: object, topic: str | None, id: str) -> None:
        post = Post(to, message, topic, id)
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
