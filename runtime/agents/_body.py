"""A role's body: the user's own async function, in the place of a model."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, ValidationError

from runtime import tools
from runtime.agents._output import problems_in, unfenced
from runtime.errors import UsageError


class Body:
    """A role's body, imported. It is durable code if it takes a `Context`. Raises UsageError if it cannot be imported.

    Attributes:
        model: The class of its task, if that is no text.
    """

    def __init__(self, role: str, body: str | Callable[..., Any], search_path: tools.SearchPath) -> None:
        self._role = role
        self._function = tools.import_object(body, search_path) if isinstance(body, str) else body
        if not callable(self._function):
            raise self._not_async()
        annotations = tools.annotations_of(self._function)
        self.is_durable, parameters = annotations.is_durable, annotations.parameters
        self._context = parameters[annotations.context or 0].name if self.is_durable else None
        self._takes_context = sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters) > 1
        if self.is_durable and annotations.context == 0:
            raise UsageError("bad_role", f"the body of {role} takes its task first, and then the Context")
        first = parameters[0].annotation if parameters else None
        self.model = first if inspect.isclass(first) and issubclass(first, BaseModel) else None

    def parse(self, task: str) -> Any:
        """The task as an instance of `model`, if there is one. Raises UsageError if it is not that model's JSON."""
        try:
            return self.model.model_validate_json(unfenced(task.removeprefix("\ufeff"))) if self.model else None
        except ValidationError as error:
            problems = problems_in(error, "task")
            raise UsageError("bad_task", f"{self._role} takes a {error.title} as JSON: {problems}") from None

    def __call__(self, task: object, context: tools.ToolContext) -> Awaitable[object]:
        if self._context and not self._takes_context:
            running = self._function(task, **{self._context: context})
        else:
            running = self._function(task, context) if self._takes_context else self._function(task)
        if not inspect.isawaitable(running):
            raise self._not_async()
        return running

    def _not_async(self) -> UsageError:
        return UsageError("bad_role", f"the body of {self._role} must be an async function of the task")
