"""An agent's calls whose arguments are not those that its model or its code gave."""

from __future__ import annotations

from dataclasses import dataclass, field

from runtime.model import Message, ToolCall

_SHOWN_CHARS = 2000


@dataclass(slots=True)
class ChangedCalls:
    """A part of `History`.

    Attributes:
        approved: The calls and steps that an operator changed, as they were approved.
        arguments: By open call, those that a middleware gave it. The model goes on seeing its own.
    """

    approved: list[ToolCall] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    _notes: dict[str, str] = field(default_factory=dict)

    def approve(self, call: ToolCall, scope: str | None) -> None:
        """`scope` is the model's call in which it is a step, if it is one."""
        self.approved.append(call)
        self.arguments.pop(call.id, None)
        shown = call.arguments if len(call.arguments) <= _SHOWN_CHARS else f"{call.arguments[:_SHOWN_CHARS]}..."
        note = f"\n\n[An operator changed the arguments before approving: {call.name}({shown})]"
        if answered_by := call.id if scope is None else scope:
            self._notes[answered_by] = self._notes.get(answered_by, "") + note

    def close(self, result: Message) -> Message:
        """The result as the model reads it. Without a word of the change, it might make up the difference."""
        self.arguments.pop(id := result.call_id or "", None)
        note = self._notes.pop(id, None)
        return result.model_copy(update={"text": result.text + note}) if note else result
