"""What one agent has read and written of its session's files: the entries, and their fold."""

from __future__ import annotations

from typing import Literal

from runtime.durable import Entry

Versions = dict[str, str | None]
"""By path. None stands for no file."""


class FileRead(Entry):
    """The version of a file that the agent was shown."""

    kind: Literal["file_read"] = "file_read"
    path: str
    version: str | None


class FileWritten(Entry):
    """A change of a file, in the same commit as the file. A call that a crash repeats only gets its `result`.

    With `known`, the agent knows all that the file now holds.
    """

    kind: Literal["file_written"] = "file_written"
    call_id: str
    result: str
    path: str
    before: str | None
    after: str | None
    known: bool


class FileRefused(Entry):
    """A change that was not made."""

    kind: Literal["file_refused"] = "file_refused"
    path: str
    why: str


class AnswerReused(Entry):
    """The agent was given the cached answer of another, and so relies on the files that that one read."""

    kind: Literal["answer_reused"] = "answer_reused"
    agent: str


FileEntry = FileRead | FileWritten | FileRefused | AnswerReused


class FileUse:
    """The fold of one agent's file entries. It is made at the first of them.

    Attributes:
        first_read: The versions on which its answer may rest.
        results: Of the last reply's writes, by call id.
        refused: Why its latest change of a file was not made, by path.
    """

    def __init__(self) -> None:
        self.first_read: Versions = {}
        self.reused: set[str] = set()
        self.results: dict[str, str] = {}
        self.refused: dict[str, str] = {}
        self._known: Versions = {}
        self._unseen: Versions = {}
        self._replies = 0

    def known(self, replies: int) -> Versions:
        """The versions that its model had seen when it wrote that reply, with its writes since, but not its reads."""
        return self._known if replies == self._replies else self._known | self._unseen

    def add(self, entry: FileEntry, replies: int) -> FileUse:
        if replies != self._replies:
            self._known, self._unseen, self.results, self._replies = self.known(replies), {}, {}, replies
        match entry:
            case FileRead(path=path, version=version):
                self.first_read.setdefault(path, version)
                self._unseen[path] = version
            case FileWritten(path=path):
                self.results[entry.call_id] = entry.result
                self.refused.pop(path, None)
                if entry.known:
                    self._known[path] = entry.after
                if path in self._unseen and self._unseen[path] == entry.before:
                    self._unseen[path] = entry.after
            case FileRefused(path=path, why=why):
                self.refused[path] = why
            case AnswerReused(agent=agent):
                self.reused.add(agent)
        return self
