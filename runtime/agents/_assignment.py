"""What an agent is given, and what it gives back."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, InstanceOf, ValidationError

from runtime._values import Failure, FinalStatus, Value
from runtime.model import Usage

_FENCE_OPENING = re.compile(r"```[A-Za-z]*")


def unfenced(text: str) -> str:
    """The text without a code fence that wraps all of it."""
    text = text.strip()
    if (opening := _FENCE_OPENING.match(text)) and text.endswith("```"):
        return text[opening.end() : -3].strip()
    return text


def folded(text: str) -> str:
    """Equal for texts that differ only in case and spacing."""
    return " ".join(text.casefold().split())


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """The JSON that an answer must be. `validate` raises ValueError with a reason that the model can act on."""

    schema: dict[str, Any]
    validate: Callable[[str], object]

    @classmethod
    def of(cls, model: type[BaseModel]) -> OutputFormat:
        return cls(model.model_json_schema(), model.model_validate_json)

    @classmethod
    def of_schema(cls, schema: dict[str, Any]) -> OutputFormat:
        def validate(text: str) -> None:
            from jsonschema import Draft202012Validator, exceptions  # type: ignore[import-untyped]
            from referencing import Registry  # an empty one, so that no reference is fetched

            errors = Draft202012Validator(schema, registry=Registry()).iter_errors(json.loads(text))
            if error := exceptions.best_match(errors):
                raise ValueError(f"{error.json_path}: {error.message[:500]}")

        return cls(schema, validate)

    def fault_in(self, text: str) -> str | None:
        try:
            self.validate(text)
        except ValidationError as error:
            problems = error.errors()[:10]
            return "; ".join(f"{'.'.join(map(str, each['loc'])) or 'answer'}: {each['msg']}" for each in problems)
        except (ValueError, RecursionError) as error:
            return str(error)
        return None


class Assignment(Value):
    """One agent's task. `id` is unique in its run and the same on every replay; it does not start with "#".

    `prompt` is the operator's own text, and follows the role's. `context` is material from models or users: it is
    shown before the task, and a suppression token in it counts for nothing.
    """

    id: str
    role: str
    task: str
    prompt: str = ""
    context: str = ""
    model: tuple[str, ...] = ()
    only_tools: tuple[str, ...] | None = None
    index: int | None = None
    """The index that its key should have, if that is free."""
    output: InstanceOf[OutputFormat] | None = Field(default=None, exclude=True)
    teammates: Mapping[str, int] = Field(default_factory=dict, exclude=True)
    """The team's roles and their levels, for the prompt's section on subsumption."""
    parent: str | None = None
    depth: int = 0
    delegated: bool = False
    """Counts against `agents_per_run`, and starts without the session's conversation."""
    may_delegate: bool = True
    tags: dict[str, str] = Field(default_factory=dict)


class Outcome(Value):
    """How an agent's task ended. `output` is a whole answer or None; what there was of a failed one is `partial`."""

    id: str
    role: str
    key: str
    status: FinalStatus
    output: str | None = None
    summary: str | None = None
    """What a parent is shown in place of an output that is too long."""
    warning: str | None = None
    partial: str | None = None
    error: Failure | None = None
    usage: Usage = Usage()
