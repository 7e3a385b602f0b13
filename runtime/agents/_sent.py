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
    places = {digest: place for place, digest in reversed(list(enumerate(before)))}
    parts, new = list[Part](), dict[str, list[Keep]]()
    for message in messages:
        digest = digest_of(data := storable(message)[1].encode())
        if parts and isinstance(last := parts[-1], tuple) and digest in before[last[1] : last[1] + 1]:
            parts[-1] = last[0], last[1] + 1
        elif digest in places:
            parts.append((places[digest], places[digest] + 1))
        else:
            parts.append(digest)
            attached = (each for each in message.attachments if each not in kept)
            new[digest] = [Keep(run, blob_name(digest), data), *keep_attachments(run, attached)]
    return tuple(parts), [write for writes in new.values() for write in writes]


def digests_of(parts: Sequence[Part], before: Sequence[str]) -> tuple[str, ...]:
    """The hash of each message of the request."""
    return tuple(digest for part in parts for digest in ([part] if isinstance(part, str) else before[slice(*part)]))
