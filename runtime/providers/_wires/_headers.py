"""Retry-After and the rate-limit headers, which the SDKs do not expose. Header names are in lower case."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import get_args

from runtime._settings import parse_duration
from runtime.providers._wire import Measure, Quota

_MEASURES: tuple[Measure, ...] = get_args(Measure)
_NAMES: list[tuple[Measure, list[str]]] = [
    (measure, [pattern.format(measure=measure, part=part) for part in ("limit", "remaining", "reset")])
    for measure in _MEASURES
    for pattern in ("x-ratelimit-{part}-{measure}", "anthropic-ratelimit-{measure}-{part}")
]
_EPOCH_LIKE = 1e9  # a number of seconds this large is a date


def retry_after(headers: Mapping[str, str], wall_time: float) -> float | None:
    """Seconds to wait. Without a Retry-After, that is until an exhausted limit resets."""
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if (seconds := _seconds(headers.get("retry-after"), headers, wall_time)) is not None:
        return seconds
    return max((each.reset for each in quotas(headers, wall_time) if each.reset and not each.remaining), default=None)


def quotas(headers: Mapping[str, str], wall_time: float) -> list[Quota]:
    found = []
    for measure, (limit_name, remaining_name, reset_name) in _NAMES:
        if (limit := _number(headers.get(limit_name))) and (left := _number(headers.get(remaining_name))) is not None:
            found.append(Quota(measure, limit, min(left, limit), _seconds(headers.get(reset_name), headers, wall_time)))
    return found


def _number(text: str | None) -> float | None:
    """None for what is absent or makes no sense, such as Azure's -1."""
    if text is None:
        return None
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _seconds(text: str | None, headers: Mapping[str, str], wall_time: float) -> float | None:
    """From a number, a Go duration ("6m0s"), an RFC 3339 time or an HTTP date."""
    if not text:
        return None
    try:
        seconds = parse_duration(text)
    except ValueError:
        moment = _moment(text, datetime.fromisoformat) or _moment(text, parsedate_to_datetime)
    else:
        if seconds < _EPOCH_LIKE:
            return seconds
        moment = seconds
    return None if moment is None else max(0.0, moment - _servers_time(headers, wall_time))


def _servers_time(headers: Mapping[str, str], wall_time: float) -> float:
    """Our clock is finer than the Date header, so it is trusted unless the two disagree."""
    stated = _moment(headers.get("date", ""), parsedate_to_datetime)
    return stated if stated is not None and abs(stated - wall_time) > 2 else wall_time


def _moment(text: str, parse: Callable[[str], datetime]) -> float | None:
    try:
        moment = parse(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
