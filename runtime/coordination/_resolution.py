"""Settling conflicts between recommendations, as argumentation theory's grounded semantics does.

A conflict is an attack by the higher-ranked side, and a recommendation stands unless one that stands attacks it.
Attacks only go down in rank, so one pass in order of rank decides all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from runtime._values import Value
from runtime.coordination._aggregate import Aggregate, Conflict, Ranked, Standing, mostly_shared, top
from runtime.coordination._matching import Dispute, Matching
from runtime.coordination._team import Strategy

Method = Literal["priority", "compromise", "sequence", "unopposed", "moot"]

_NO_EFFECT = "It overrules nothing"


class Resolution(Value):
    """One conflict, settled. `winner` has the higher standing; `preferred` is its advice, and `yielded` the other's.

    By "priority" those in `affected` are overruled, and by "sequence" they come after `preferred`: they are the advice
    that yielded, from whoever ranks below the winner. By "compromise" both stay. A conflict is "unopposed" if a side
    has no advice at stake, and "moot" if a side's was overruled in another. If `guessed`, shared words chose
    what is at stake.
    """

    conflict: Conflict
    method: Method
    winner: str
    loser: str
    preferred: Ranked | None
    yielded: Ranked | None
    affected: tuple[Ranked, ...] = ()
    guessed: bool = False
    decision: str
    rationale: str


class Settlement:
    """All the conflicts of a set of reports, settled.

    Attributes:
        resolutions: In the order of the matching's disputes.
        overruled: Each recommendation that does not stand, with the highest-ranked one that overrules it.
        final: The top few of those that stand.
        warnings: Where the outcome rests on a guess or on a name, and the conflicts that it leaves open.
    """

    def __init__(
        self, recommendations: Mapping[str, Sequence[Ranked]], summary: Aggregate, matching: Matching, how: Strategy
    ) -> None:
        self.overruled: dict[Ranked, Ranked] = {}
        self.warnings: list[str] = []
        self._standings = {standing.name: standing for standing in summary.specialists}
        self._rank = {name: rank for rank, name in enumerate(self._standings)}
        self._synergies = {frozenset(each.between): each for each in reversed(summary.synergies)}  # the strongest
        self._advice, self._strategy = matching.advice, how
        self._urgency = {item: item.priority for name in self._standings for item in recommendations[name]}
        self._givers: dict[str, list[Ranked]] = {}
        for item in self._urgency:
            self._givers.setdefault(self._advice(item), []).append(item)

        in_order = sorted(enumerate(matching.disputes), key=lambda each: self._rank[self._sides(each[1])[0]])
        affected = {number: self._attack(dispute) for number, dispute in in_order}
        self.resolutions = [self._explain(dispute, affected[n]) for n, dispute in enumerate(matching.disputes)]
        # The sort is stable, so a recommendation that was moved comes after the one that it yielded to.
        standing = (item for item in self._urgency if item not in self.overruled)
        self.final = top(sorted(standing, key=lambda item: -self._urgency[item]), self._advice)
        if matching.synonyms is None:
            self._note_paraphrases()

    def _sides(self, dispute: Dispute) -> list[str]:
        """The winner, and the loser, who may have given no report."""
        return sorted(dispute.conflict.between, key=lambda name: self._rank.get(name, len(self._rank)))

    def _at_stake(self, dispute: Dispute) -> tuple[list[Ranked], list[Ranked]]:
        """The winner's advice and the loser's, with what stands first. No advice yields to one who gives it too."""
        winner, loser = self._sides(dispute)
        items = sorted(dispute.at_stake, key=self.overruled.__contains__)
        contested = (x for x in items if all(each.specialist != winner for each in self._givers[self._advice(x)]))
        return [item for item in items if item.specialist == winner], [x for x in contested if x.specialist == loser]

    def _method(self, conflict: Conflict) -> Method:
        if self._strategy == "priority_based" or (self._strategy == "hybrid" and conflict.severity == "high"):
            return "priority"
        return "compromise" if frozenset(conflict.between) in self._synergies else "sequence"

    def _attack(self, dispute: Dispute) -> tuple[Ranked, ...]:
        """Overrule or move the loser's advice. Call it in order of rank, so that the winner's own fate is known."""
        (ours, theirs), method = self._at_stake(dispute), self._method(dispute.conflict)
        if not ours or ours[0] in self.overruled or method == "compromise":
            return ()
        givers = dict.fromkeys(each for item in theirs for each in self._givers[self._advice(item)])
        affected = tuple(each for each in givers if self._rank[each.specialist] > self._rank[ours[0].specialist])
        for item in affected:
            if method == "priority":
                self.overruled.setdefault(item, ours[0])
            else:
                self._urgency[item] = min(self._urgency[item], self._urgency[ours[0]])
        return affected

    def _explain(self, dispute: Dispute, affected: tuple[Ranked, ...]) -> Resolution:
        conflict, (winner, loser) = dispute.conflict, self._sides(dispute)
        preferred, yielded = (next(iter(side), None) for side in self._at_stake(dispute))
        stand = [_quoted(item) for item in (preferred, yielded) if item and item not in self.overruled]
        decision, method = f"Follow {stand[0]}" if stand else _NO_EFFECT, self._method(conflict)
        pair = f"{winner} and {loser}"
        if not (preferred and yielded):
            method = "unopposed"
            if loser not in self._standings:
                rationale = f"{loser} gave no report"
            elif preferred and any(item.specialist == loser for item in dispute.at_stake):
                decision, rationale = _NO_EFFECT, f"{winner} too gives the advice of {loser} that is at stake"
            else:
                decision, rationale = _NO_EFFECT, f"{loser if preferred else winner} has no advice at stake"
            self.warnings.append(f"the conflict of {pair} is not settled, since {rationale}: {conflict.description}")
        elif preferred in self.overruled or (yielded in self.overruled and method != "priority"):
            fallen = preferred if preferred in self.overruled else yielded
            method, rationale = "moot", f"{_quoted(fallen)} is overruled by {_quoted(self.overruled[fallen])}"
        elif method == "compromise":
            synergy = self._synergies[frozenset(conflict.between)]
            decision = f"Combine {_quoted(preferred)} with {_quoted(yielded)}"
            rationale = f"they share a synergy of strength {synergy.strength:g}: {synergy.description}"
        else:
            rationale = _why_ahead(self._standings[winner], self._standings[loser])
            for other in (self._standings[each.specialist] for each in affected):
                if other.order[:-1] == self._standings[winner].order[:-1]:
                    self.warnings.append(f"{_why_ahead(self._standings[winner], other)}; give one a higher priority")
            if method == "priority":
                decision = f"Follow {_quoted(preferred)}, not {_quoted(yielded)}"
                self._note_if_still_given(yielded, winner)
            else:
                decision = f"First {_quoted(preferred)}, then {_quoted(yielded)}"
                rationale = f"they share no synergy, and {rationale}"
        guessed = dispute.guessed and method != "unopposed" and self._method(conflict) != "compromise"
        if guessed and preferred and yielded:
            guess = f"{_quoted(preferred)} against {_quoted(yielded)}"
            self.warnings.append(
                f"shared words only guess at what {pair} differ on: {guess}; a team's arbiter can tell"
            )
        return Resolution(
            conflict=conflict,
            method=method,
            winner=winner,
            loser=loser,
            preferred=preferred,
            yielded=yielded,
            affected=() if method == "moot" else affected,
            guessed=guessed,
            decision=decision,
            rationale=rationale,
        )

    def _note_if_still_given(self, yielded: Ranked, winner: str) -> None:
        if given := next((each for each in self._givers[self._advice(yielded)] if each not in self.overruled), None):
            why = _why_ahead(self._standings[given.specialist], self._standings[winner])
            self.warnings.append(f"{winner} objects to {_quoted(given)}, which stands, since {why}")

    def _note_paraphrases(self) -> None:
        """Warn of advice that stands but is like some that was overruled. Words cannot tell that from its opposite."""
        for item in self.final:
            for fallen, by in self.overruled.items():
                is_below = self._rank[item.specialist] > self._rank[by.specialist]
                if is_below and item.specialist != fallen.specialist and mostly_shared(item.title, fallen.title):
                    may_be = f"{_quoted(item)} stands, but may be the overruled {_quoted(fallen)} in other words"
                    self.warnings.append(f"{may_be}; a team's arbiter can tell")
                    break


def _quoted(item: Ranked) -> str:
    return f'"{item.title}" ({item.specialist})'


def _why_ahead(winner: Standing, loser: Standing) -> str:
    if winner.layer != loser.layer:
        return f"{winner.name} is on a higher layer than {loser.name} ({winner.layer.name} over {loser.layer.name})"
    if winner.priority != loser.priority:
        return f"{winner.name} has a higher priority than {loser.name} ({winner.priority} over {loser.priority})"
    if winner.confidence != loser.confidence:
        return f"{winner.name} is more confident than {loser.name} ({winner.confidence:g} over {loser.confidence:g})"
    return f"{winner.name} and {loser.name} are equal in layer, priority and confidence, so their names decide"
