"""Gives the head a copy of the workers' `Progress`, for the runs that somebody follows there."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack

from runtime.cluster._link import Link
from runtime.cluster._protocol import DraftUpdate, ToHead
from runtime.events import Change, Draft, Progress


class ProgressSender:
    """A worker's sender of one run's progress. While the link is backlogged, text waits for the next change."""

    def __init__(self, link: Link, progress: Progress, run: str) -> None:
        self._link = link
        self._progress = progress
        self._run = run
        self._sent: dict[str, tuple[Draft, int]] = {}
        self._changes: set[Change] = set()
        self._due: asyncio.Handle | None = None
        self._following = ExitStack()
        self._following.enter_context(progress.following(run, self._note))
        self._note("commit")  # the head may have read the journal just before one

    def close(self) -> None:
        self._following.close()
        if self._due:
            self._due.cancel()

    def _note(self, change: Change) -> None:
        self._changes.add(change)
        self._due = self._due or asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        committed, self._changes, self._due = "commit" in self._changes, set(), None
        updates = [] if self._link.is_backlogged else self._updates()
        if committed or updates:
            self._link.cast(ToHead.progress, self._run, committed, updates)

    def _updates(self) -> list[DraftUpdate]:
        drafts = self._progress.drafts(self._run)
        updates: list[DraftUpdate] = [(task, None) for task in self._sent if task not in drafts]
        for task, draft in drafts.items():
            last, count = self._sent.get(task, (None, 0))
            if last is not draft:
                updates.append((task, Draft(draft.position, draft.models, list(draft.chunks), draft.reason)))
            elif count < len(draft.chunks):
                updates.append((task, "".join(draft.chunks[count:])))
        self._sent = {task: (draft, len(draft.chunks)) for task, draft in drafts.items()}
        return updates


def receive_progress(progress: Progress, run: str, committed: bool, updates: Sequence[DraftUpdate]) -> None:
    for task, update in updates if run in progress.followers else ():
        draft = progress.drafts(run).get(task)
        if isinstance(update, Draft):
            progress.begin_draft(run, task, update)
        elif draft and update is None:
            progress.end_draft(run, task, draft)
        elif draft and update:
            draft.chunks.append(update)
    progress.note(run, "commit" if committed else "text")
