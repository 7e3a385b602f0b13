"""One process's part of the configured limits, where several use one provider or key."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.providers._settings import RateSettings


@dataclass(frozen=True, slots=True)
class Share:
    """One of `among` equal parts. `rank`, from 0, decides which get the places that do not divide."""

    among: int = 1
    rank: int = 0

    def of_rates(self, limits: RateSettings) -> RateSettings:
        rates = {name: getattr(limits, name) for name in RateSettings.model_fields}
        return RateSettings.model_construct(**{name: rate and rate / self.among for name, rate in rates.items()})

    def of_places(self, places: int) -> int:
        """At least one, so with fewer places than processes the parts add up to more than the whole."""
        return max(1, places // self.among + (self.rank < places % self.among))


WHOLE = Share()
