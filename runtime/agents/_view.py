"""The messages of an agent's next request, as a pure function of its history and of what it sees beside that.

So a request need not be stored: the same function gives it again from the journal.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence, Set
from itertools import groupby
from typing import NamedTuple

from runtime._attachment import Attachment
from runtime._values import Value
from runtime.agents._conversation import NO_PARTS, Turn, briefing, messages_in, summary_briefing
from runtime.agents._history import History
from runtime.agents._omissions import contents_of, with_notes, without, without_gone
from runtime.agents._sent import bytes_of, digest_of, sent_blob
from runtime.journal import Keep
from runtime.model import Message

Continued = Sequence[tuple[History, Container[str]]]
"""The agents whose work one takes up, the latest first, each with the calls that it began."""


_GROUP_TURNS, _GROUP_BYTES = 64, 32_000

_Stored = tuple[int, bytes]  # a turn's number and JSON


class TurnGroup(Value):
    """Turns that follow one another, so that a run need not refer to each turn of a long conversation."""

    turns: tuple[tuple[int, Turn], ...]


class StoredView(Value):
    """A `View` as a blob of a run. Its turns are blobs too, so the runs of one session share them.

    `turns` has the number and the blob of a `Turn`, or the blob of a `TurnGroup`.
    """

    turns: tuple[tuple[int, str] | str, ...]
    omitted: tuple[str, ...]
    text_only: bool
    gone: tuple[Attachment, ...]


class View(NamedTuple):
    """What shapes an agent's requests, and is not in its run's entries.

    Attributes:
        turns: Of its session's conversation, with their numbers. The session drops them in time.
        omitted: The parts of those that a server has refused.
        text_only: Its role is given no attachments.
        gone: The attachments that the journal no longer had, when they were last asked for.
    """

    turns: tuple[tuple[int, Turn], ...] = ()
    omitted: frozenset[str] = NO_PARTS
    text_only: bool = False
    gone: tuple[Attachment, ...] = ()

    @staticmethod
    def of(turns: tuple[tuple[int, Turn], ...], omitted: frozenset[str]) -> View:
        return View(turns, omitted) if turns or omitted else PLAIN

    def stored(self, run: str) -> tuple[str, list[Keep]]:
        """The name of its blob, and the writes that store it."""
        groups = list(_grouped([(number, bytes_of(turn)) for number, turn in self.turns], _GROUP_TURNS))
        blobs = [_blob_of(run, _group_json(each) if len(each) > 1 else each[0][1]) for each in groups]
        names = tuple(x.name if len(each) > 1 else (each[0][0], x.name) for each, x in zip(groups, blobs, strict=True))
        view = StoredView(turns=names, omitted=tuple(sorted(self.omitted)), text_only=self.text_only, gone=self.gone)
        return (own := _blob_of(run, bytes_of(view))).name, [own, *blobs]

    def conversation(self, history: History) -> list[Message]:
        return messages_in(self.turns, history.started.assignment.role, history.started.after_turn)

    def earlier(self, history: History, continued: Continued, *, verbatim: bool = True) -> list[Message]:
        """All that comes before the task; or, without `verbatim`, all of that which a summary may stand for."""
        assignment = history.started.assignment
        material = briefing(assignment.context) if verbatim or not assignment.verbatim else []
        if history.summary is None:
            return [*_with_earlier_work(self.conversation(history), continued), *material]
        summary = summary_briefing(f"{history.summary}\n\n{history.reminder}".rstrip())
        return [*summary, *material] if assignment.verbatim else summary

    def messages(self, history: History, continued: Continued, leaving_out: Set[str] = NO_PARTS) -> tuple[Message, ...]:
        """The messages of the next request, before their attachments are loaded."""
        omitted, task = history.omitted.union(leaving_out), task_message(history)
        if task.attachments:  # its words are never left out
            [task] = without(omitted.difference(contents_of(task)), [task])
        before = omitted.union(self.omitted, *(each.omitted for each, _ in continued))
        messages = *without(before, self.earlier(history, continued)), task, *without(omitted, history.messages)
        if self.text_only:
            return tuple(with_notes(each, each.attachments, "your role is given only text") for each in messages)
        return messages

    def sent(self, history: History, continued: Continued) -> tuple[Message, ...]:
        """The messages as the model was sent them."""
        messages = self.messages(history, continued)
        return tuple(without_gone(messages, self.gone)) if self.gone else messages


PLAIN = View()


def task_message(history: History) -> Message:
    assignment = history.started.assignment
    return Message(role="user", text=assignment.task, attachments=assignment.attachments or ())


def _with_earlier_work(messages: list[Message], continued: Continued) -> list[Message]:
    """The session's conversation, then the work of each agent that this one continues, if that called tools."""
    for history, begun in reversed(continued):
        if history.call_ids:
            messages = messages if history.summary is None else summary_briefing(history.summary)
            messages += [Message(role="user", text=history.started.assignment.task), *history.closed_messages(begun)]
            if messages[-1].role != "assistant":
                messages.append(Message(role="assistant", text="[This turn ended with no answer.]"))
    return messages


def _grouped(turns: list[_Stored], size: int) -> Iterator[list[_Stored]]:
    """The turns in groups of 64, 16, 4 or 1, by number, so that later runs find the same. A large one stays alone."""
    for _, each in groupby(turns, lambda turn: (turn[0] - 1) // size):
        group = list(each)
        if size == 1 or (len(group) == size and sum(len(data) for _, data in group) <= _GROUP_BYTES):
            yield group
        else:
            yield from _grouped(group, size // 4)


def _group_json(turns: list[_Stored]) -> bytes:
    return b'{"turns":[%b]}' % b",".join(b"[%d,%b]" % each for each in turns)


def _blob_of(run: str, data: bytes) -> Keep:
    return Keep(run, sent_blob(digest_of(data)), data)
