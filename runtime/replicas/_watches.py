"""Hearing of the progress of runs that are in another replica, or in none."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager

from runtime.journal import MISSED, PROGRESS, Journal, Unwatch, Watch
from runtime.replicas._members import Members
from runtime.replicas._notices import Notices, commit_unawaited

_TELL_AGAIN_AFTER = 0.05  # for a commit that was under way as the watch was stored

Watcher = Callable[[bool], object]
"""Hears that it should read the run again, and whether that may have ended."""


class Watches:
    """The runs that are watched here. A watch is stored only if there are other replicas and the run is not `local`."""

    def __init__(self, journal: Journal, members: Members, notices: Notices) -> None:
        self.local: Container[str] = ()
        self._journal = journal
        self._members = members
        self._watchers: dict[str, dict[object, tuple[Watcher, bool]]] = {}
        self._stored: dict[str, bool] = {}
        self._others: set[str] = set()
        members.on_heartbeat.append(self._after_heartbeat)
        notices.listen(PROGRESS, lambda run, ended: self._tell([run], ended))
        notices.listen(MISSED, lambda: self._tell(list(self._stored)))

    @contextmanager
    def watching(self, run: str, watcher: Watcher, *, every_commit: bool = False) -> Iterator[None]:
        watchers = self._watchers.setdefault(run, {})
        watchers[token := object()] = watcher, every_commit
        self.review(run)
        try:
            yield
        finally:
            del watchers[token]
            if not watchers:
                del self._watchers[run]
                if self._stored.pop(run, None) is not None:
                    commit_unawaited(self._journal, Unwatch(run, self._members.own.name))

    def review(self, run: str) -> None:
        """Call it also when a run leaves memory unfinished."""
        if self._members.others and (watchers := self._watchers.get(run)) and run not in self.local:
            every_commit = any(every for _, every in watchers.values())
            if run not in self._stored or every_commit > self._stored[run]:
                self._stored[run] = every_commit
                stored = commit_unawaited(self._journal, Watch(run, self._members.own.name, every_commit))
                stored.add_done_callback(lambda _: self._tell_twice(run))

    def note_end(self, run: str) -> None:
        """Of one that was `local`, and so had no watch."""
        self._tell([run])

    def _after_heartbeat(self, lapsed: bool) -> None:
        if lapsed:  # its watches may have been removed
            commit_unawaited(self._journal, *(Unwatch(run, self._members.own.name) for run in self._stored))
            self._stored.clear()
        if lapsed or self._others != self._members.others.keys():
            self._others = set(self._members.others)
            self._tell(list(self._stored))  # a run's owner may have gone
            for run in self._watchers:
                self.review(run)

    def _tell_twice(self, run: str) -> None:
        self._tell([run])
        asyncio.get_running_loop().call_later(_TELL_AGAIN_AFTER, self._tell, [run])

    def _tell(self, runs: Iterable[str], ended: bool = True) -> None:
        for run in runs:
            for watcher, every_commit in list(self._watchers.get(run, {}).values()):
                if ended or every_commit:
                    watcher(ended)
