"""Reads a run's steps from a journal, and later only what has been added."""

from __future__ import annotations

import asyncio
import re
from dataclasses import replace
from functools import partial
from typing import Protocol

from runtime import journal
from runtime.errors import UsageError
from runtime.journal import RunRecord
from runtime.model import Attachment
from runtime.steps._fold import RunSteps
from runtime.steps._requests import Requests
from runtime.steps._step import Step, Steps
from runtime.streams import Entries, entries_from, in_order

_AT_ONCE = 100  # entries, before the loop gets a turn
_NOTE = re.compile(
    r"\n\[Characters 0 to (?P<shown>\d{1,9}) of (?P<length>\d{1,9})\. "
    r'For more: read_output\(handle="[^\n]*#(?P<blob>[0-9a-f]{16})", offset=\d+\)\]\Z'
)
_LONGEST_NOTE = 2000


class Stored(Entries, Protocol):
    """As much of a journal as steps need."""

    async def blob(self, run: str, name: str, session: str | None = None) -> bytes | None: ...


async def read_steps(stored: Stored, id: str) -> Steps:
    """All of a run's steps, with their outputs whole. Raises UsageError, "unknown_run"."""
    reader = StepReader(stored, id)
    await reader.catch_up()
    return await reader.all()


class StepReader:
    """Reads one run's steps, for one caller at a time.

    Those in its `fold` change as it catches up, and have large outputs as the model saw them.
    """

    record: RunRecord
    fold: RunSteps
    requests: Requests

    def __init__(self, stored: Stored, id: str) -> None:
        self._stored = stored
        self._id = id
        self._has_begun = False

    async def catch_up(self) -> list[journal.Entry]:
        """Read and return the entries that are new. Raises UsageError, "unknown_run"."""
        record = await self._record()
        # A durable actor's run is emptied again and again, and retention frees an id for another run.
        is_same = self._has_begun and record.accepted_at == self.record.accepted_at
        if not is_same or self._id.startswith(journal.ACTOR_RUN):
            self.record, self.fold, self._has_begun = record, RunSteps(record.session), True
            self.requests = Requests(self.fold, self._blob)
        rows = await entries_from(self._stored, record, self.fold.position)
        if record.finished_at is not None:
            await self._record()  # retention may have taken it meanwhile
        rows = sorted(rows, key=lambda row: row.seq) if self.fold.position else in_order(rows)
        for count, row in enumerate(rows, 1):
            self.fold.add(row)
            if not count % _AT_ONCE:
                await asyncio.sleep(0)
        if record.finished_at is not None:
            self.fold.end()
        self.record = record
        return rows

    @property
    def status(self) -> str:
        return "waiting" if self.fold.needs_a_person else self.record.status

    async def all(self) -> Steps:
        steps = sorted(self.fold.steps.values(), key=lambda step: step.seq)
        await self.requests.load(steps)
        whole = []
        for count, step in enumerate(steps, 1):
            whole.append(step := await self.whole(step))
            if step.kind == "model":
                step._find_request = partial(self.requests.of, step)
            if not count % (10 * _AT_ONCE):
                await asyncio.sleep(0)
        return Steps(whole, self.fold.lacks, self.fold.usage)

    def attachments(self) -> list[Attachment]:
        """References to the attachments of its steps, and of the session's turns in the requests loaded so far."""
        turns = (turn for view in self.requests.views() for _, turn in view.turns)
        of_turns = (each for turn in turns for message in (*turn.brief, *turn.full) for each in message.attachments)
        return list(dict.fromkeys([*(each for x in self.fold.steps.values() for each in x.attachments), *of_turns]))

    async def whole(self, step: Step) -> Step:
        """The step with all of an output of which the model was shown only the start."""
        if (note := _note_in(step)) is None:
            return step
        if (data := await self._blob(note["blob"])) is None:  # so it is the tool's own text
            return step
        return _with_result(step, data.decode(errors="replace"), note)

    def start_of(self, step: Step, chars: int) -> tuple[Step, int] | None:
        """In place of `whole`, if the model was shown so many characters: the step with those, and the whole length."""
        if (note := _note_in(step)) is None or int(note["shown"]) < chars:
            return None
        return _with_result(step, note.string[:chars], note), int(note["length"])

    async def _blob(self, name: str) -> bytes | None:
        return await self._stored.blob(self._id, name)

    async def _record(self) -> RunRecord:
        if (record := await self._stored.run(self._id)) is None:
            raise UsageError("unknown_run", f"the journal has no run {self._id!r}; `runs` lists them")
        return record


def _note_in(step: Step) -> re.Match[str] | None:
    """The note that ends the first part of a large output. `read_output` gives such parts on purpose."""
    if step.kind != "tool" or step.name == "read_output" or not step.result:
        return None
    note = _NOTE.search(step.result, max(len(step.result) - _LONGEST_NOTE, 0))
    return note if note and note.start() == int(note["shown"]) else None


def _with_result(step: Step, result: str, note: re.Match[str]) -> Step:
    return replace(step, result=result, details={**step.details, "shown": int(note["shown"])})
