"""Which of the steps of a piece of durable code a retry takes again.

A failure that the code caught, and followed with an effect, decided what the code did, and stands. Should the
code now ask for other effects than those recorded, the replay finds that, and waits for an operator.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from runtime._recorded import Raised
from runtime._result import Result
from runtime.agents import Warned
from runtime.durable import Cancelling, Decided, StepChanged
from runtime.errors import OutcomeUnknown
from runtime.reruns._original import AgentRecord, Changes, PlacedEntry, leave_out

_MATCHED_CHARS = 200


@dataclass(slots=True, eq=False)
class _StepAttempt:
    """The latest attempt at one step. `first` has its type, and `last` its state."""

    first: StepChanged
    began: PlacedEntry
    last: StepChanged
    changed: PlacedEntry

    @property
    def is_ask(self) -> bool:
        return self.first.call.startswith("ask(") and self.first.type == "resumable"

    @property
    def failure(self) -> str | None:
        """The start of what it raised, or of why the agents that it asked gave no answer."""
        if error := self.last.error:
            return (error.text or error.class_name)[:_MATCHED_CHARS]
        why = Result.model_validate_json(self.last.value).error if self.is_ask and self.last.value else None
        return why.message[:_MATCHED_CHARS] if why else None


class CodeRetry:
    """The retry of one scope of an agent's durable code.

    `of_team` gives the changes for the agents of one ask, from them and the prefix of their ids.
    """

    def __init__(
        self, agent: AgentRecord, scope: str, of_team: Callable[[Sequence[AgentRecord], str], Changes]
    ) -> None:
        self._agent = agent
        self._of_team = of_team
        self._steps: dict[str, _StepAttempt] = {}
        for placed, entry in agent.of(StepChanged):
            if entry.scope == scope:
                step = self._steps.get(entry.id)
                first, began = (step.first, step.began) if step and entry.status != "began" else (entry, placed)
                self._steps[entry.id] = _StepAttempt(first, began, entry, placed)
        effects = (x.began.seq for x in self._steps.values() if x.first.type in ("effect", "resumable"))
        self._last_effect = max(effects, default=-1)
        self._cancelled_at = next((placed.seq for placed, _ in agent.of(Cancelling)), None)
        self._base = f"{agent.id}/{scope and f'{scope}.'}"
        self._children = defaultdict[str, list[AgentRecord]](list)
        for child in (each for each in agent.children if each.assignment.for_code and each.id.startswith(self._base)):
            self._children[child.id.removeprefix(self._base).partition(".")[0]].append(child)

    def failed_asks(self, failure: str | None) -> Changes:
        """Reopens those that were under way, or whose agents failed. `failure` is what the code ended with."""
        changes, causes = Changes(), self._causes(failure)
        for step in (each for each in self._steps.values() if each.is_ask):
            if step.last.status == "began":
                changes |= self._below(step)
            elif step.last.value:
                is_late = self._is_trailing(step) or self._is_after_cancel(step)
                if (is_late or step in causes) and ((below := self._below(step)) or step.failure):
                    changes |= below | leave_out([step.changed])
        return changes

    def failed_steps(self, failure: str) -> Changes:
        """Clears those whose exception ended the code. One whose outcome is unknown is left for an operator."""
        changes, causes = Changes(), self._causes(failure)
        decisions = {each.call_id: [placed] for placed, each in self._agent.of(Decided)}
        for step in self._steps.values():
            error = step.last.error
            if error and step.first.type == "effect" and error.attributes.get("kind") == '"unstorable_result"':
                why = f"{step.first.call} ran to its end, but its result could not be stored"
                unknown = step.last.model_copy(update={"error": Raised.of(OutcomeUnknown("outcome_unknown", why))})
                changes |= {step.changed.seq: unknown} if step in causes else {}
                continue
            if error and error.class_name != "OutcomeUnknown":
                again = step in causes or self._is_trailing(step)
            else:
                ran_out = step.first.type == "timer" and step.last.status == "ended" and "TimeoutError" in failure
                again = ran_out and self._is_trailing(step)
            if again:
                changes[step.changed.seq] = step.last.model_copy(update={"status": "cleared", "error": None})
                changes |= leave_out(decisions.get(step.first.id, ()))
        return changes

    def abandoned_asks(self, undone: Changes) -> Changes:
        """Reopens those that the code cancelled as it ended, or because of a failure that is now `undone`."""
        failures = (each.changed.seq for each in self._steps.values() if each.changed.seq in undone)
        since = min(self._last_effect, self._cancelled_at or self._last_effect, *failures)
        changes: Changes = {}
        for step in self._steps.values():
            if step.is_ask and step.last.status == "cleared" and step.changed.seq > since:
                changes |= self._below(step) | leave_out([step.changed])
        return changes

    def _below(self, ask: _StepAttempt) -> Changes:
        position = str(ask.began.place + 1)
        return self._of_team(self._children[position], f"{self._base}{position}.")

    def _is_trailing(self, step: _StepAttempt) -> bool:
        return step.changed.seq >= self._last_effect

    def _is_after_cancel(self, step: _StepAttempt) -> bool:
        return self._cancelled_at is not None and step.changed.seq > self._cancelled_at

    def _causes(self, failure: str | None) -> set[_StepAttempt]:
        """The last step to fail as the code then did, with those that failed alike beside it."""
        alike = [each for each in self._steps.values() if failure and (why := each.failure) and why in failure]
        last = max((each.began.seq for each in alike), default=0)
        return {each for each in alike if each.changed.seq >= last}


def repeated_steps(agent: AgentRecord, changes: Changes) -> Iterator[Warned]:
    """A warning for each function that raised, is not idempotent, and is to run again. It shows no arguments."""
    begun = {x.id: x.function for _, x in agent.of(StepChanged) if x.status == "began" and x.type == "effect"}
    raised = {
        begun[step.id]: step.error.class_name
        for placed, step in agent.of(StepChanged)
        if step.error and step.id in begun and isinstance(now := changes.get(placed.seq), StepChanged) and not now.error
    }
    for name, error in raised.items():
        yield Warned(text=f"step {name} raised {error}, and a retry repeats it, with all that it did before it raised")
