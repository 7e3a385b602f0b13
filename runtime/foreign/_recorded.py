"""A program's request, read back from the journal."""

from __future__ import annotations

import json
from collections.abc import Mapping

from runtime.agents import Exchanges, digests_of
from runtime.errors import UsageError
from runtime.foreign._protocols import PROTOCOLS
from runtime.foreign._splicing import FORMATS
from runtime.model import Request


def recorded_request(exchanges: Exchanges, number: int, blobs: Mapping[str, bytes]) -> Request:
    """As the model saw it: with any splice, and with all that a `previous_response_id` stood for.

    Raises LookupError if a blob is missing or damaged.
    """
    lineage = [asked := exchanges[number].asked]
    while (parent := lineage[-1].parent) is not None:
        lineage.append(exchanges[parent].asked)
    digests: tuple[str, ...] = ()
    for each in reversed(lineage):
        digests = digests_of(each.items, digests)
    protocol = next(each for each in PROTOCOLS.values() if each.name == asked.protocol)
    try:
        items = [json.loads(blobs[each]) for each in digests]
        return protocol.read({**json.loads(blobs[asked.frame]), FORMATS[asked.protocol].key: items}).request
    except (ValueError, UsageError) as error:
        raise LookupError(number) from error
