"""The record of a request as it left the middleware, which grows with what is new in it and not with its length.

Each message is a blob of the run, named by its hash. An entry lists a request's messages as such hashes and as slices
of the list of the agent's request before it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Container, Sequence

from runtime._attachment import Attachment
from runtime._values import storable
from runtime.calls import keep_attachments
from runtime.journal import Keep
from runtime.model import Message

Part = str | tuple[int, int]


def blob_name(digest: str) -> str:
    return f"sent/{digest}"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def parts_of(
    messages: Sequence[Message], before: Sequence[str], run: str, kept: Container[Attachment]
) -> tuple[tuple[Part, ...], list[Keep]]:
    """The list for an entry, and the writes that store the messages that `before` lacks.

    The run has the bytes of the `kept` attachments already.
    """
    stored = [(digest_of(data := storable(each)[1].encode()), data, each) for each in messages]
    parts, new = slices_of([digest for digest, _, _ in stored], before), dict[str, list[Keep]]()
    named = set(parts)
    for digest, data, message in (each for each in stored if each[0] in named):
        attached = (each for each in message.attachments if each not in kept)
        new[digest] = [Keep(run, blob_name(digest), data), *keep_attachments(run, attached)]
    return parts, [write for writes in new.values() for write in writes]


def slices_of(digests: Sequence[str], before: Sequence[str]) -> tuple[Part, ...]:
    """The list for an entry."""
    places = {digest: place for place, digest in reversed(list(enumerate(before)))}
    parts = list[Part]()
    for digest in digests:
        if parts and isinstance(last := parts[-1], tuple) and digest in before[last[1] : last[1] + 1]:
            parts[-1] = last[0], last[1] + 1
        else:
            parts.append((places[digest], places[digest] + 1) if digest in places else digest)
    return tuple(parts)


def digests_of(parts: Sequence[Part], before: Sequence[str]) -> tuple[str, ...]:
    """The hash of each message of the request."""
    return tuple(digest for part in parts for digest in ([part] if isinstance(part, str) else before[slice(*part)]))
