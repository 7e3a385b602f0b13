"""What a server's refusals have taught us about its models, so that the next request is one that it takes."""

from __future__ import annotations

import json
import re
from collections import OrderedDict

from runtime.model import Message, Request
from runtime.providers._wires._dialect import Dialect, Json, Target, schema_in_words

_UNKNOWN_PARAMETER = re.compile(
    r"unsupported|not support|unknown|unrecognized|unexpected|not permitted|not allowed|deprecated", re.IGNORECASE
)
_BAD_SCHEMA = re.compile(r"(response|output|output_config|text)[_. ]format|\bschema\b(?! for function)", re.IGNORECASE)
# Reasoning is signed together with the key, the prompt, the tools and the history, and any of those can change.
_STALE_REASONING = re.compile(
    r"invalid .?signature|thinking.{0,60}cannot be modified|encrypted.content.*(verified|decrypted)"
    r"|corrupted thought signature",
    re.IGNORECASE,
)
_MISSING = re.compile(r"missing|must be passed back", re.IGNORECASE)
_MOST_LESSONS = 10_000


class Lessons:
    """Whether to retry depends on what the refused request held: many can be refused for one cause at once."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._learned: OrderedDict[tuple[str, str | int], None] = OrderedDict()  # (model, a name or a fingerprint)

    def acceptable(self, request: Request, target: Target) -> Request:
        """Without the schema or the reasoning that was refused."""
        if not self._learned:
            return request
        if request.output_schema is not None and self._knows(target, _fingerprint(request.output_schema)):
            request = schema_in_words(request)
        messages = tuple(
            each.model_copy(update={"reasoning": ()}) if self._knows(target, _reasoning_of(each, target)) else each
            for each in request.messages
        )
        return request.model_copy(update={"messages": messages})

    def amend(self, body: Json, target: Target) -> None:
        """Rename or drop the parameters that were refused, and fill in the fields that were missed."""
        if not self._learned:
            return
        for parameter, other_name in self._dialect.optional.items():
            if parameter in body and self._knows(target, parameter):
                value = body.pop(parameter)
                if other_name:
                    body[other_name] = value
        for field, fill_in in self._dialect.fillers.items():
            if self._knows(target, field):
                fill_in(body)

    def learn(self, refusal: str, request: Request, body: Json, target: Target) -> bool:
        """Whether the request can now be sent in another form."""
        causes: list[str | int] = []
        if _UNKNOWN_PARAMETER.search(refusal):
            causes += [name for name in self._dialect.optional if name in body and name in refusal]
        if request.output_schema is not None and _BAD_SCHEMA.search(refusal):
            causes.append(_fingerprint(request.output_schema))
        if _STALE_REASONING.search(refusal):
            causes += filter(None, (_reasoning_of(message, target) for message in request.messages))
        if _MISSING.search(refusal):
            causes += [field for field, fill_in in self._dialect.fillers.items() if field in refusal and fill_in(body)]
        self._learned.update({(target.model, cause): None for cause in causes})
        while len(self._learned) > _MOST_LESSONS:
            self._learned.popitem(last=False)  # a lesson that is still needed costs one more refusal
        return bool(causes)

    def _knows(self, target: Target, cause: str | int | None) -> bool:
        return (target.model, cause) in self._learned


def _reasoning_of(message: Message, target: Target) -> int | None:
    blocks = [each.block for each in message.reasoning if each.model == target.name]
    return _fingerprint(blocks) if blocks else None


def _fingerprint(value: object) -> int:
    return hash(json.dumps(value))
