"""Finds the time of day in a prompt. A time that is part of the task, such as a booking's, is left alone."""

from __future__ import annotations

import re
from datetime import UTC, datetime

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_PIECE = rf"""(?:
    \d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\ ?[ap]\.?m\b)?(?:\ ?(?:z|utc|gmt)\b)?(?:[+-]\d\d:?\d\d)?
  | \d{{4}}[-/]\d\d[-/]\d\d | \d\d?[./]\d\d?[./]\d{{4}}
  | {_MONTH}\ +{_DAY}\b(?:,?\ \d{{4}})? | {_DAY}\ {_MONTH}(?:,?\ \d{{4}})?
  | (?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\b
)"""
_TIME = re.compile(rf"(?<![\w#-]){_PIECE}(?:(?:t|,?\ (?:at\ |on\ )?){_PIECE})*(?![\w-])", re.IGNORECASE | re.VERBOSE)
_UNIX_TIME = re.compile(r"\b\d{10}(?:\.\d+|\d{3})?\b")
_SAYS_NOW = re.compile(
    r"""\b(?: now(?:\ is)? | it\ is | it's | today\ is | the\ (?:date|time|date\ and\ time|time\ of\ day)\ is
      | (?:current|local|today's)\ (?:utc\ |local\ )?(?:date|time)(?:time|stamp|\ and\ time)?(?:\ is)?
    )(?:\ currently)?[\s:=,("']*$""",
    re.IGNORECASE | re.VERBOSE,
)
_HOUR_AND_MINUTE = re.compile(r"(\d\d?):(\d\d)")
_MINUTES_OLD = 10


def without_times(text: str) -> str:
    return _TIME.sub("<time>", text)


def without_clock_readings(text: str, now: float) -> str:
    """Without each time that the words before it call the present, or that is the present, here or in UTC."""
    clocks = datetime.fromtimestamp(now, UTC), datetime.fromtimestamp(now, UTC).astimezone()

    def hide(found: re.Match[str]) -> str:
        said_so = _SAYS_NOW.search(found.string[max(found.start() - 50, 0) : found.start()])
        return "<time>" if said_so or any(_shows(found[0], each) for each in clocks) else found[0]

    return _UNIX_TIME.sub(hide, _TIME.sub(hide, text))


def _shows(time: str, clock: datetime) -> bool:
    if not (found := _HOUR_AND_MINUTE.search(time)):
        return time == clock.date().isoformat()
    age = (clock.hour - int(found[1])) * 60 + clock.minute - int(found[2])
    return age % (720 if time.lower().endswith("m") else 1440) <= _MINUTES_OLD
