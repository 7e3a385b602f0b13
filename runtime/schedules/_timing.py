"""The instants that a schedule names, in Unix time. It reads no clock.

cronsim finds the matching wall-clock times, and they are placed in the zone here. Given the zone itself, cronsim 2.9
passes over some times after a half-hour change, such as 02:45 for "45 * * * *" on Lord Howe Island.
"""

from __future__ import annotations

import math
import zoneinfo
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from difflib import get_close_matches

from cronsim import CronSim, CronSimError

_NICKNAMES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
_FIELD_VALUES = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31 or L, and a day that the month has",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or SUN-SAT",
}
_LONGEST_CRON = 1000
_ANY_TIME = datetime(2001, 1, 1)
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


def parse_cron(text: str) -> str:
    """The expression in its plainest spelling. Raises ValueError with the cause and the remedy."""
    if len(text) > _LONGEST_CRON:
        raise ValueError(f"a cron expression has at most {_LONGEST_CRON:,} characters; use ranges and steps")
    cron = " ".join(text.upper().split())
    cron = _NICKNAMES.get(cron, cron)
    if len(cron.split()) != 5:
        remedy = 'such as "0 2 * * *"; for seconds, use every'
        raise ValueError(
            f"{text!r:.80} does not have five fields; write minute, hour, day, month and weekday, {remedy}"
        )
    try:
        next(CronSim(cron, _ANY_TIME))
    except CronSimError as error:
        field = str(error).removeprefix("Bad ")
        remedy = f"write * or {_FIELD_VALUES[field]}, alone or in a list (a,b), a rising range (a-b) or steps (*/n)"
        raise ValueError(f"{text!r:.80} has a bad {field}; {remedy}") from None
    except StopIteration:
        raise ValueError(f"{text!r:.80} never fires; no date has that day, month and weekday, so change one") from None
    return cron


def find_zone(name: str) -> zoneinfo.ZoneInfo:
    """Raises ValueError with the remedy."""
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        zones = sorted(zoneinfo.available_timezones())
    known = {spelling.casefold(): zone for zone in zones for spelling in (zone.rpartition("/")[2], zone)}
    close = get_close_matches(name[:80].casefold(), known, n=1, cutoff=0.85)
    is_offset = "+" in name or name[-1:].isdigit()  # the zone Etc/GMT+2 is two hours behind UTC, so it is no remedy
    remedy = f"did you mean {known[close[0]]!r}?" if close and not is_offset else 'name one such as "Europe/Paris"'
    raise ValueError(f"there is no time zone {name!r:.80}; {remedy}")


@dataclass(frozen=True, slots=True)
class Timing:
    """A checked `cron` in a zone, or else a period of `every` seconds."""

    cron: str | None
    every: float | None
    timezone: str

    def __str__(self) -> str:
        """Equal for timings that name the same instants in the same way."""
        return f"{self.cron} {self.timezone}" if self.cron else f"every {self.every:.0f}"

    @classmethod
    def parse(cls, text: str) -> Timing:
        """From its `str`. Raises ValueError."""
        head, _, tail = text.rpartition(" ")
        return cls(None, int(tail), "UTC") if head == "every" else cls(parse_cron(head), None, find_zone(tail).key)

    def in_words(self) -> str:
        if self.cron:
            return f"{CronSim(self.cron, _ANY_TIME).explain()} ({self.timezone})"
        period = int(self.every or 1)
        unit, amount = next((unit, period // seconds) for unit, seconds in _UNITS if period % seconds == 0)
        return f"Every {unit}" if amount == 1 else f"Every {amount:,} {unit}s"

    def local(self, instant: float) -> datetime:
        return datetime.fromtimestamp(instant, zoneinfo.ZoneInfo(self.timezone))

    def next(self, after: float) -> float:
        """The first instant that is later than `after`."""
        if self.every:
            return float((after // self.every + 1) * self.every)
        local = self.local(math.floor(after))
        wall = local.replace(tzinfo=None, fold=0)
        found = [self._instants(wall, fold=0)]
        if self._is_hourly and (repeated := local.replace(fold=1).timestamp() - local.replace(fold=0).timestamp()):
            found.append(self._instants(wall - timedelta(seconds=repeated), fold=1))
        return min(next((each for each in instants if each > after), math.inf) for instants in found)

    def latest(self, after: float, until: float, most: int) -> list[float]:
        """The last `most` instants in (after, until], in order. It looks back no further than it must."""
        span = 60.0
        while True:
            instant, found = (start := max(after, until - span)), []
            while (instant := self.next(instant)) <= until:
                found.append(instant)
            if len(found) >= most or start == after:
                return found[-most:]
            span *= 2

    @property
    def _is_hourly(self) -> bool:
        """It names no hour, so it keeps to real hours when the clocks change."""
        return (self.cron or "").split()[1] == "*"

    def _instants(self, after: datetime, fold: int) -> Iterator[float]:
        zone = zoneinfo.ZoneInfo(self.timezone)
        for wall in CronSim(self.cron or "", after):
            early, late = (wall.replace(tzinfo=zone, fold=each).timestamp() for each in (0, 1))
            if early <= late:
                yield late if fold else early
            elif not self._is_hourly:  # the clocks skip it, at some moment between its two readings
                seconds = range(int(late), int(early) + 1)
                yield seconds[bisect_left(seconds, wall, key=lambda at: self.local(at).replace(tzinfo=None))]
