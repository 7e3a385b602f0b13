"""What a retry leaves out of its copy, so that the work that did not finish goes on.

An agent that did not complete loses its end. Whoever saw that failure must forget it too, with all that they made of
it. That is done only where none of that had an effect or is a colleague's finished work; otherwise the failure stands.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from runtime.agents import Finished, ProgramAnswered, ProgramEntry, Refused, Replied
from runtime.calls import Intended, Returned, body_call_id
from runtime.coordination import NOT_NEEDED
from runtime.durable import Cancelling, Decided, Kept, Noted, Question, QuestionFlagged, Received, StepChanged
from runtime.reruns._original import READING_TOOLS, AgentRecord, Changes, Original, PlacedEntry, leave_out
from runtime.reruns._retry_code import CodeRetry

_BAD_ANSWERS = ("refused", "truncated", "empty_answer", "invalid_output", "bad_delegation")
_NO_WORK = frozenset(
    {"started", "planned", "steered", "heard", "unanswered", "crashed", "resumed", "cancelling", "warned", "announced",
     "finished", "kept", "dropped"}
)  # fmt: skip
_MODEL_WORK = frozenset(
    {"requested", "replied", "corrected", "condensed", "compacted", "probed", "omitted", "intended", "returned",
     "file_read"}
)  # fmt: skip
"""With `_NO_WORK`, the kinds of entry that stand for no effect, unless it is that of a tool."""
_SEAT = re.compile(r"(?P<round>round\d+)\..*\.\d+(?P<consultation>\.consult\d+)?")


@dataclass(slots=True)
class _ToolRound:
    """A reply, and what came of its calls."""

    names: dict[str, str]
    begun: list[str] = field(default_factory=list)
    results: dict[str, PlacedEntry] = field(default_factory=dict)


def unfinished(original: Original) -> Changes:
    """The changes with which a retry goes on. There are none if all that failed must stand."""
    return _RunRetry(original).of_run()


class _RunRetry:
    """Works out the changes for a run: from its team or plan down to each agent."""

    def __init__(self, original: Original) -> None:
        self._original = original

    def of_run(self) -> Changes:
        agents = self._original.agents.values()
        own = [each for each in agents if not (each.assignment.for_code or "call" in each.assignment.tags)]
        return self._of_plan(own) if self._original.request.plan else self._of_team(own, "")

    # One agent

    def _of_agent(self, agent: AgentRecord) -> Changes:
        outcome = agent.outcome
        if outcome and outcome.status == "suppressed" and self._suppression_stands(agent):
            return {}
        is_workflow = any(not step.scope for _, step in agent.of(StepChanged))
        changes = self._of_workflow(agent) if is_workflow else self._of_conversation(agent)
        if agent.completed and not changes:
            return {}
        end = (x for x in agent.entries if type(x.entry) in (Finished, Cancelling))
        return _bad_answer(agent) | changes | leave_out(end) | _approval_of_body(agent)

    def _suppression_stands(self, agent: AgentRecord) -> bool:
        """Whether a colleague suppressed it: the team's decision, which its end in the session must not undo."""
        error = agent.outcome and agent.outcome.error
        by_operator = bool(error and error.message.startswith("suppressed by operator:"))
        return not (by_operator or self._original.record.status == "suppressed")

    def _of_workflow(self, agent: AgentRecord) -> Changes:
        outcome = agent.outcome
        failure = outcome.error.message if outcome and outcome.error and outcome.status == "failed" else None
        code = CodeRetry(agent, "", self._of_team)
        changes = code.failed_asks(failure) | (code.failed_steps(failure) if failure else {})
        if changes or not agent.completed:
            changes |= code.abandoned_asks(changes)
        answer = next(agent.of(Replied), None)
        return _from(agent, answer[0].place) | changes if changes and answer else changes

    def _of_conversation(self, agent: AgentRecord) -> Changes:
        """Goes back to the first failure among its subagents that nothing with an effect has followed."""
        rounds, children = _rounds(agent), agent.delegations()
        acted = (n for n, x in enumerate(rounds) if any(_acted(x.names[id], children.get(id)) for id in x.begun))
        for number in range(max(acted, default=0), len(rounds)):
            if not (changes := self._of_round(agent, rounds[number], children)):
                continue
            if len(results := rounds[number].results) == len(rounds[number].names):
                later = (child for each in rounds[number + 1 :] for id in each.begun for child in children.get(id, ()))
                changes |= _from(agent, max(placed.place for placed in results.values()) + 1) | self._without(later)
            return changes
        return {}

    def _of_round(
        self, agent: AgentRecord, round: _ToolRound, children: dict[str | None, list[AgentRecord]]
    ) -> Changes:
        changes: Changes = {}
        for id in dict.fromkeys(round.begun):
            result = round.results.get(id)
            said = result.entry.message if result and isinstance(result.entry, Returned) else None
            if id in children:
                below = _merged(map(self._of_agent, children[id]))
            else:
                below = CodeRetry(agent, id, self._of_team).failed_asks(said.text if said and said.is_error else None)
            if below and result:
                refusals = (x for x in agent.entries[result.place + 1 : result.place + 2] if type(x.entry) is Refused)
                below |= leave_out([result, *refusals])
            changes |= below
        return changes

    # Several

    def _of_team(self, agents: Sequence[AgentRecord], prefix: str) -> Changes:
        """Reopens each fan-out that has been followed only by agents that can start again."""
        fan_outs = defaultdict[str, list[AgentRecord]](list)
        for agent in agents:
            fan_outs[_closing_of(agent, prefix)].append(agent)
        changes: Changes = {}
        for name, members in fan_outs.items():
            closing = next(iter(self._original.notes.get(name, ())), None)
            verdict = closing and isinstance(closing.entry, Noted) and json.loads(closing.entry.value)["verdict"]
            later = [each for each in agents if closing and each.entries[0].seq > closing.seq]
            is_settled = verdict and verdict["status"] == "completed"
            if is_settled or members[0].entries[0].seq in changes or not all(map(_may_be_redone, later)):
                continue
            changes |= (own := _merged(map(self._of_agent, members)))
            if closing and (own or verdict):
                since = (x for x in self._original.own[closing.place :] if _is_note(x, prefix))
                changes |= self._without(later) | leave_out(since)
        return changes

    def _of_plan(self, agents: Sequence[AgentRecord]) -> Changes:
        """Reopens the plan's steps that failed. One whose input failed never began, and is made afresh."""
        changes: Changes = {}
        for agent in agents:
            if agent.entries[0].seq in changes or agent.id in self._original.notes:  # its plan stands
                continue
            if _is_blank(agent) and agent.outcome and agent.outcome.status == "cancelled":
                changes |= self._without([agent])
                continue
            was_used = agent.completed or agent.id.endswith(".report")
            later = [each for each in agents if was_used and each.entries[0].seq > agent.entries[-1].seq]
            may_be_redone = (_is_blank(x) or (x.id.endswith(".report") and _may_be_redone(x)) for x in later)
            if all(may_be_redone) and (own := self._of_agent(agent)):
                changes |= own | self._without(later) | leave_out(self._original.notes.get(f"{agent.id}/closing", ()))
        return changes

    def _without(self, agents: Iterable[AgentRecord]) -> Changes:
        """Leaves them out whole, so that they are started again if they are needed."""
        gone = [each for agent in agents for each in agent.family()]
        notes = (self._original.notes.get(f"{each.id}/{name}", ()) for each in gone for name in ("closing", "prompt"))
        return leave_out(placed for entries in (*(each.entries for each in gone), *notes) for placed in entries)


def _rounds(agent: AgentRecord) -> list[_ToolRound]:
    rounds: list[_ToolRound] = []
    for placed in agent.entries:
        match placed.entry:
            case Replied(reply=reply):
                rounds.append(_ToolRound({call.id: call.name for call in reply.message.tool_calls}))
            case Intended(call_id=id):
                rounds[-1].begun.append(id)
            case Returned(message=message):
                rounds[-1].results[message.call_id or ""] = placed
    return rounds


def _acted(tool: str, subagents: Sequence[AgentRecord] | None) -> bool:
    return tool not in READING_TOOLS if subagents is None else not all(map(_is_blank, subagents))


def _is_blank(agent: AgentRecord) -> bool:
    """Whether it did nothing. A plain body may have acted, unless a plan stopped it for lack of an input."""
    error = agent.outcome and agent.outcome.error
    return _has_only(agent, _NO_WORK) and (not agent.is_plain_body or bool(error and error.message == NOT_NEEDED))


def _has_only(agent: AgentRecord, kinds: Container[str]) -> bool:
    return all(placed.entry.kind in kinds for placed in agent.entries)


def _may_be_redone(agent: AgentRecord) -> bool:
    """Whether it can start again to see a missing answer. A judge or a synthesizer can, unless it acted or is code."""
    if agent.assignment.may_delegate:  # only a team's members may
        return _is_blank(agent)
    is_body = agent.is_plain_body or any(x.is_of_body for _, x in agent.of(Replied))
    is_code = is_body or not _has_only(agent, _NO_WORK | _MODEL_WORK)
    return not (is_code or any(x.names[id] not in READING_TOOLS for x in _rounds(agent) for id in x.begun))


def _bad_answer(agent: AgentRecord) -> Changes:
    """Leaves out the last reply, if that is what the agent failed for."""
    replies = [placed for placed in agent.entries if isinstance(placed.entry, ProgramEntry)] or [
        x for x, _ in agent.of(Replied)
    ]
    if not (agent.outcome and (error := agent.outcome.error) and replies):
        return {}
    if not isinstance(last := (placed := replies[-1]).entry, Replied | ProgramAnswered):  # a program has acted on it
        return leave_out(placed for placed, _ in agent.of(Replied))
    is_bad = last.reply.stop == "length" or error.kind in _BAD_ANSWERS
    is_last_word = isinstance(last, ProgramAnswered) or not last.reply.message.tool_calls
    return _from(agent, placed.place) if is_bad and is_last_word else {}


def _approval_of_body(agent: AgentRecord) -> Changes:
    """Leaves out the approval of a body. A decision covers one run's attempt, so the retry asks again."""
    id, kinds = body_call_id(agent.id), (Question, QuestionFlagged, Decided)
    return leave_out(
        placed for placed in agent.entries if isinstance(placed.entry, kinds) and placed.entry.call_id == id
    )


def _from(agent: AgentRecord, place: int) -> Changes:
    """Leaves out the rest of a stream. Its messages stay, and are unread again."""
    return leave_out(placed for placed in agent.entries[place:] if not isinstance(placed.entry, Received | Kept))


def _closing_of(agent: AgentRecord, prefix: str) -> str:
    """The name of the note that closes its fan-out."""
    if agent.assignment.may_delegate and (seat := _SEAT.fullmatch(agent.id.removeprefix(prefix))):
        # The prefix is in the round's name, and the context puts it before every note's.
        return f"{prefix}{prefix}{seat['round']}{seat['consultation'] or ''}/closing"
    return f"{prefix}{agent.id}/closing"


def _is_note(placed: PlacedEntry, prefix: str) -> bool:
    """Format 1 kept the run's messages in a note."""
    return isinstance(placed.entry, Noted) and placed.entry.name.startswith(prefix) and placed.entry.name != "steered"


def _merged(parts: Iterable[Changes]) -> Changes:
    return {seq: entry for part in parts for seq, entry in part.items()}
