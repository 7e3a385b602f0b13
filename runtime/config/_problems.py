"""What is wrong with a config, in words that name the key and the remedy, and never a secret."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from runtime._settings import suggest
from runtime.errors import UsageError

Location = tuple[str | int, ...]

# A well-known prefix, a long run of letters and digits, a UUID, or the password in a URL.
_LIKE_A_KEY = re.compile(
    r"\b(?:sk|pk|gsk|hf|xai|key)[-_][\w-]{8,}"
    r"|(?<![\w-])[\w-]*?(?=[A-Za-z]*\d)[A-Za-z\d]{20,}[\w-]*"
    r"|\b[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b"
    r"|(?<=://)[^/\s]+(?=@)"
)
_KEY_NAMES = re.compile(r"(api_?)?(key|token|secret|password)", re.IGNORECASE)
_LONGEST_MESSAGE = 600
_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "text, in quotes",
    "path": "a path, in quotes",
    "tuple": "a [list]",
    "list": "a [list]",
    "dict": "a [section]",
    "model": "a [section]",
}


class Problem(NamedTuple):
    location: Location
    message: str

    def __str__(self) -> str:
        text = f"{_dotted(self.location)}: {self.message}" if self.location else self.message
        return _LIKE_A_KEY.sub("<hidden>", text[:_LONGEST_MESSAGE])


class ConfigError(UsageError):
    """A config that cannot be used. `problems` has one line for each thing that is wrong."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__("bad_config", "\n".join(self.problems))

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self.problems,)


def config_error(path: Path | None, problems: Iterable[Problem]) -> ConfigError:
    return ConfigError(f"{path}: {problem}" if path else str(problem) for problem in problems)


def explain(error: ErrorDetails, location: Location, root: type[BaseModel]) -> Problem:
    """One of pydantic's errors, reworded for someone who wrote TOML."""
    kind, context = error["type"], error.get("ctx", {})
    if kind == "extra_forbidden":
        return Problem(location, unknown_key(location, root))
    if kind == "missing":
        return Problem(location, f"{error['loc'][-1]} is missing; add it")
    if kind == "value_error":
        return Problem(location, str(context["error"]))
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        return Problem(location, f"not a known value; {suggest(str(error['input']), choices)}")
    subject, _, fault = kind.partition("_")
    if subject in _EXPECTED and fault in ("type", "parsing", "from_float"):
        return Problem(location, f"it must be {_EXPECTED[subject]}")
    return Problem(location, error["msg"].replace("Input should", "it must"))


def unknown_key(location: Location, root: type[BaseModel]) -> str:
    name, model = str(location[-1]), _model_at(location[:-1], root)
    known = [key for key, field in model.model_fields.items() if not field.exclude and (model, key) != (root, "path")]
    if _KEY_NAMES.fullmatch(name) and (variables := [field for field in known if field.endswith("_env")]):
        instead = next((field for field in variables if "key" in field or "token" in field), variables[0])
        return f"secrets do not go in this file; put it in an environment variable, and name that in {instead}"
    homes = [
        f"[{section}]" if field.annotation is inner else f"[{section}.NAME]"
        for section, field in root.model_fields.items()
        for inner in _models_in(field.annotation)
        if name in inner.model_fields
    ]
    remedy = suggest(name, known)
    if homes and not remedy.startswith("did you mean"):
        remedy = f"it belongs under {' or '.join(homes)}"
    return f"unknown {'key' if len(location) > 1 or homes else 'section'}; {remedy}"


def number_expected(location: Location, root: type[BaseModel]) -> str | None:
    field = _model_at(location[:-1], root).model_fields.get(str(location[-1]))
    kinds = set(_types_in(field.annotation)) if field else set()
    return _EXPECTED["int"] if int in kinds else _EXPECTED["float"] if float in kinds else None


def _model_at(location: Location, model: type[BaseModel]) -> type[BaseModel]:
    parts = iter(location)
    for part in parts:
        field = model.model_fields.get(str(part))
        if field and (inner := next(_models_in(field.annotation), None)):
            model = inner
            if getattr(field.annotation, "__origin__", None) is dict:
                next(parts, None)  # the user's own name, which may happen to be a field's
    return model


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    return (kind for kind in _types_in(annotation) if issubclass(kind, BaseModel))


def _types_in(annotation: object) -> Iterator[type]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _types_in(argument)
    elif isinstance(annotation, type):
        yield annotation


def _dotted(location: Location) -> str:
    def written(part: str | int) -> str:
        if isinstance(part, int):
            return f"[{part}]"
        return f".{part}" if re.fullmatch(r"[\w-]+", part) else f".{json.dumps(part, ensure_ascii=False)}"

    return "".join(map(written, location)).removeprefix(".")
