"""Which recommendations each conflict is about, as far as shared words can tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runtime.coordination._aggregate import Conflict, Ranked, closest, plain


@dataclass(frozen=True, slots=True)
class Dispute:
    """A conflict, with both sides' recommendations that are at stake.

    If `guessed`, words chose them among several, or found nothing to go by.
    """

    conflict: Conflict
    at_stake: tuple[Ranked, ...]
    guessed: bool = False


@dataclass(frozen=True, slots=True)
class Matching:
    """What is at stake in each conflict. Only an arbiter gives `synonyms`: titles that are the same advice."""

    disputes: Sequence[Dispute]
    synonyms: Mapping[str, str] | None = None

    def advice(self, item: Ranked) -> str:
        """A text that is equal for recommendations that give the same advice."""
        title = plain(item.title)
        return (self.synonyms or {}).get(title, title)


def by_words(conflict: Conflict, recommendations: Mapping[str, Sequence[Ranked]]) -> Dispute:
    """On each side, the recommendation that shares the most words with the conflict, else the most urgent.

    Advice that both sides give is not what they differ on.
    """
    one, other = (recommendations.get(name, ()) for name in conflict.between)
    agreed = {plain(item.title) for item in one} & {plain(item.title) for item in other}
    sides = [[item for item in side if plain(item.title) not in agreed] or side for side in (one, other)]
    matches = [(closest(conflict.description, side), side[0]) for side in sides if side]
    had_choice = any(len({plain(item.title) for item in side}) > 1 for side in sides)
    guessed = had_choice or not any(match for match, _ in matches)
    return Dispute(conflict, tuple(match or most_urgent for match, most_urgent in matches), guessed)
