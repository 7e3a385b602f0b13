"""What a piece of durable code asks of people."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runtime._recorded import brief
from runtime.durable._entries import Question, Waiting
from runtime.durable._operation import Operation
from runtime.durable._steps import StepRecord, name_in


class Undecided(Exception):
    """The code cannot go on without an operator. With no `question`, one has just decided."""

    def __init__(self, question: Question | None) -> None:
        self.question = question


class QuestionWriter:
    """Makes the `Question` entries of one scope of a process's code."""

    def __init__(self, key: str, scope: str) -> None:
        self._key = key
        self._scope = scope

    def prompt(self, receive: Operation, until: float | None) -> Question:
        about = {"prompt": receive.prompt, "topic": receive.topic, "deadline": until}
        return self._question("question", receive.id, receive.prompt or "", about)

    def unknown(self, record: StepRecord, operation: Operation, why: str, cleanup: list[StepRecord]) -> Undecided:
        """For a step whose outcome is unknown. `cleanup` are the code's effects as that exception left it."""
        about = {"call": record.call, "result_schema": operation.codec.schema()}
        why += f". The code then made {', '.join(each.call for each in cleanup[:5])}" if cleanup else ""
        return Undecided(self._question("outcome_unknown", record.id, why, about, steps=[x.id for x in cleanup]))

    def misfit(self, record: StepRecord, operation: Operation, error: ValueError) -> Undecided:
        """For a recorded result that does not fit its type."""
        why = f"the recorded result of {record.call} does not fit the type that it now has ({brief(error)})"
        about = {"call": record.call, "result_schema": operation.codec.schema()}
        return Undecided(self._question("diverged", record.id, why, about))

    def diverged(self, unclaimed: Mapping[str, StepRecord], instead: Operation | None, now: str) -> Undecided:
        """For code that no longer asks for recorded effects. One decision covers a changed call in a whole loop.

        `now` is what the code does, if it makes no call `instead`.
        """
        first, name = next(iter(unclaimed.values())), instead.name if instead else None
        record = next((each for each in unclaimed.values() if name_in(each.id) == name), first)
        why = f"the run recorded {record.call}, but its code now {f'calls {instead.call}' if instead else now}"
        about = {"instead": instead.call, "result_schema": instead.codec.schema()} if instead else {}
        steps = [id for id in unclaimed if name_in(id) == name_in(record.id)]
        return Undecided(
            self._question("diverged", record.id, why, {"call": record.call, **about}, steps=steps, name=name)
        )

    def _question(self, kind: str, id: str, message: str, about: Mapping[str, Any], **fields: Any) -> Question:
        waiting = Waiting.model_validate({"kind": kind, "id": id, "key": self._key, "message": message, **about})
        return Question(call_id=id, scope=self._scope, about=waiting, **fields)
