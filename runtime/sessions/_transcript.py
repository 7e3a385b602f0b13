"""A session's conversation as its user would see it, put together from the journal.

It has two sources. A run has all that was said in it, until retention removes it. The turns that the session keeps
for its agents outlast their runs, until compaction or `limits.turns_per_session` drops the oldest.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal

from runtime._attachment import Attachment, blob_name
from runtime._result import Status
from runtime._values import Failure, Value
from runtime.agents import TURN_PREFIX, Turn, check_name, says_no_answer, summary_briefing, turns_in
from runtime.durable import OWN_STREAM, Question, Received
from runtime.errors import UsageError
from runtime.journal import ACTOR_RUN, Entry, Journal, Reads, RunRecord
from runtime.sessions._result import request_of, result_of
from runtime.sessions._run import INTERRUPTED_BY, ROOT

_MOST_TURNS = 10_000
_SUMMARY = summary_briefing("-")[0].text.removesuffix("-")


class TranscriptMessage(Value):
    """Something said. `at` is Unix time, if known; `attachments` are references, unless their bytes were asked for."""

    role: Literal["user", "assistant"]
    text: str
    at: float | None = None
    attachments: tuple[Attachment, ...] = ()


class TranscriptTurn(Value):
    """A task, the messages and questions that followed it, and its answer if it has one.

    Attributes:
        run: None for history that came with a task.
        status: None if the run is gone, and with it the record of how it ended.
        abridged: The run is gone or damaged, so whatever was said between its task and its answer is missing.
    """

    run: str | None
    status: Status | None
    messages: tuple[TranscriptMessage, ...]
    error: Failure | None = None
    abridged: bool = False


class Transcript(Value):
    """A session's turns, in order of arrival.

    Attributes:
        earlier: How many turns come before these, and are left out only because of the limit.
        missing: How many turns the journal no longer holds.
        summary: What the agents are told in place of the oldest turns, if those were compacted.
    """

    session: str
    turns: tuple[TranscriptTurn, ...]
    earlier: int = 0
    missing: int = 0
    summary: str | None = None

    @property
    def messages(self) -> list[TranscriptMessage]:
        return [message for turn in self.turns for message in turn.messages]


async def read_transcript(journal: Reads, session: str, limit: int) -> Transcript:
    """A session's last turns. One that the journal does not hold has none. Raises UsageError."""
    check_name("session", session)
    if type(limit) is not int or not 0 <= limit <= _MOST_TURNS:
        raise UsageError("bad_request", f"limit is a whole number from 0 to {_MOST_TURNS:,}, not {limit!r:.40}")
    # The turns first: a run that ends between the two reads is then seen once.
    kept = turns_in(await journal.values(session, TURN_PREFIX))
    dropped = min(kept, default=1) - 1
    summary = next(filter(None, map(_summary_in, reversed(kept.values()))), None)
    runs = [each for each in await journal.runs(session=session) if not each.id.startswith(ACTOR_RUN)]
    numbers = {turn.run: number for number, turn in kept.items() if turn.run}
    found: list[tuple[float, RunRecord | Turn]] = []
    stored = {*numbers, *(record.id for record in runs)}
    arrived = 0.0
    for record in reversed(runs):
        request = request_of(record)
        arrived = max(arrived, request.get("arrived") or record.accepted_at)  # replicas' clocks may differ
        if record.result and request.get("on_busy") == "steer" and (joined := result_of(record).joined):
            if joined not in stored:  # else it is a message within that turn
                found.append((arrived, record))
            continue
        if number := numbers.get(record.id) or _number_by_task(kept, record, request["task"]):
            del kept[number]
        elif dropped and await _left_a_turn(journal, record):
            dropped -= 1
        found.append((arrived, record))
    found += [(turn.arrived, turn) for turn in kept.values() if turn.brief]
    found.sort(key=lambda each: each[0])
    earlier = max(len(found) - limit, 0)
    apart = {each.id for _, each in found if isinstance(each, RunRecord)}
    turns = [
        _from_memory(each) if isinstance(each, Turn) else _from_run(each, await journal.entries(each.id), apart)
        for _, each in found[earlier:]
    ]
    return Transcript(session=session, turns=tuple(turns), earlier=earlier, missing=dropped, summary=summary)


async def with_bytes(journal: Journal, transcript: Transcript) -> Transcript:
    """The transcript with its attachments loaded. One that has gone meanwhile stays a reference."""

    async def load(run: str, message: TranscriptMessage) -> TranscriptMessage:
        loaded = [x.with_data(await journal.blob(run, blob_name(x), transcript.session)) for x in message.attachments]
        return message.model_copy(update={"attachments": tuple(loaded)})

    turns = []
    for turn in transcript.turns:
        messages = [await load(turn.run or "", each) for each in turn.messages]
        turns.append(turn.model_copy(update={"messages": tuple(messages)}))
    return transcript.model_copy(update={"turns": tuple(turns)})


def _summary_in(turn: Turn) -> str | None:
    has_one = len(turn.brief) >= 4 and turn.brief[0].text.startswith(_SUMMARY)
    return turn.brief[0].text.removeprefix(_SUMMARY) if has_one else None


def _number_by_task(kept: Mapping[int, Turn], record: RunRecord, task: str) -> int | None:
    """The number of a run's turn in an older journal, whose turns do not name their runs."""
    for number, turn in kept.items() if record.result else ():
        if turn.run is None and len(turn.brief) > 1 and turn.brief[-2].text == task:
            output, said = result_of(record).output, turn.brief[-1].text
            if said == output or (not output and says_no_answer(said)):
                return number
    return None


async def _left_a_turn(journal: Reads, record: RunRecord) -> bool:
    """Whether the session remembered it: it did if it gave an answer, called tools or was interrupted."""
    if record.status in ("running", "completed"):
        return record.status == "completed"
    signs = '"tool_calls":[{', f'"name":"{INTERRUPTED_BY}"'
    return any(sign in row.data for row in await journal.entries(record.id) for sign in signs)


def _from_memory(turn: Turn) -> TranscriptTurn:
    said = turn.brief[2:] if _summary_in(turn) else turn.brief
    was_a_run = bool(turn.run or turn.arrived)
    messages = (
        TranscriptMessage(role=each.role, text=each.text, attachments=each.attachments)
        for each in said
        if each.role != "tool" and not (each.role == "assistant" and says_no_answer(each.text))
    )
    return TranscriptTurn(run=turn.run, status=None, messages=tuple(messages), abridged=was_a_run)


def _from_run(record: RunRecord, rows: Sequence[Entry], apart: Container[str | None]) -> TranscriptTurn:
    """A run's turn. `apart` are the runs that have turns of their own, though they were sent to this one as steers."""
    request, result = request_of(record), result_of(record, rows)
    attached = request.get("attachments", ())
    messages = [TranscriptMessage(role="user", text=request["task"], at=record.accepted_at, attachments=attached)]
    abridged = True
    with suppress(ValueError):
        said = _said_between(rows, apart, one_agent="role" in request and not request.get("plan"))
        messages += sorted(said, key=lambda each: each.at or 0)
        abridged = bool(result.error and result.error.kind == "unreadable")
    if result.output:
        messages.append(TranscriptMessage(role="assistant", text=result.output, at=record.finished_at))
    status, error = result.status, result.error
    return TranscriptTurn(run=record.id, status=status, messages=tuple(messages), error=error, abridged=abridged)


def _said_between(
    rows: Sequence[Entry], apart: Container[str | None], *, one_agent: bool
) -> Iterator[TranscriptMessage]:
    """The user's further messages, and the questions put to the user. What has a topic is between code and others."""
    asked: set[str] = set()
    kept: Counter[str] = Counter()  # the coordinator has a message for agents that are yet to start, and each a copy
    for row in rows:
        if row.data.startswith('{"kind":"parked"'):
            about = Question.model_validate_json(row.data).about
            if about and about.kind == "question" and about.topic is None and about.id not in asked:
                asked.add(about.id)
                yield TranscriptMessage(role="assistant", text=about.message, at=row.at)
        elif row.data.startswith('{"kind":"steered"'):
            if (got := Received.model_validate_json(row.data)).topic is not None or got.run in apart:
                continue
            text = json.loads(got.text) if got.is_json and got.text.startswith('"') else got.text
            message = TranscriptMessage(role="user", text=text, at=row.at, attachments=got.attachments)
            if row.task == OWN_STREAM:
                kept[text] += 1
                yield message
            elif got.question is None and kept[text]:
                kept[text] -= one_agent
            elif got.question or (one_agent and row.task == ROOT):
                yield message
