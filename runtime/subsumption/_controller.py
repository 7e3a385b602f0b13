"""Who may suppress whom, for how long, and who may release."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from runtime.subsumption._layers import DUTIES, SubsumptionLayer

DEFAULT_TURNS = 3
MAX_TURNS = 10
MAX_IN_FORCE = 10_000
MAX_REASON = 300
OPERATOR_RANK = max(SubsumptionLayer) + 1

AgentT = TypeVar("AgentT", bound=Mapping[str, Any])


class SuppressionInfo(dict[str, Any]):
    """A dict of `suppressor_id`, `turns_remaining` and `reason`, which are attributes too."""

    @property
    def suppressor_id(self) -> str:
        return str(self["suppressor_id"])

    @property
    def turns_remaining(self) -> int:
        return int(self["turns_remaining"])

    @property
    def reason(self) -> str:
        return str(self["reason"])


@dataclass(frozen=True, slots=True)
class Suppression:
    """One target's pause. `rank` is the suppressor's layer, or OPERATOR_RANK; it lapses with the task `origin`."""

    target: str
    suppressor: str
    rank: int
    reason: str
    turns: int
    origin: str = ""

    def info(self) -> SuppressionInfo:
        return SuppressionInfo(suppressor_id=self.suppressor, turns_remaining=self.turns, reason=self.reason)


class RefusedError(Exception):
    """A suppression or a release that the rules do not allow. Its text says why."""


class SuppressionTable:
    """The suppressions in force. One target may have several, each of which counts down by itself.

    `dump` reads this from another thread, so `all` and `longest` copy a table before they go through it.
    """

    def __init__(self, standing: Iterable[Suppression] = ()) -> None:
        self._by_target: dict[str, dict[tuple[str, str], Suppression]] = {}
        self._size = 0
        for each in standing:
            self._put(each)

    def __len__(self) -> int:
        return self._size

    def all(self) -> list[Suppression]:
        return [each for found in list(self._by_target.values()) for each in list(found.values())]

    def longest(self, targets: Iterable[str]) -> Suppression | None:
        found = (each for target in targets for each in list(self._by_target.get(target, {}).values()))
        return max(found, key=lambda each: (each.turns, each.rank, each.suppressor), default=None)

    def add(self, new: Suppression, target_level: int) -> Suppression:
        """Return the suppression as it is now in force, or raise RefusedError."""
        layer = SubsumptionLayer.of(target_level)
        reason = " ".join(new.reason.split())[:MAX_REASON]
        if new.suppressor == new.target and new.rank != OPERATOR_RANK:
            raise RefusedError(f"{new.suppressor} cannot suppress itself")
        if new.rank <= layer:
            raise RefusedError(
                f"{new.suppressor} ({SubsumptionLayer(new.rank).name}) cannot suppress {new.target} ({layer.name}): "
                "only a strictly higher layer can"
            )
        if not reason:
            raise RefusedError(f"suppressing {new.target} needs a reason")
        if not isinstance(new.turns, int) or new.turns < 1:  # a fraction would never count down to zero
            raise RefusedError(f"turns must be a whole number from 1 to {MAX_TURNS}, not {new.turns!r}")
        earlier = self._by_target.get(new.target, {}).get((new.suppressor, new.origin))
        if earlier is None and len(self) >= MAX_IN_FORCE and new.rank != OPERATOR_RANK:
            raise RefusedError(f"{MAX_IN_FORCE} suppressions stand already; release some or let them expire")
        turns = max(min(new.turns, MAX_TURNS), earlier.turns if earlier else 0)
        return self._put(replace(new, reason=reason, turns=turns))

    def release(self, releaser: str, rank: int, target: str, *, matches: Callable[[str], bool]) -> list[Suppression]:
        """Lift the suppressions of matching targets that `releaser` may lift. Raises RefusedError if there are none."""
        held = self.longest(filter(matches, self._by_target))
        if held is None:
            raise RefusedError(f"{target} is not suppressed")
        lifted = self.remove(lambda each: matches(each.target) and (each.suppressor == releaser or rank > each.rank))
        if not lifted:
            raise RefusedError(f"{releaser} cannot release {target}: only {held.suppressor} or a layer above it can")
        return lifted

    def remove(self, which: Callable[[Suppression], bool]) -> list[Suppression]:
        removed = [each for each in self.all() if which(each)]
        for each in removed:
            del self._by_target[each.target][each.suppressor, each.origin]
            if not self._by_target[each.target]:
                del self._by_target[each.target]
        self._size -= len(removed)
        return removed

    def tick(self) -> list[Suppression]:
        """Count one turn off every suppression, and return those that ran out."""
        for each in self.all():
            self._put(replace(each, turns=each.turns - 1))
        return self.remove(lambda each: each.turns == 0)

    def _put(self, new: Suppression) -> Suppression:
        found = self._by_target.setdefault(new.target, {})
        self._size += (new.suppressor, new.origin) not in found
        found[new.suppressor, new.origin] = new
        return new


class SubsumptionController:
    """The rules of subsumption over ids and levels of your own. It needs no runtime."""

    def __init__(self) -> None:
        self._table = SuppressionTable()

    @staticmethod
    def get_layer_for_level(level: int) -> SubsumptionLayer:
        return SubsumptionLayer.of(level)

    def suppress_agent(
        self,
        suppressor_id: str,
        suppressor_level: int,
        target_id: str,
        target_level: int,
        reason: str,
        turns: int = DEFAULT_TURNS,
    ) -> tuple[bool, str]:
        """Pause an agent of a strictly lower layer, for 10 turns at most. It never shortens an earlier pause."""
        new = Suppression(target_id, suppressor_id, SubsumptionLayer.of(suppressor_level), reason, turns)
        try:
            new = self._table.add(new, target_level)
        except RefusedError as refusal:
            return False, str(refusal)
        return True, f"{target_id} is suppressed for {_turns(new.turns)}"

    def release_suppression(self, releaser_id: str, releaser_level: int, target_id: str) -> tuple[bool, str]:
        """Lift the releaser's own suppressions of the target, and those made from a layer below the releaser's."""
        rank = SubsumptionLayer.of(releaser_level)
        try:
            self._table.release(releaser_id, rank, target_id, matches=lambda target: target == target_id)
        except RefusedError as refusal:
            return False, str(refusal)
        if held := self._table.longest([target_id]):
            return True, f"{target_id} is released by {releaser_id}, but still suppressed by {held.suppressor}"
        return True, f"{target_id} is released"

    def is_suppressed(self, agent_id: str) -> bool:
        return self._table.longest([agent_id]) is not None

    def get_suppression_info(self, agent_id: str) -> SuppressionInfo | None:
        """The suppression of that agent that has longest to run."""
        held = self._table.longest([agent_id])
        return held.info() if held else None

    def get_execution_order(self, agents: Iterable[AgentT]) -> list[AgentT]:
        """Mappings with "id" and "level": highest layer first, as given within a layer, without the suppressed."""
        free = (agent for agent in agents if not self.is_suppressed(agent["id"]))
        return sorted(free, key=lambda agent: -SubsumptionLayer.of(agent["level"]))

    def tick_suppressions(self) -> list[str]:
        """End a turn. Returns the ids that are free again."""
        targets = dict.fromkeys(each.target for each in self._table.tick())
        return [target for target in targets if not self.is_suppressed(target)]

    def format_for_prompt(self, agent_id: str, level: int) -> str:
        """A section for the agent's system prompt: its layer and duties, who can suppress whom, and its status."""
        layer = SubsumptionLayer.of(level)
        below = [other.name for other in SubsumptionLayer if other < layer]
        above = [other.name for other in SubsumptionLayer if other > layer]
        return prompt_section(agent_id, layer, below, above, self._table.longest([agent_id]))


def prompt_section(
    agent: str, layer: SubsumptionLayer, below: list[str], above: list[str], held: Suppression | None
) -> str:
    lines = [
        "## Subsumption",
        f"You are {agent}, on layer {layer.value} ({layer.name}). Your duties: {DUTIES[layer]}.",
        f"You can suppress: {', '.join(below) or 'no one'}.",
        f"You can be suppressed by: {', '.join([*above, 'an operator'])}.",
        f"Status: {describe(held) if held else 'active'}.",
    ]
    if below:
        lines.append(
            f"To pause a lower agent for {DEFAULT_TURNS} turns, write [[SUPPRESS:@target:reason]] in your reply, "
            "outside code fences. To let it go on, write [[RELEASE:@target]]. "
            "@role means every agent of that role, and @role/2 just one."
        )
    return "\n".join(lines)


def describe(held: Suppression) -> str:
    return f"suppressed by {held.suppressor}, {_turns(held.turns)} left ({held.reason})"


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count} turns"
