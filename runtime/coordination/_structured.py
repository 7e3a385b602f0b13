"""Replies that must be JSON: tight schemas for the model, and forgiving reading of what it wrote."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError

Schema = dict[str, Any]
ModelT = TypeVar("ModelT", bound=BaseModel)

Confidence = Annotated[float, Field(allow_inf_nan=False), AfterValidator(lambda value: min(1.0, max(0.0, value)))]
FRACTION: Schema = {"type": "number", "minimum": 0, "maximum": 1}

_MAX_PROBLEMS = 5
_THINKING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(longest: int) -> Schema:
    return {"type": "string", "minLength": 1, "maxLength": longest}


def one_of(names: Iterable[str]) -> Schema:
    return {"type": "string", "enum": list(names)}


def several(item: Schema, *, least: int = 0, most: int) -> Schema:
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


def read(model: type[ModelT], reply: str) -> ModelT:
    """The object in a reply, which may be fenced or stand in prose. Raises ValueError in words for the model."""
    reply = _THINKING.sub("", reply)
    start, end = reply.find("{"), reply.rfind("}")
    if not 0 <= start < end:
        raise ValueError("the reply holds no JSON object")
    try:
        return model.model_validate_json(reply[start : end + 1])
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
        raise ValueError("; ".join(f"{'.'.join(map(str, p['loc'])) or 'JSON'}: {p['msg']}" for p in problems)) from None


def checker(reader: Callable[[str], object]) -> Callable[[str], str | None]:
    """Turn a reader that raises ValueError into a check that says why a reply is invalid."""

    def check(reply: str) -> str | None:
        try:
            reader(reply)
        except ValueError as problem:
            return str(problem)
        return None

    return check
