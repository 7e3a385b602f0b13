"""What an agent is given, and what it gives back."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from pydantic import Field, InstanceOf

from runtime._attachment import Attachment
from runtime._values import Failure, FinalStatus, Value
from runtime.agents._output import OutputFormat
from runtime.model import Usage


def folded(text: str) -> str:
    """The text in a form that is equal for texts that differ only in case and spacing."""
    return " ".join(text.casefold().split())


class Assignment(Value):
    """What one agent is given. `id` is unique in its run and the same on every replay; it does not start with "#".

    `prompt` is the operator's own text, and follows the role's. `context` is material from models or users: it is
    shown before the task, and a suppression token in it counts for nothing.
    """

    id: str
    role: str
    task: str
    prompt: str = ""
    context: str = ""
    verbatim: bool = False
    """The `context` is never summarised. If it does not fit the window, the agent fails with "context_overflow"."""
    continues: str | None = None
    """The agent whose work this one takes up. It sees the tools that that one called, and their results."""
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
    for_code: bool = False
    """Durable code asked for it, and reads its whole answer."""
    may_delegate: bool = True
    tags: dict[str, str] = Field(default_factory=dict)
    attachments: tuple[Attachment, ...] | None = Field(default=None, exclude_if=operator.not_)
    """References that go with the task. With None, it gets its parent's, or else the run's."""

    def event_data(self, parent_key: str | None, *, resumed: bool) -> dict[str, Any]:
        """The data of `agent_started`."""
        about = {"role": self.role, "task": self.task, "call_id": self.tags.get("call")}
        return {**about, "parent": self.parent, "parent_key": parent_key, "resumed": resumed}


class Outcome(Value):
    """How an agent ended. `output` is a whole answer or None; what there was of a failed one is `partial`."""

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

    def event_data(self) -> dict[str, Any]:
        """The data of `agent_finished`."""
        return self.model_dump(include={"role", "status", "error", "usage", "output"})
