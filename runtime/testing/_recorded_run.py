"""An exported run as a replay needs it: what each call was answered, and when."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Coroutine, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from runtime import agents, durable
from runtime._attachment import Attachment, blob_name
from runtime._recorded import Raised
from runtime.errors import BeamtreeError
from runtime.model import Message, Reply, Request, Usage
from runtime.providers import MessagesRefused
from runtime.sessions import result_of
from runtime.steps import Exported, Step, StepReader
from runtime.streams import number_of
from runtime.testing._differences import Comparison
from runtime.tools import ToolResult

T = TypeVar("T")

_TICK = 1e-5  # between entries that were committed together
_SHARED_BUDGETS = ("_per_session", "_per_day")


class ReplayTime(NamedTuple):
    """Seconds since a run's work began. What is due at the same time goes in the order of its entries."""

    seconds: float
    seq: int = 0

    def plus(self, seconds: float) -> ReplayTime:
        return ReplayTime(self.seconds + seconds, self.seq)


class RecordedRun:
    """An exported run, indexed by agent and by call. It does not change, so any number of replays may share it.

    Attributes:
        began: When its work began, in Unix time.
        calls: Each agent's own model steps.
        bodies: The answers of each agent's body.
        effects: The tool calls, and the steps of durable code, by their call ids.
    """

    def __init__(self, document: object, source: str) -> None:
        self.source = source
        self.exported = Exported(document, source)
        self.record = self.exported.record
        self.result = result_of(self.record) if self.record.result else None
        reader = StepReader(self.exported, self.record.id)
        rows, self.steps = _without_a_loop(reader.catch_up()), _without_a_loop(reader.all())
        self._fold, self.views = reader.fold, reader.requests.views()
        self._gone = {each for view in self.views for each in view.gone}
        self.attachments = self.loaded(reader.attachments())
        self.notes = {x.name: x.result or "null" for x in self.steps if x.kind == "note" and x.key is None}
        self.began = float(self.notes.get("began", self.record.accepted_at))
        self._moments = {moment.seq: moment for moment in self._moments_of([row.at for row in rows])}
        self.last_moment = max(self._moments.values(), default=ReplayTime(0.0))
        self.tasks = {step.agent: step for step in self.steps if step.kind == "task"}
        self.endings = {step.agent: step for step in self.steps if step.kind == "result"}
        self.effects = {step.call_id: step for step in self.steps if step.kind in ("tool", "step")}
        self.calls, self.bodies = defaultdict[str, list[Step]](list), defaultdict[str, list[Step]](list)
        ended = (each for each in self.steps if each.kind == "model" and each.status != "unknown")
        for step in (each for each in ended if not (each.parent or _was_retried(each))):
            (self.bodies if step.details.get("answered_by") == "body" else self.calls)[step.agent].append(step)
        entries = (entry for stream in self._fold.streams.values() for entry in stream.entries)
        done = (entry for entry in entries if isinstance(entry, durable.StepChanged) and entry.status == "ended")
        self.outcomes: dict[str, str | Raised] = {entry.id: entry.error or entry.value or "null" for entry in done}

    def began_at(self, step: Step) -> ReplayTime:
        return self._moments[step.seq]

    def sent_at(self, message: Step) -> ReplayTime:
        """A replay leaves no time between an agent's steps, so one that came then must come before the first ends."""
        read, own = self._fold.ended[message.id], (each for each in self.steps if each.agent == message.agent)
        work = [self._fold.ended[each.id] for each in own if each.kind in ("model", "tool", "step")]
        last = max((each for each in work if each < read), default=None)
        if message.name or not message.details["read"] or (last and last > message.seq):
            return self.began_at(message)
        return self._moments[last].plus(-_TICK / 2) if last else ReplayTime(0.0, message.seq)

    def ended_at(self, step: Step) -> ReplayTime | None:
        """None if nobody saw it end."""
        return self._moments[self._fold.ended[step.id]] if step.status in ("done", "failed") else None

    def was_cut_short(self, agent: str) -> bool:
        """So its last call may have left no trace."""
        ending = self.endings.get(agent)
        if ending is None:
            return agent in self.tasks
        return ending.name not in ("completed", "failed") or self.came_from_outside(ending)

    def came_from_outside(self, ending: Step) -> bool:
        """An operator or an earlier turn suppressed the agent, or other runs had spent a budget that it shared."""
        if ending.name == "suppressed":
            return not any(each.kind == "note" and each.name == "suppression_created" for each in self.steps)
        error = ending.error
        return bool(error and error.kind == "budget_exceeded" and any(x in error.message for x in _SHARED_BUDGETS))

    def loaded(self, attachments: Sequence[Attachment]) -> tuple[Attachment, ...]:
        """One that the session had dropped by the time of the export has no bytes. No model will miss them."""
        blobs = self.exported.blobs
        return tuple(x if x in self._gone else x.with_data(blobs.get(blob_name(x), b"")) for x in attachments)

    def result_of(self, tool: Step) -> ToolResult:
        return ToolResult(tool.result or "", tool.status == "failed", self.loaded(tool.attachments))

    def answer_to(self, call: Step) -> Reply | BeamtreeError | None:
        """None for a reply that a middleware did not return, and that was therefore never stored."""
        if error := call.error:
            if "longest" in call.details:
                return MessagesRefused(
                    error.message, call.name or "", call.details["longest"], call.details["filtered"]
                )
            return BeamtreeError(error.kind, error.message)
        match self._fold.streams[call.agent].replies.get(call.id):
            case agents.Replied(reply=reply) as entry:
                message = reply.message.model_copy(update={"text": reply.message.text + self._tokens_in(entry, call)})
                return reply.model_copy(update={"message": message, "usage": call.usage or reply.usage})
            case agents.ProgramAnswered(reply=reply):
                return reply.model_copy(update={"usage": call.usage or reply.usage})
            case None:
                return None
        return reply_with(call.text, call)

    def answer_by_content(self, request: Request, unused: list[Step], comparison: Comparison) -> Reply | BeamtreeError:
        """For a model that does not know who asks. It takes the call that it answers from `unused`."""
        nearest, likeness = None, -1
        for call in (each for each in unused if "answered_by" not in each.details):
            if (recorded := call.request) is None:  # format 1
                fits = any(each.text == self.tasks[call.agent].text for each in request.messages)
            else:
                fits = comparison.is_same(recorded, request)
                pairs = zip(recorded.messages, request.messages, strict=False)
                if (same := sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))) > likeness:
                    nearest, likeness = (call, recorded), same
            if fits:
                unused.remove(call)
                return self.answer_to(call) or reply_with("", call)
        why = f"{self.source} has no reply for this request"
        if nearest:
            why += f". The nearest is step {nearest[0].id}:\n{comparison.difference(nearest[1], request)}"
        return BeamtreeError("not_recorded", why)

    def _tokens_in(self, replied: agents.Replied, call: Step) -> str:
        """The suppression tokens that were taken out of a reply, from the record of what they did."""
        entries, tokens = self._fold.streams[call.agent].entries if replied.had_tokens else [], ""
        after = next((n + 1 for n, entry in enumerate(entries) if entry is replied), 0)
        for entry in entries[after:]:
            if not isinstance(entry, durable.Announced):
                break
            verb = "RELEASE" if entry.type == "suppression_released" else "SUPPRESS"
            tokens += f"\n[[{verb}:@{entry.data['target']}:{entry.data['reason']}]]"
        return tokens

    def _moments_of(self, times: list[float]) -> Iterator[ReplayTime]:
        """Each is later than the last, but for replies that came together, before any agent had acted on its own.

        What a retry or a fork kept from an earlier run takes no time.
        """
        replies = {step.seq: step.agent for step in self.steps if step.kind == "model"}
        seconds, together = 0.0, set[str]()
        for seq, at in enumerate(times, number_of(0)):
            if not (together and seq in replies and replies[seq] not in together and at - self.began < seconds + 0.01):
                seconds, together = max(seconds + _TICK, at - self.began), set()
            together.update([replies[seq]] if seq in replies else [])
            yield ReplayTime(seconds, seq)

    def message_of(self, step: Step) -> object:
        return json.loads(step.text) if step.details["is_json"] else step.text


def _was_retried(call: Step) -> bool:
    """It is the failure of an earlier run, which this one made good. An agent gets over a refusal by itself."""
    if call.error is None or "kept_from" not in call.details:
        return False
    return "longest" not in call.details and call.error.kind not in ("context_overflow", "attachment_refused")


def reply_with(text: str, call: Step) -> Reply:
    """An empty summary stands for one that was cut off."""
    message = Message(role="assistant", text=text)
    return Reply(message=message, stop="end" if text else "length", usage=call.usage or Usage(), model=call.name or "")


def _without_a_loop(work: Coroutine[Any, Any, T]) -> T:
    """Reading an export waits for nothing, so it needs no event loop."""
    try:
        while True:
            work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
