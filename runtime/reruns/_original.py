"""A finished run as the journal holds it, indexed for choosing what a copy keeps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from runtime import journal
from runtime.agents import Assignment, Finished, Outcome, Started, parse_row
from runtime.calls import Returned
from runtime.durable import OWN_STREAM, Entry, Kept, Noted, unreadable
from runtime.journal import RunRecord
from runtime.sessions import RunRequest
from runtime.streams import in_order

E = TypeVar("E", bound=Entry)

Changes = dict[int, Entry | None]
"""By `seq`, what a copy has in the place of an entry. None leaves it out."""

READING_TOOLS = frozenset(
    {"write_todos", "read_todos", "mark_todo_completed", "read_file", "list_files", "read_output"}
)
"""The built-in tools that change nothing beyond their caller's own stream."""


@dataclass(frozen=True, slots=True)
class PlacedEntry:
    """An entry with its row, and its place in its stream."""

    row: journal.Entry
    place: int
    entry: Entry

    @property
    def seq(self) -> int:
        return self.row.seq

    @property
    def step_id(self) -> str:
        return f"{self.row.task}:{self.place}"


@dataclass(slots=True, eq=False)
class AgentRecord:
    """One agent's entries. What a plain body did is not among them."""

    assignment: Assignment
    is_plain_body: bool
    entries: list[PlacedEntry] = field(default_factory=list)
    children: list[AgentRecord] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.assignment.id

    @property
    def outcome(self) -> Outcome | None:
        """How it ended, or None if its run was aborted first."""
        return next((x.entry.outcome for x in reversed(self.entries) if isinstance(x.entry, Finished)), None)

    @property
    def completed(self) -> bool:
        return bool((outcome := self.outcome) and outcome.status == "completed")

    def of(self, kind: type[E]) -> Iterator[tuple[PlacedEntry, E]]:
        return ((placed, placed.entry) for placed in self.entries if isinstance(placed.entry, kind))

    def delegations(self) -> dict[str | None, list[AgentRecord]]:
        """The subagents of each call that delegated. A tool's name would not tell, since a user's may have it too."""
        calls: dict[str | None, list[AgentRecord]] = {x.message.call_id: [] for _, x in self.of(Returned) if x.in_vain}
        for child in (each for each in self.children if not each.assignment.for_code):
            calls.setdefault(child.assignment.tags.get("call"), []).append(child)
        return calls

    def family(self) -> Iterator[AgentRecord]:
        """It and all below it."""
        yield self
        for child in self.children:
            yield from child.family()


class Original:
    """The run that is copied. `plain_bodies` are the roles whose bodies are not durable. Raises "unreadable".

    Attributes:
        entries: All its entries, in the order of their commits.
        own: The coordinator's.
        agents: By id, in the order in which they started.
        notes: The entries that set each of the run's notes.
    """

    def __init__(self, record: RunRecord, rows: Sequence[journal.Entry], plain_bodies: Container[str]) -> None:
        self.record = record
        self._plain_bodies = plain_bodies
        try:
            self.request = RunRequest.model_validate_json(record.request)
        except ValueError as error:
            raise unreadable(record.id, "the request", error) from None
        self.entries: list[PlacedEntry] = []
        self.own: list[PlacedEntry] = []
        self.agents: dict[str, AgentRecord] = {}
        self.notes: defaultdict[str, list[PlacedEntry]] = defaultdict(list)
        for row in in_order(rows):
            try:
                self.entries.append(self._add(row))
            except (ValueError, LookupError) as error:
                raise unreadable(record.id, f"entry {row.seq} of {row.task!r}", error) from None
        for agent in self.agents.values():
            if parent := self.agents.get(agent.assignment.parent or ""):
                parent.children.append(agent)

    def copied(self) -> set[int]:
        """The `seq` of each entry that it has from an original of its own."""
        copies = set[int]()
        for agent in self.agents.values():
            if places := [placed.place for placed, _ in agent.of(Kept)]:
                is_whole = places[-1] == len(agent.entries) - 2 and agent.completed
                copies.update(placed.seq for placed in agent.entries[: None if is_whole else places[-1]])
        return copies

    def _add(self, row: journal.Entry) -> PlacedEntry:
        if isinstance(entry := parse_row(row), Started):
            self.agents[row.task] = AgentRecord(entry.assignment, entry.assignment.role in self._plain_bodies)
        entries = self.own if row.task == OWN_STREAM else self.agents[row.task].entries
        entries.append(placed := PlacedEntry(row, len(entries), entry))
        if isinstance(entry, Noted):
            self.notes[entry.name].append(placed)
        return placed


def leave_out(entries: Iterable[PlacedEntry]) -> Changes:
    return dict.fromkeys(placed.seq for placed in entries)
