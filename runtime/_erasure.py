"""Forgetting a session: cancel its runs, close it, erase its rows, drop it from memory, and scrub the files.

Each step can be done again, and a session's rows go only after its forks'. So after a crash a second call finishes.
"""

from __future__ import annotations

import asyncio
import contextvars
import json
from collections import defaultdict
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any, TypeVar

from registry.lowlevel import node_of
from runtime.agents import SessionStore, check_name
from runtime.durable import AWAKE_MARK, DIVERGED
from runtime.errors import BeamtreeError
from runtime.events import Event
from runtime.journal import EraseReceipts, EraseRuns, EraseSession, Lease, Notify, Put, RelatedRun, Share, Write
from runtime.replicas import Elsewhere
from runtime.schedules import Scheduler
from runtime.sessions import ACTOR_RUN, DEAD_LETTERS, DURABLE_ACTORS, Sessions

T = TypeVar("T")

_RUNS_PER_COMMIT = 20  # so that other sessions' commits get in between
_CANCELS_AT_ONCE = 200
_FORGOTTEN = "forgotten"  # the topic of a notice


class Erasure:
    """The service that forgets sessions, wherever they are open. Use it on the runtime's loop."""

    def __init__(self, sessions: Sessions, scheduler: Scheduler) -> None:
        self._replicas = sessions.directory.environment.replicas
        self._erase = self._replicas.calls.routed("erase", self._erase_here)
        self._replicas.notices.listen(_FORGOTTEN, self._hear_forgotten)
        self._sessions = sessions
        self._scheduler = scheduler
        self._directory = sessions.directory
        self._services = sessions.directory.environment
        self._under_way: set[asyncio.Task[Any]] = set()

    async def forget(self, session: str) -> str:
        """Returns what was done, in words."""
        check_name("session", session)
        count = await self._to_the_end(self._forget(session))
        return f"forgot session {session} and {count:,} run{'s' * (count != 1)}"

    async def _erase_here(self, session: str, runs: Sequence[str] | None) -> int:
        """Erase a session, or only these runs of it, but not their forks. Returns how many runs went."""
        lapses = self._replicas.lapses
        await self._directory.check_here(session)
        work = self._erase_session(session, lapses) if runs is None else self._erase_runs(session, runs)
        try:
            return await self._to_the_end(work)
        except BeamtreeError as error:
            if error.kind == "fenced":
                raise Elsewhere(session) from None
            raise

    async def _check_no_lapse(self, session: str, lapses: int) -> None:
        """Raises Elsewhere. Whoever took this replica for dead has asked another, and may have begun afresh."""
        await self._replicas.lease_term.wait_current(self._services.clock)
        if self._replicas.lapses != lapses:
            raise Elsewhere(session)

    def drop_from_memory(self, session: str) -> None:
        self._services.bus.forget(session, lambda run: run.startswith(ACTOR_RUN) and _is_in(run, ACTOR_RUN + session))
        self._services.providers.forget(session)
        self._directory.forget_results(session)
        node = node_of(self._services.registry)
        for letter in [each for each in node.dead_letters if _is_in(each.to, session)]:
            node.dead_letters.remove(letter)

    def _to_the_end(self, work: Coroutine[None, None, T]) -> Awaitable[T]:
        """In a task of its own: the caller may leave, or be a tool of the very session that is cancelled."""
        self._under_way.add(task := asyncio.create_task(work, context=contextvars.Context()))
        task.add_done_callback(self._under_way.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(task)

    async def _forget(self, session: str) -> int:
        count = await self._erase_with_forks(session, set())
        await self._services.journal.scrub()
        return count

    async def _erase_with_forks(self, session: str, seen: set[str]) -> int:
        """A session that began as a fork goes whole. Any other loses only the forks that were put into it."""
        seen.add(session)
        forks: defaultdict[str, list[RelatedRun]] = defaultdict(list)
        for each in await self._services.journal.fail_fast.family(session):
            forks[each.session].append(each)
        count = 0
        for name, runs in reversed(forks.items()):
            if name in seen:
                continue
            if any(each.began_session for each in runs):
                count += await self._erase_with_forks(name, seen)
            else:
                count += await self._erase(name, [each.run for each in runs])
        return count + await self._erase(session, None)

    async def _erase_session(self, session: str, lapses: int) -> int:
        directory, journal = self._directory, self._services.journal.fail_fast
        async with directory.holding(session):
            unfinished = [each.run for each in await self._runs_of(session) if not each.finished]
            await self._check_no_lapse(session, lapses)
            await self._cancel([id for id in unfinished if not id.startswith(ACTOR_RUN)])
            await self._check_no_lapse(session, lapses)
            async with directory.closed(session) as lease:
                await self._check_no_lapse(session, lapses)  # from here on, the lease fences it
                runs = [each.run for each in await self._runs_of(session)]
                letters = await journal.values("", DEAD_LETTERS)
                marks = [name for name, x in letters.items() if _is_in(json.loads(json.loads(x))["to"], session)]
                unmark = [Put("", name, None) for name in (*marks, AWAKE_MARK + session)]
                notice = Notify(None, _FORGOTTEN, (session, directory.owner))
                await self._remove(lease, runs, session, [*unmark, EraseSession(session), notice])
                self._announce(session, had_actors=any(id.startswith(ACTOR_RUN) for id in runs))
        return len(runs)

    def _hear_forgotten(self, session: str, by: str) -> None:
        """A head hears it from its own worker, after the session's last events."""
        eraser = self._replicas.others.get(by)
        if self._directory.owner not in (by, eraser and eraser.head):
            self._announce(session, had_actors=True)

    def _announce(self, session: str, *, had_actors: bool) -> None:
        if had_actors:
            DURABLE_ACTORS[self._services.registry]().forget(session)
        self._services.bus.publish_nowait(Event("session_forgotten", session, at=self._services.clock.now()))

    async def _erase_runs(self, session: str, runs: Sequence[str]) -> int:
        async def remove(store: SessionStore) -> None:
            held = store.conversation.blob_names()
            turns = [Put(session, *change) for change in store.conversation.remove(set(runs)).items()]
            await store.commit(*turns, *(Share(session, name, None) for name in held - store.conversation.blob_names()))
            await self._remove(store.lease, runs, None, [])

        await self._cancel(runs)
        await self._directory.act_on_session(session, remove)
        return len(runs)

    async def _runs_of(self, session: str) -> list[RelatedRun]:
        return [each for each in await self._services.journal.fail_fast.family(session) if each.session == session]

    async def _cancel(self, runs: Sequence[str]) -> None:
        """Newest first, so that the end of one does not start the next in a queue."""

        async def cancel(id: str) -> None:
            try:
                await self._sessions.cancel(id)
            except BeamtreeError as error:
                if error.kind not in ("unknown_run", "result_evicted"):  # else it has just ended, and gone
                    raise

        newest_first = runs[::-1]
        for start in range(0, len(runs), _CANCELS_AT_ONCE):
            await asyncio.gather(*map(cancel, newest_first[start : start + _CANCELS_AT_ONCE]))

    async def _remove(self, lease: Lease, runs: Sequence[str], session: str | None, last: Sequence[Write]) -> None:
        """What is found by the runs' ids goes no later than they do. Most sessions take one commit."""
        await self._scheduler.forget_runs(session, set(runs))
        writes: list[Write] = [EraseReceipts(tuple(runs), session)]
        for start in range(0, len(runs) or 1, _RUNS_PER_COMMIT):
            some = tuple(runs[start : start + _RUNS_PER_COMMIT])
            writes += (EraseRuns(some), *(Put("", DIVERGED + id, None) for id in some))
            is_last = start + _RUNS_PER_COMMIT >= len(runs)
            await self._services.journal.fail_fast.commit(lease, *writes, *(last if is_last else ()))
            self._directory.forget_runs(some)
            writes = []


def _is_in(key: str, session: str) -> bool:
    """A session's name may hold "/", so a prefix would not do."""
    return key.rsplit("/", 2)[:-2] == [session]
