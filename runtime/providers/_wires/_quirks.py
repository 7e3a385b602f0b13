"""What a server's refusals have shown of its models, so that the next request is one that it takes."""

from __future__ import annotations

import json
import re
from collections import OrderedDict
from dataclasses import replace
from typing import get_args

from runtime._call_ids import is_short
from runtime.model import Message, Request
from runtime.providers._wire import Fault
from runtime.providers._wires._chat import CHAT
from runtime.providers._wires._dialect import Dialect, Json, Target, schema_format, schema_in_words
from runtime.providers._wires._history import Rule, breaks_turns, sendable
from runtime.providers._wires._messages import MESSAGES
from runtime.providers._wires._responses import RESPONSES, from_chat

_UNKNOWN_PARAMETER = re.compile(
    r"unsupported|not support|unknown|unrecognized|unexpected|not permitted|not allowed|deprecated", re.IGNORECASE
)
_BAD_SCHEMA = re.compile(r"(response|output|output_config|text)[_. ]format|\bschema\b(?! for function)", re.IGNORECASE)
# Reasoning is signed together with the key, the prompt, the tools and the history, and any of those can change.
_STALE_REASONING = re.compile(
    r"invalid .?signature|thinking.{0,60}cannot be modified|encrypted.content.*(verified|decrypted)"
    r"|corrupted thought signature|item with id .rs_.{0,80}not found|input\[\d+\]\.content.{0,30}array too long",
    re.IGNORECASE,
)
_MISSING = re.compile(r"missing|must be passed back", re.IGNORECASE)
_OPEN_SCHEMA = re.compile(r"additionalProperties|\brequired\b|\bstrict\b")
_USE_RESPONSES = re.compile(r"v1/responses|responses (api|endpoint)", re.IGNORECASE)
_CALL_ID = re.compile(r"(call|use)s?[\W_\d]{0,6}ids?\b", re.IGNORECASE)
_RULES: tuple[Rule, ...] = get_args(Rule)
_MOST_QUIRKS = 10_000


class ServerQuirks:
    """The changes that one server's models need in their requests.

    Whether to retry depends on what the refused request held: many can be refused for one cause at once.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._learned: OrderedDict[tuple[str, str | int], None] = OrderedDict()  # (model, a name or a fingerprint)
        self._guessed: dict[str, set[Rule]] = {}  # the rules of each model that no success has borne out yet

    def dialect(self, target: Target) -> Dialect:
        return RESPONSES if self._learned and self._knows(target, "responses") else self._dialect

    def adjusted(self, target: Target) -> Target:
        if not self._learned:
            return target
        if self.dialect(target) is not self._dialect:
            extra = {"extra_body": from_chat(target.settings.extra_body)}
            target = replace(target, settings=target.settings.model_copy(update=extra))
        return replace(target, closed_schemas=self._knows(target, "closed_schemas"))

    def acceptable(self, request: Request, target: Target) -> Request:
        """With its history in a form that the server takes, and without the schema or reasoning that it refused."""
        rules = [rule for rule in _RULES if self._knows(target, rule)]
        messages = sendable(request.messages, target.name, self.dialect(target) is CHAT, rules)
        if self._learned:
            if request.output_schema is not None and self._knows(target, _fingerprint(request.output_schema)):
                request = schema_in_words(request)
            messages = tuple(
                each.model_copy(update={"reasoning": ()}) if self._knows(target, _reasoning_of(each, target)) else each
                for each in messages
            )
        system = request.system.strip() and request.system
        is_same = (messages, system) == (request.messages, request.system)
        return request if is_same else request.model_copy(update={"messages": messages, "system": system})

    def amend(self, body: Json, target: Target) -> None:
        """Rename or drop the parameters that were refused, and fill in the fields that were missed."""
        if not self._learned:
            return
        self.amend_parameters(body, target, self.dialect(target))
        for field, fill_in in self.dialect(target).fillers.items():
            if self._knows(target, field):
                fill_in(body)

    def amend_parameters(self, body: Json, target: Target, dialect: Dialect) -> None:
        for parameter, other_name in dialect.optional.items():
            if parameter in body and self._knows(target, parameter):
                value = body.pop(parameter)
                if other_name:
                    body[other_name] = value

    def learn_parameters(self, fault: Fault, parameters: Json, target: Target, dialect: Dialect) -> bool:
        """As `learn`, for a request of which only those parameters are ours to change."""
        return self._note(target, _refused_parameters(fault.message, parameters, dialect))

    def learn(self, fault: Fault, request: Request, body: Json, target: Target, dialect: Dialect) -> bool:
        """Whether the request, as it was sent in `dialect`, can now be sent in another form."""
        causes = self._named_causes(fault.message, request, body, target, dialect)
        if not causes and fault.blame == "messages":
            rules = self._broken_rules(fault.message, request, target, dialect)
            if rules:
                self._guessed.setdefault(target.model, set()).update(r for r in rules if not self._knows(target, r))
            else:
                for rule in self._guessed.pop(target.model, ()):
                    self._learned.pop((target.model, rule), None)
            causes += rules
        return self._note(target, causes)

    def _note(self, target: Target, causes: list[str | int]) -> bool:
        self._learned.update({(target.model, cause): None for cause in causes})
        while len(self._learned) > _MOST_QUIRKS:
            self._learned.popitem(last=False)  # one that still holds costs one more refusal
        return bool(causes)

    def succeeded(self, target: Target) -> None:
        self._guessed.pop(target.model, None)

    def _named_causes(
        self, refusal: str, request: Request, body: Json, target: Target, dialect: Dialect
    ) -> list[str | int]:
        if dialect is CHAT and _USE_RESPONSES.search(refusal):
            return ["responses"]
        causes = _refused_parameters(refusal, body, dialect)
        if request.output_schema is not None and _BAD_SCHEMA.search(refusal):
            schema, closing = request.output_schema, replace(target, closed_schemas=True)
            can_close = dialect is not MESSAGES and schema_format(schema, target) != schema_format(schema, closing)
            causes.append("closed_schemas" if can_close and _OPEN_SCHEMA.search(refusal) else _fingerprint(schema))
        if _STALE_REASONING.search(refusal):
            causes += filter(None, (_reasoning_of(message, target) for message in request.messages))
        if _MISSING.search(refusal):
            causes += [field for field, fill_in in dialect.fillers.items() if field in refusal and fill_in(body)]
        return causes

    def _broken_rules(self, refusal: str, request: Request, target: Target, dialect: Dialect) -> list[Rule]:
        """Each server has its own words for these, so a rule that the history breaks is tried whatever was said."""
        ids = [call.id for message in request.messages for call in message.tool_calls]
        rules: list[Rule] = []
        if dialect is not MESSAGES and breaks_turns(request.messages):  # that encoder joins such turns itself
            rules.append("alternate")
        if len(set(ids)) < len(ids):
            rules.append("unique_ids")
        elif not all(map(is_short, ids)) and _CALL_ID.search(refusal):
            rules.append("short_ids")
        return rules

    def _knows(self, target: Target, cause: str | int | None) -> bool:
        return (target.model, cause) in self._learned


def _refused_parameters(refusal: str, body: Json, dialect: Dialect) -> list[str | int]:
    if not _UNKNOWN_PARAMETER.search(refusal):
        return []
    return [name for name in dialect.optional if name in body and name in refusal]


def _reasoning_of(message: Message, target: Target) -> int | None:
    blocks = [each.block for each in message.reasoning if each.model == target.name]
    return _fingerprint(blocks) if blocks else None


def _fingerprint(value: object) -> int:
    return hash(json.dumps(value))
