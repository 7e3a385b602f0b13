"""What the settings models of every layer share."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from datetime import timedelta
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

_UNITS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "m min mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86400.0: "d day days",
    604800.0: "w week weeks",
}
_SECONDS_IN = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_AMOUNT = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*")


class Settings(BaseModel):
    """The base of every settings model. It is immutable, and a misspelt key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)


def parse_duration(value: object) -> float:
    """Seconds from 30, "30s", "1.5m", "2 min", "1h 30m" or a timedelta."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    text = str(value).strip().lower()
    amounts = _AMOUNT.findall(text)
    if amounts and not _AMOUNT.sub("", text):
        if len(amounts) == 1 and not amounts[0][1]:
            return float(amounts[0][0])
        if all(unit in _SECONDS_IN for _, unit in amounts):
            return sum(float(number) * _SECONDS_IN[unit] for number, unit in amounts)
    raise ValueError(f'{value!r} is not a duration; write seconds, or a number and a unit, such as "30s" or "1.5m"')


def one_or_many(value: object) -> object:
    """Let a list setting be given as its single item."""
    return (value,) if isinstance(value, str) or callable(value) else value


def _words(command: object) -> object:
    if isinstance(command, list | tuple):
        return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in command]
    return shlex.split(command) if isinstance(command, str) else command


def name_of(what: str) -> AfterValidator:
    """The check of a name that becomes the role in a key."""

    def check(name: str) -> str:
        if not re.fullmatch(r"[^\W_][\w.-]{0,63}", name):
            remedy = "use a letter or digit, then up to 63 of those or of '_', '.' and '-'"
            raise ValueError(f"{name!r} cannot name {what}; {remedy}")
        return name

    return AfterValidator(check)


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the closest known one, else all of them."""
    import difflib

    names = {candidate.casefold(): candidate for candidate in sorted(known)}
    if close := difflib.get_close_matches(name.casefold(), names, n=1):
        return f"did you mean {names[close[0]]!r}?"
    return f"choose from {', '.join(names.values())}" if names else "none is defined"


Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, allow_inf_nan=False)]
Names = Annotated[tuple[str, ...], BeforeValidator(one_or_many)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
"""A program and its arguments, or one text that is split as a shell would."""
Objects = Annotated[
    tuple[Any, ...], BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
]
"""Objects of the user's, or their "module:name"."""
