"""The record of a request as it left the middleware, which grows with what is new in it and not with its length.

Each message is a blob of the run, named by its hash. An entry lists a request's messages as such hashes and as slices
of the list of the agent's request before it. A message of the session's conversation is in the run's view already, so
"@" and its place there stand for it, and the slices of an agent's first list are of that conversation.
"""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterator, Mapping, Sequence

from runtime._attachment import Attachment
from runtime._values import Value, storable
from runtime.calls import keep_attachments
from runtime.journal import Keep
from runtime.model import Message

Part = str | tuple[int, int]


def sent_blob(digest: str) -> str:
    return f"sent/{digest}"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class Digests:
    """Hashes messages, but not those of the last list again: each request repeats the one before."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Message, str]] = {}  # by identity

    def of(self, messages: Sequence[Message]) -> list[str]:
        known = [self._last.get(id(each)) or (each, digest_of(bytes_of(each))) for each in messages]
        self._last = {id(each[0]): each for each in known if not each[0].attachments}  # their bytes must not stay
        return [digest for _, digest in known]

    def parts_of(
        self, messages: Sequence[Message], conversation: Sequence[Message], before: Sequence[str]
    ) -> tuple[tuple[Part, ...], dict[str, Message]]:
        """The list for an entry, and by hash the messages that need a blob."""
        digests = self.of([*conversation, *messages])
        seen, digests = digests[: len(conversation)], digests[len(conversation) :]
        parts = slices_of(digests, seen) if seen else tuple(digests)
        parts = slices_of(digests_of(parts, ()), before) if before else parts
        named = set(parts)
        return parts, {digest: each for digest, each in zip(digests, messages, strict=True) if digest in named}


def keep_messages(run: str, messages: Mapping[str, Message], kept: Container[Attachment]) -> Iterator[Keep]:
    """The writes that store messages by their hashes, with their attachments unless those are `kept` already."""
    for digest, message in messages.items():
        yield Keep(run, sent_blob(digest), bytes_of(message))
        yield from keep_attachments(run, (each for each in message.attachments if each not in kept))


def slices_of(digests: Sequence[str], before: Sequence[str]) -> tuple[Part, ...]:
    """The list for an entry: slices of `before` where it has the messages, and hashes elsewhere."""
    places = {digest: place for place, digest in reversed(list(enumerate(before)))}
    parts = list[Part]()
    for digest in digests:
        if parts and isinstance(last := parts[-1], tuple) and digest in before[last[1] : last[1] + 1]:
            parts[-1] = last[0], last[1] + 1
        else:
            parts.append((places[digest], places[digest] + 1) if digest in places else digest)
    return tuple(parts)


def digests_of(parts: Sequence[Part], before: Sequence[str]) -> tuple[str, ...]:
    """The hash, or the place in the conversation, of each message of the request."""
    digests = list[str]()
    for part in parts:
        if isinstance(part, str):
            digests.append(part)
        else:
            digests += before[slice(*part)] if before else (f"@{place}" for place in range(*part))
    return tuple(digests)


def place_in_conversation(digest: str) -> int | None:
    return int(digest[1:]) if digest.startswith("@") else None


def bytes_of(value: Value) -> bytes:
    return storable(value)[1].encode()
