"""Who may suppress whom, for how long, and who may release."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from runtime.subsumption._layers import DUTIES, SubsumptionLayer

DEFAULT_TURNS = 3
MAX_TURNS = 10
MAX_STANDING = 10_000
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
    """One act. `rank` is the suppressor's layer, or OPERATOR_RANK; `origin` is the task that it lapses with."""

    target: str
    suppressor: str
    rank: int
    reason: str
    turns: int
    origin: str = ""

    def info(self) -> SuppressionInfo:
        return SuppressionInfo(suppressor_id=self.suppressor, turns_remaining=self.turns, reason=self.reason)


class RefusedError(Exception):
    """An act that the rules do not allow. Its text says why."""


class Ledger:
    """The suppressions that stand. Several may stand on one target, each running down by itself.

    `dump` reads this from another thread, so `all` and `longest` copy a table before they go through it.
    """

    def __init__(self, standing: Iterable[Suppression] = ()) -> None:
        self._by_target: dict[str, dict[tuple[str, str], Suppression]] = {}
        self._size = 0
        for act in standing:
            self._put(act)

    def __len__(self) -> int:
        return self._size

    def all(self) -> list[Suppression]:
        return [act for acts in list(self._by_target.values()) for act in list(acts.values())]

    def longest(self, targets: Iterable[str]) -> Suppression | None:
        acts = (act for target in targets for act in list(self._by_target.get(target, {}).values()))
        return max(acts, key=lambda act: (act.turns, act.rank, act.suppressor), default=None)

    def add(self, act: Suppression, target_level: int) -> Suppression:
        """Return the act as it now stands, or raise RefusedError."""
        layer = SubsumptionLayer.of(target_level)
        reason = " ".join(act.reason.split())[:MAX_REASON]
        if act.suppressor == act.target and act.rank != OPERATOR_RANK:
            raise RefusedError(f"{act.suppressor} cannot suppress itself")
        if act.rank <= layer:
            raise RefusedError(
                f"{act.suppressor} ({SubsumptionLayer(act.rank).name}) cannot suppress {act.target} ({layer.name}): "
                "only a strictly higher layer can"
            )
        if not reason:
            raise RefusedError(f"suppressing {act.target} needs a reason")
        if not isinstance(act.turns, int) or act.turns < 1:  # a fraction would never count down to zero
            raise RefusedError(f"turns must be a whole number from 1 to {MAX_TURNS}, not {act.turns!r}")
        earlier = self._by_target.get(act.target, {}).get((act.suppressor, act.origin))
        if earlier is None and len(self) >= MAX_STANDING and act.rank != OPERATOR_RANK:
            raise RefusedError(f"{MAX_STANDING} suppressions stand already; release some or let them expire")
        turns = max(min(act.turns, MAX_TURNS), earlier.turns if earlier else 0)
        return self._put(replace(act, reason=reason, turns=turns))

    def release(self, releaser: str, rank: int, target: str, *, matches: Callable[[str], bool]) -> list[Suppression]:
        """Lift what `releaser` may of the acts on the targets that match, or raise RefusedError if that is none."""
        held = self.longest(filter(matches, self._by_target))
        if held is None:
            raise RefusedError(f"{target} is not suppressed")
        lifted = self.remove(lambda act: matches(act.target) and (act.suppressor == releaser or rank > act.rank))
        if not lifted:
            raise RefusedError(f"{releaser} cannot release {target}: only {held.suppressor} or a layer above it can")
        return lifted

    def remove(self, which: Callable[[Suppression], bool]) -> list[Suppression]:
        removed = [act for act in self.all() if which(act)]
        for act in removed:
            del self._by_target[act.target][act.suppressor, act.origin]
            if not self._by_target[act.target]:
                del self._by_target[act.target]
        self._size -= len(removed)
        return removed

    def tick(self) -> list[Suppression]:
        """Count one turn off every act, and return those that ran out."""
        for act in self.all():
            self._put(replace(act, turns=act.turns - 1))
        return self.remove(lambda act: act.turns == 0)

    def _put(self, act: Suppression) -> Suppression:
        acts = self._by_target.setdefault(act.target, {})
        self._size += (act.suppressor, act.origin) not in acts
        acts[act.suppressor, act.origin] = act
        return act


class SubsumptionController:
    """The rules of subsumption over ids and levels of your own. It needs no runtime."""

    def __init__(self) -> None:
        self._ledger = Ledger()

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
        act = Suppression(target_id, suppressor_id, SubsumptionLayer.of(suppressor_level), reason, turns)
        try:
            act = self._ledger.add(act, target_level)
        except RefusedError as refusal:
            return False, str(refusal)
        return True, f"{target_id} is suppressed for {_turns(act.turns)}"

    def release_suppression(self, releaser_id: str, releaser_level: int, target_id: str) -> tuple[bool, str]:
        """Lift the releaser's own suppressions of the target, and those made from a layer below the releaser's."""
        rank = SubsumptionLayer.of(releaser_level)
        try:
            self._ledger.release(releaser_id, rank, target_id, matches=lambda target: target == target_id)
        except RefusedError as refusal:
            return False, str(refusal)
        if held := self._ledger.longest([target_id]):
            return True, f"{target_id} is released by {releaser_id}, but still suppressed by {held.suppressor}"
        return True, f"{target_id} is released"

    def is_suppressed(self, agent_id: str) -> bool:
        return self._ledger.longest([agent_id]) is not None

    def get_suppression_info(self, agent_id: str) -> SuppressionInfo | None:
        """The suppression of that agent that has longest to run."""
        held = self._ledger.longest([agent_id])
        return held.info() if held else None

    def get_execution_order(self, agents: Iterable[AgentT]) -> list[AgentT]:
        """Mappings with "id" and "level": highest layer first, as given within a layer, without the suppressed."""
        free = (agent for agent in agents if not self.is_suppressed(agent["id"]))
        return sorted(free, key=lambda agent: -SubsumptionLayer.of(agent["level"]))

    def tick_suppressions(self) -> list[str]:
        """End a turn. Returns the ids that are free again."""
        targets = dict.fromkeys(act.target for act in self._ledger.tick())
        return [target for target in targets if not self.is_suppressed(target)]

    def format_for_prompt(self, agent_id: str, level: int) -> str:
        """A section for the agent's system prompt: its layer and duties, who can suppress whom, and its status."""
        layer = SubsumptionLayer.of(level)
        below = [other.name for other in SubsumptionLayer if other < layer]
        above = [other.name for other in SubsumptionLayer if other > layer]
        return prompt_section(agent_id, layer, below, above, self._ledger.longest([agent_id]))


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


def describe(act: Suppression) -> str:
    return f"suppressed by {act.suppressor}, {_turns(act.turns)} left ({act.reason})"


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count} turns"
