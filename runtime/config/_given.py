"""The settings that a program gives as arguments, and how they go on top of a config."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from runtime._settings import Settings
from runtime.errors import UsageError

from ._model import NAMED_SECTIONS, Config
from ._references import check_references

S = TypeVar("S", bound=Settings)


def given_settings(**sections: Any) -> Config:
    """Raises UsageError, where Config raises pydantic's error."""
    try:
        return Config.model_validate(sections)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(str(part) for part in problem["loc"] if part != "[key]")
        raise UsageError("bad_config", f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None


def with_given(config: Config | str | os.PathLike[str] | None, given: Config) -> Config:
    """What is given wins, except that middleware goes inside the config's."""
    base = config if isinstance(config, Config) else Config() if config is None else _load(Path(config))
    tables = {name: getattr(base, name) | getattr(given, name) for name in NAMED_SECTIONS}
    middleware = {id(each): each for each in (*base.runtime.middleware, *given.runtime.middleware)}
    runtime = _overlaid(base.runtime, given.runtime).model_copy(update={"middleware": tuple(middleware.values())})
    merged = base.model_copy(update=tables | {"runtime": runtime, "limits": _overlaid(base.limits, given.limits)})
    if given.runtime.middleware or given.roles or given.teams or given.actors or given.schedules:
        check_references(merged)
    return merged


def _load(path: Path) -> Config:
    from ._load import load_config  # only a program with a file needs the reader

    return load_config(path)


def _overlaid(base: S, given: S) -> S:
    return base.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})
