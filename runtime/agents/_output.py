"""Answers that must be JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError

from runtime._near_misses import Misnamed, misnamed_keys

_FENCE_OPENING = re.compile(r"```[A-Za-z]*")
# With these, one part of a schema does not know all the keys of its object.
_COMPOSING = ('"allOf"', '"if"', '"dependentSchemas"', '"patternProperties"')


class Doubtful(ValueError):
    """A fault that may be none. It goes back to the model once, and an answer that still has it is accepted."""


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """The JSON that an answer must be. `validate` raises ValueError with a reason that the model can act on."""

    schema: dict[str, Any]
    validate: Callable[[str], object]

    @classmethod
    def of(cls, model: type[BaseModel]) -> OutputFormat:
        return cls(
            model.model_json_schema(), lambda text: check_keys(model.model_validate_json(text), json.loads(text))
        )

    @classmethod
    def of_schema(cls, schema: dict[str, Any]) -> OutputFormat:
        def validate(text: str) -> None:
            from jsonschema import exceptions  # type: ignore[import-untyped]
            from referencing import Registry  # an empty one, so that no reference is fetched

            validator = _validator(checks_keys=not any(each in json.dumps(schema) for each in _COMPOSING))
            if error := exceptions.best_match(validator(schema, registry=Registry()).iter_errors(json.loads(text))):
                raise ValueError(f"{error.json_path}: {error.message[:500]}")

        return cls(schema, validate)

    def fault_in(self, text: str) -> ValueError | None:
        try:
            self.validate(text)
        except ValidationError as error:
            return ValueError(problems_in(error, "answer"))
        except (ValueError, RecursionError) as error:
            return error if isinstance(error, Doubtful) else ValueError(error)
        return None


def problems_in(error: ValidationError, whole: str) -> str:
    """The first few, each with its place. `whole` names the value, for a problem that has no place in it."""
    return "; ".join(f"{'.'.join(map(str, x['loc'])) or whole}: {x['msg']}" for x in error.errors()[:10])


def check_keys(value: BaseModel, given: object) -> None:
    """Raise ValueError if the JSON from which the value was made has an unknown key in place of a known one."""
    if fault := next(misnamed_keys(value, given), None):
        raise ValueError(fault.message)


@cache
def _validator(*, checks_keys: bool) -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def properties(validator: object, known: dict[str, Any], given: object, schema: dict[str, Any]) -> Iterator[object]:
        yield from Draft202012Validator.VALIDATORS["properties"](validator, known, given, schema)
        is_whole = schema.keys().isdisjoint(("additionalProperties", "anyOf", "oneOf", "$ref"))
        if checks_keys and is_whole and isinstance(given, dict):
            unknown, missing = [key for key in given if key not in known], [key for key in known if key not in given]
            if unknown and missing:
                yield ValidationError(Misnamed("", unknown, missing).message)

    return validators.extend(Draft202012Validator, {"properties": properties})


def unfenced(text: str) -> str:
    """The text without a code fence that wraps all of it."""
    text = text.strip()
    if (opening := _FENCE_OPENING.match(text)) and text.endswith("```"):
        return text[opening.end() : -3].strip()
    return text


def object_in(reply: str) -> str:
    """The text of the JSON object in a reply, which may be fenced or stand in prose. Raises ValueError."""
    start, end = reply.find("{"), reply.rfind("}")
    if not 0 <= start < end:
        raise ValueError("the reply holds no JSON object")
    return reply[start : end + 1]
