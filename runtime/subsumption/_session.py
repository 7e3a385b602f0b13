"""One session's suppressions: what agents' tokens and operators do to them, and the events that follow."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Literal, Self

from runtime._settings import suggest
from runtime.subsumption._controller import (
    DEFAULT_TURNS,
    MAX_REASON,
    OPERATOR_RANK,
    RefusedError,
    Suppression,
    SuppressionInfo,
    SuppressionTable,
    describe,
    prompt_section,
)
from runtime.subsumption._layers import SubsumptionLayer
from runtime.subsumption._tokens import QuotedTokens, Token, split_target, take_tokens

OPERATOR = "operator"  # no agent has this id, since an agent's holds a "/"
MAX_TOKENS_PER_REPLY = 100
_MAX_LISTED = 20

ChangeType = Literal["suppression_created", "suppression_released", "suppression_expired", "suppression_refused"]


@dataclass(frozen=True, slots=True)
class Change:
    """An event to publish. `reason` says why it was refused or released, else why the target was suppressed."""

    type: ChangeType
    target: str
    suppressor: str
    reason: str
    turns: int = 0

    @property
    def data(self) -> dict[str, str | int]:
        return {"target": self.target, "suppressor": self.suppressor, "reason": self.reason, "turns": self.turns}


class Suppressions:
    """One session's suppressions. A target is an agent's id, "role/index", or "role" for all of it, now and later.

    Whoever owns this stores `to_json()` with the step that changed it, so that replay applies no token twice.
    """

    def __init__(self) -> None:
        self._table = SuppressionTable()

    def __bool__(self) -> bool:
        return bool(self._table)

    def to_json(self) -> str:
        return json.dumps({"version": 1, "standing": [astuple(each) for each in self._table.all()]})

    @classmethod
    def from_json(cls, text: str) -> Self:
        loaded = cls()
        loaded._table = SuppressionTable(Suppression(*fields) for fields in json.loads(text)["standing"])
        return loaded

    def apply(
        self, reply_text: str, *, inputs: Iterable[str], agent: str, level: int, origin: str, levels: Mapping[str, int]
    ) -> tuple[str, list[Change]]:
        """Act on the tokens in an agent's own fresh, complete reply, and return the reply without them.

        `inputs` is all that it read and must not obey: tasks, tool output, children's summaries. It is iterated only
        if the reply holds a token. `origin` names the agent's task, for `lapse`; `levels` has every role's level.
        """
        if "[[" not in reply_text:
            return reply_text, []
        text, tokens = take_tokens(reply_text)
        if not tokens:
            return text, []
        tokens = list(dict.fromkeys(tokens))
        quoted, rank = QuotedTokens(inputs), SubsumptionLayer.of(level)
        changes: list[Change] = []
        for token in tokens[:MAX_TOKENS_PER_REPLY]:
            try:
                if token in quoted:
                    raise RefusedError("the same token stands in the agent's input")
                changes += self._apply_token(token, agent, rank, origin, levels)
            except RefusedError as refusal:
                changes.append(_refused(token.target, agent, refusal))
        if len(tokens) > MAX_TOKENS_PER_REPLY:
            why = f"only the first {MAX_TOKENS_PER_REPLY} tokens of a reply count; name a whole role instead"
            changes.append(_refused(tokens[MAX_TOKENS_PER_REPLY].target, agent, why))
        return text, changes

    def suppress(self, target: str, level: int, reason: str, turns: int = DEFAULT_TURNS) -> list[Change]:
        """An operator pauses a target, whose role has that `level`. No agent can release it."""
        new = Suppression(_join(*split_target(target)), OPERATOR, OPERATOR_RANK, reason, turns)
        try:
            return self._add(new, level)
        except RefusedError as refusal:
            return [_refused(new.target, OPERATOR, refusal)]

    def release(self, target: str) -> list[Change]:
        """An operator lifts every suppression of a target. Releasing a role frees its numbered agents too."""
        try:
            return self._release(OPERATOR, OPERATOR_RANK, *split_target(target))
        except RefusedError as refusal:
            return [_refused(target, OPERATOR, refusal)]

    def covering(self, agent_ids: Iterable[str]) -> SuppressionInfo | None:
        """The longest suppression of any of these agents: pass an agent and its ancestors."""
        held = self._covering(agent_ids) if self._table else None
        return held.info() if held else None

    def origins(self, agent_ids: Iterable[str]) -> list[str]:
        """The tasks in which the suppressions of these agents were made. An operator's origin is empty."""
        targets = {target for agent in agent_ids for target in (agent, split_target(agent)[0])}
        return list(dict.fromkeys(each.origin for each in self._table.all() if each.target in targets))

    def standing(self) -> list[dict[str, object]]:
        """Every suppression in force, for an operator to read."""
        return [{"target": each.target, **each.info()} for each in self._table.all()]

    def lapse(self, origin: str) -> list[Change]:
        """That task failed or was cancelled, so those it suppressed carry on."""
        lapsed = self._table.remove(lambda each: each.origin == origin and each.rank != OPERATOR_RANK)
        return [_released(each, f"lapsed: the task of {each.suppressor} did not complete") for each in lapsed]

    def redo(self, change: Change, level: int, origin: str) -> None:
        """Make a change that was announced elsewhere. `level` is its suppressor's."""
        if change.type == "suppression_created":
            rank = SubsumptionLayer.of(level)
            new = Suppression(change.target, change.suppressor, rank, change.reason, change.turns, origin)
            self._table = SuppressionTable([*self._table.all(), new])
        elif change.type != "suppression_refused":
            self._table.remove(lambda each: (each.target, each.suppressor) == (change.target, change.suppressor))

    def end_turn(self) -> list[Change]:
        return [Change("suppression_expired", each.target, each.suppressor, each.reason) for each in self._table.tick()]

    def prompt(self, agent: str, level: int, teammates: Mapping[str, int]) -> str:
        """The agent's prompt section, given its team's roles and their levels. Empty if all are on its layer."""
        layer = SubsumptionLayer.of(level)
        layers = {role: SubsumptionLayer.of(other) for role, other in teammates.items()}
        below = [f"@{role} ({other.name})" for role, other in layers.items() if other < layer]
        above = [f"@{role} ({other.name})" for role, other in layers.items() if other > layer]
        if not below and not above:
            return ""
        paused = [each for each in self._table.all() if layers.get(split_target(each.target)[0], layer) < layer]
        section = prompt_section(agent, layer, below, above, self._covering([agent]))
        return "\n".join([section, *(f"@{each.target} is {describe(each)}." for each in paused[:_MAX_LISTED])])

    def _covering(self, agent_ids: Iterable[str]) -> Suppression | None:
        return self._table.longest(target for agent in agent_ids for target in (agent, split_target(agent)[0]))

    def _apply_token(self, token: Token, agent: str, rank: int, origin: str, levels: Mapping[str, int]) -> list[Change]:
        name, index = split_target(token.target)
        role = name if name in levels else next((role for role in levels if role.casefold() == name.casefold()), None)
        if role is None:
            raise RefusedError(f"there is no role {name[:MAX_REASON]!r}; {suggest(name[:MAX_REASON], levels)}")
        if token.verb == "release":
            return self._release(agent, rank, role, index)
        return self._add(
            Suppression(_join(role, index), agent, rank, token.reason, DEFAULT_TURNS, origin), levels[role]
        )

    def _add(self, new: Suppression, target_level: int) -> list[Change]:
        new = self._table.add(new, target_level)
        return [Change("suppression_created", new.target, new.suppressor, new.reason, new.turns)]

    def _release(self, releaser: str, rank: int, role: str, index: int | None) -> list[Change]:
        target = _join(role, index)
        if self._table.longest([role]) and not self._table.longest([target]):
            raise RefusedError(f"{target} is suppressed with all of its role; release {role}")
        lifted = self._table.release(
            releaser, rank, target, matches=lambda other: target in (other, split_target(other)[0])
        )
        return [_released(each, f"released by {releaser}") for each in lifted]


def _join(role: str, index: int | None) -> str:
    return role if index is None else f"{role}/{index}"


def _released(held: Suppression, why: str) -> Change:
    return Change("suppression_released", held.target, held.suppressor, why)


def _refused(target: str, suppressor: str, why: object) -> Change:
    return Change("suppression_refused", target[:MAX_REASON], suppressor, str(why))
