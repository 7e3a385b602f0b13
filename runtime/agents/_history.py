"""An agent's state, as a pure fold of its journal steps.

`messages` is a valid conversation at every instant: a reply that calls tools joins it only together with all their
results, and a message steered in waits until no call is open.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from runtime.agents import _steps as steps
from runtime.agents._assignment import Outcome
from runtime.model import Message, Reply, ToolCall, Usage
from runtime.tools import ToolResult


class History:
    def __init__(self, started: steps.Started) -> None:
        self.started = started
        self.messages: list[Message] = []
        """What follows the task, or the summary's end."""
        self.summary: str | None = None
        self.inputs = [started.assignment.task, started.assignment.context]
        """All that the agent has read and did not write, compacted or not."""
        self.inbox: list[str] = []
        self.todos: tuple[steps.Todo, ...] = ()
        self.outcome: Outcome | None = None

        self.last_reply: Reply | None = None
        self.answer: Reply | None = None
        """The last reply, if it called no tool and nothing has been said since."""
        self.gave_orders = False
        self.summaries: list[str] = []

        self.call_ids: set[str] = set()
        self.intended: set[str] = set()
        self.unbegun: set[str] = set()
        """Intended calls that are known not to have begun. No step records this: it is lost with the session."""
        self.parked: set[str] = set()
        self.decisions: dict[str, steps.Decided] = {}
        self._calling: Message | None = None
        self._results: dict[str, Message] = {}
        self._seen_results: set[int] = set()

        self.usage = Usage()
        self.model_calls = 0
        self.replies = 0
        self.last_crash = ""
        # Each of these counts since the last sign of progress, and has a bound.
        self.crashes = 0
        self.interruptions = 0
        self.corrections = 0
        self.compactions = 0
        self.stalls = 0

    @classmethod
    def replay(cls, entries: Iterable[str]) -> History:
        started, *rest = map(steps.parse_step, entries)
        assert isinstance(started, steps.Started)
        history = cls(started)
        for step in rest:
            history.apply(step)
        return history

    def apply(self, step: steps.Step) -> None:
        match step:
            case steps.Replied(reply=reply):
                self.gave_orders = step.had_tokens
                self._replied(reply)
            case steps.Intended(call_id=call_id):
                self.intended.add(call_id)
            case steps.Returned(message=message):
                self._returned(message)
            case steps.Finished(outcome=outcome):
                self.outcome = outcome
            case steps.Corrected(text=text):
                self.corrections += 1
                self._told(text)
            case steps.Parked(call_id=call_id):
                self.parked.add(call_id)
            case steps.Decided(call_id=call_id):
                self.parked.discard(call_id)
                self.decisions[call_id] = step
            case steps.Steered(text=text):
                self.inbox.append(text)
            case steps.Heard():
                self._told("\n\n".join(self.inbox))
                self.inbox.clear()
                self.corrections = self.stalls = 0
            case steps.Planned(todos=todos):
                self.todos = todos
            case steps.Compacted(summary=summary, kept=kept, usage=usage):
                self._paid(usage)
                self.compactions += 1
                if summary:
                    self.summary = summary
                    del self.messages[: len(self.messages) - kept]
            case steps.Summarised(summary=summary, usage=usage):
                self._paid(usage)
                self.summaries.append(summary)
            case steps.Crashed(reason=reason):
                self.crashes += 1
                self.last_crash = reason
            case steps.Resumed():
                self.interruptions += 1

    def open_calls(self) -> list[tuple[int, ToolCall]]:
        """The calls of the last reply that have no result yet, each with its position."""
        calls = self._calling.tool_calls if self._calling else ()
        return [(position, call) for position, call in enumerate(calls) if call.id not in self._results]

    def parked_calls(self) -> list[ToolCall]:
        return [call for _, call in self.open_calls() if call.id in self.parked] if not self.outcome else []

    def may_have_begun(self, call: ToolCall) -> bool:
        return call.id in self.intended and call.id not in self.unbegun

    def rounds(self) -> Iterator[list[tuple[ToolCall, Message]]]:
        """The rounds of tool calls since the agent last spoke or was spoken to, each with results, latest first."""
        results: list[Message] = []
        for message in reversed(self.messages):
            if message.role == "tool":
                results.append(message)
            elif message.tool_calls:
                yield list(zip(message.tool_calls, reversed(results), strict=True))
                results = []
            else:
                return

    def closed_messages(self) -> list[Message]:
        """`messages` for a task that has ended, with the truth about each call that it left open."""
        if self._calling is None:
            return self.messages
        results = (self._results.get(call.id) or self._interrupted(call) for call in self._calling.tool_calls)
        return [*self.messages, self._calling, *results]

    def _interrupted(self, call: ToolCall) -> Message:
        result = ToolResult.outcome_unknown if self.may_have_begun(call) else ToolResult.not_run
        return result_message(call, result(call.name, "the task ended first"))

    def _replied(self, reply: Reply) -> None:
        self._paid(reply.usage)
        self.replies += 1
        self.compactions = 0
        self.last_reply = reply
        if reply.message.tool_calls:
            self._calling = reply.message
            self.call_ids.update(call.id for call in reply.message.tool_calls)
        else:
            self.answer = reply
            self.summaries.clear()
            if reply.message.text:
                self.messages.append(reply.message)

    def _returned(self, message: Message) -> None:
        assert self._calling is not None
        assert message.call_id is not None
        self.crashes = self.interruptions = 0
        self.inputs.append(message.text)
        self.parked.discard(message.call_id)
        self._results[message.call_id] = message
        calls = self._calling.tool_calls
        if len(self._results) < len(calls):
            return
        seen = {hash((call.name, call.arguments, self._results[call.id].text)) for call in calls}
        self.stalls = self.stalls + 1 if seen <= self._seen_results else 0
        self._seen_results |= seen
        self.messages += [self._calling, *(self._results[call.id] for call in calls)]
        self._calling = None
        self._results.clear()
        self.intended.clear()
        self.decisions.clear()

    def _told(self, text: str) -> None:
        self.answer = None
        self.inputs.append(text)
        self.messages.append(Message(role="user", text=text))

    def _paid(self, usage: Usage) -> None:
        self.usage += usage
        self.model_calls += 1
        self.crashes = self.interruptions = 0


def result_message(call: ToolCall, result: ToolResult) -> Message:
    return Message(role="tool", call_id=call.id, text=result.text, is_error=result.is_error)
