"""What a reader of the journal cannot find there: that a run has committed more, and the replies under way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal

Change = Literal["text", "commit", "end"]


@dataclass(slots=True, eq=False)
class Draft:
    """The text so far of one attempt at a reply. It only grows: a further attempt is another draft.

    Attributes:
        position: How many entries the agent's stream had when the call began.
        reason: Why the attempt before it, if there was one, was given up.
    """

    position: int
    models: tuple[str, ...]
    chunks: list[str]
    reason: str = "retried"


class Progress:
    """The followers of runs, and the drafts of their replies.

    Nothing queues here. A follower hears that something changed, and looks when it is ready.
    Attributes:
        may_miss: Other processes commit too, so followers must also look now and then.
        on_follow: Hears of a run's first follower, and that its last has left.
        watch: Tells a follower of a run's commits in other replicas, while it is entered.
    """

    def __init__(self) -> None:
        self.may_miss = self.closed = False
        self.on_follow: Callable[[str, bool], None] | None = None
        self.watch: Callable[[str, Callable[[Change], None]], AbstractContextManager[None]] = lambda *_: nullcontext()
        self.followers: dict[str, dict[Callable[[Change], None], None]] = {}
        self._drafts: dict[str, dict[str, Draft]] = {}

    @contextmanager
    def following(self, run: str, callback: Callable[[Change], None]) -> Iterator[None]:
        if run not in self.followers and self.on_follow:
            self.on_follow(run, True)
        self.followers.setdefault(run, {})[callback] = None
        try:
            with self.watch(run, callback):
                yield
        finally:
            del self.followers[run][callback]
            if not self.followers[run]:
                del self.followers[run]
                if self.on_follow:
                    self.on_follow(run, False)

    def note(self, run: str, change: Change) -> None:
        for callback in self.followers.get(run, ()):
            callback(change)

    def drafts(self, run: str) -> Mapping[str, Draft]:
        """By the agent's id in its run."""
        return self._drafts.get(run, {})

    def begin_draft(self, run: str, task: str, draft: Draft) -> None:
        self._drafts.setdefault(run, {})[task] = draft
        self.note(run, "text")

    def end_draft(self, run: str, task: str, draft: Draft) -> None:
        """A call that swallowed its kill may end after the next has begun, so it names its own draft."""
        if (drafts := self._drafts.get(run)) and drafts.get(task) is draft:
            del drafts[task]
            if not drafts:
                del self._drafts[run]

    def close(self) -> None:
        self.closed = True
        for run in self.followers:
            self.note(run, "end")
