"""Moments, as people type them."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from runtime._settings import parse_duration
from runtime.errors import UsageError

Moment = float | str | datetime | date | timedelta

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_CLOCK = re.compile(r"(\d\d?)(?::(\d\d)(?::(\d\d))?)? ?(am|pm)?")
_LATEST = 1e11  # so that milliseconds are not taken for seconds


def parse_moment(name: str, given: Moment, now: float, *, end_of_day: bool = False) -> float:
    """Unix time. A time with no offset is local, and a day with no time stands for its start or its end."""
    with suppress(ValueError, OverflowError, OSError):
        match _from_text(given.strip().lower(), now) if isinstance(given, str) else given:
            case datetime() as moment:
                return moment.timestamp()
            case date() as day:
                return datetime.combine(day + timedelta(days=end_of_day), time()).timestamp()
            case timedelta() as ago:
                return now - ago.total_seconds()
            case int() | float() as seconds if 0 <= seconds < _LATEST:
                return float(seconds)
    forms = '"2h", "yesterday 22:00", "monday", "14:30", "2030-01-31", "2030-01-31T14:30Z", or Unix seconds'
    raise UsageError("bad_request", f"{name}: {given!r:.80} is not a time; write one such as {forms}")


def _from_text(text: str, now: float) -> Moment:
    if re.fullmatch(r"\d{9,}(\.\d*)?", text):
        return float(text)
    if text == "now":
        return now
    with suppress(ValueError):
        if re.search("[a-z]", amount := text.removesuffix("ago")):  # a bare number could be anything
            return timedelta(seconds=parse_duration(amount))
    today = date.fromtimestamp(now)
    with suppress(ValueError):
        moment = datetime.combine(today, _time_of_day(text))
        return moment if moment.timestamp() <= now else moment - timedelta(days=1)
    with suppress(ValueError):
        day, _, clock = text.partition(" ")
        return datetime.combine(_day(day, today), _time_of_day(clock.strip())) if clock else _day(day, today)
    return datetime.fromisoformat(re.sub(" ?utc$", "z", text).upper())


def _day(word: str, today: date) -> date:
    days_ago = {"today": 0, "yesterday": 1}
    for number, name in enumerate(_WEEKDAYS):
        days_ago[name] = days_ago[name[:3]] = (today.weekday() - number) % 7
    return today - timedelta(days=days_ago[word]) if word in days_ago else date.fromisoformat(word)


def _time_of_day(text: str) -> time:
    match = _CLOCK.fullmatch(text)
    if not match or not (match[2] or match[4]) or (match[4] and not 1 <= int(match[1]) <= 12):
        raise ValueError(text)
    hour = int(match[1]) % 12 + 12 * (match[4] == "pm") if match[4] else int(match[1])
    return time(hour, int(match[2] or 0), int(match[3] or 0))
