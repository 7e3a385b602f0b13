"""Replies that must be JSON: tight schemas for the model, and forgiving reading of what it wrote."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from runtime._values import Value
from runtime.agents import check_keys, object_in

Schema = dict[str, Any]
ModelT = TypeVar("ModelT", bound=BaseModel)

Confidence = Annotated[float, Field(allow_inf_nan=False), AfterValidator(lambda value: min(1.0, max(0.0, value)))]
# Listed, because servers that decode by grammar ignore the minimum and maximum of a number that is not an integer.
FRACTION: Schema = {"type": "number", "enum": [tenths / 10 for tenths in range(11)]}


class ModelWritten(Value):
    """An object that a model writes. It may give a number for a string, and null for what it has nothing to say on."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(longest: int) -> Schema:
    return {"type": "string", "minLength": 1, "maxLength": longest}


def one_of(names: Iterable[str]) -> Schema:
    return {"type": "string", "enum": list(names)}


def several(item: Schema, *, least: int = 0, most: int) -> Schema:
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


def read(model: type[ModelT], reply: str) -> ModelT:
    """The object in a reply, which may be fenced or stand in prose. Raises ValueError."""
    return model.model_validate_json(object_in(reply))


def read_strictly(model: type[ModelT], reply: str) -> ModelT:
    """As `read`, for a reply that can still be sent back: an unknown key in place of a known one is a fault."""
    check_keys(value := read(model, reply), json.loads(object_in(reply)))
    return value
