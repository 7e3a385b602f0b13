"""Keeps awake the sessions that have work, and lets the others hibernate to the journal."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from actors import Actor, StartFailed
from runtime._keys import system_key
from runtime.journal import Finish
from runtime.model import Failure, Usage
from runtime.sessions._board import Board, Slot
from runtime.sessions._on_show import ON_SHOW, marked_sessions
from runtime.sessions._result import Result
from runtime.sessions._session import session_spec
from supervisors import ChildError, DynamicSupervisor, start_child, terminate_child

SESSIONS = system_key("sessions")
_BATCH = 256  # those woken together take each step together, which is cheaper, and share their commits
_LONGEST_WAIT = 1.5
_BUSY, _SAMPLE = 0.7, 0.02  # a share of the time, over that many seconds


class Resumer(Actor):
    """With `resume`, it also reopens every session that has unfinished runs and no live owner."""

    def __init__(self, board: Board, lease: float, resume: bool) -> None:
        self._board = board
        self._lease = lease
        self._resume = resume
        self._registry = board.services.registry
        self._sessions = self._registry.via(SESSIONS, DynamicSupervisor)

    async def init(self) -> None:
        self.start_task(self._wake_sessions())
        self.start_task(self._keep_leases())
        self.start_task(self._show_suppressions())

    def describe(self) -> Mapping[str, object]:
        board = self._board
        return {"status": "idle", "runs": len(board.runs), "sessions": len(board.slots), "waking": len(board.waking)}

    async def _wake_sessions(self) -> None:
        """Work in hand goes first: while the loop is busy, a burst waits on the board, where a run is small."""
        board = self._board
        board.waking.update(board.slots)
        while True:
            while not board.waking:
                await board.line_grew.wait()
            for _ in range(min(_BATCH, len(board.waking))):
                self.start_task(self._keep(board.waking.popitem(last=False)[1]))
            if board.waking:
                await _wait_for_slack()

    async def _keep_leases(self) -> None:
        board, journal = self._board, self._board.services.journal
        while True:
            held = [slot.roster.store for slot in board.slots.values() if slot.roster]
            still_ours = await journal.renew(board.owner)
            for store in held:
                if store.name not in still_ours:
                    store.lose("its lease has passed to another process")
            if self._resume and not board.services.drain.begun:
                for session in await journal.orphans(board.owner):
                    board.slot(session)
            await asyncio.sleep(self._lease / 3)

    async def _show_suppressions(self) -> None:
        while True:
            for session in await marked_sessions(self._board.services.journal):
                if self._resume:
                    self._board.slot(session).lingers = True
            await asyncio.sleep(ON_SHOW)

    async def _keep(self, slot: Slot) -> None:
        key = system_key("session", slot.name)
        while not slot.fault and (slot.needed or key in self._registry):
            if key not in self._registry:
                with suppress(StartFailed, ChildError):  # killed as it started, or started by our predecessor
                    await start_child(self._sessions, session_spec(self._board, slot))
            elif slot.needed:
                await slot.changed.wait()
            elif not await self._is_disturbed(slot):
                await self._close(slot)
        await self._close(slot)
        del self._board.slots[slot.name]
        self._give_up(slot)

    async def _is_disturbed(self, slot: Slot) -> bool:
        if slot.lingers:
            suppressing = bool(slot.roster and slot.roster.store.suppressions)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(self._board.catalog.limits.session_idle, suppressing * ON_SHOW)):
                    await slot.changed.wait()
                    return True
        return slot.needed

    async def _close(self, slot: Slot) -> None:
        if (key := system_key("session", slot.name)) in self._registry:
            slot.roster = None
            with suppress(ChildError):
                await terminate_child(self._sessions, key)

    def _give_up(self, slot: Slot) -> None:
        """The runs of a session that cannot be opened here fail, unless they are now another process's."""
        slot.changed.notify()
        for run in slot.runs.values():
            if slot.fault and slot.fault.kind == "crashed" and not run.closing:
                error = Failure(kind=slot.fault.kind, message=slot.fault.message)
                usage = run.crew.usage if run.crew else Usage()
                result = Result(id=run.id, session=run.session, status="failed", error=error, usage=usage)
                commit = self._board.services.journal.commit(None, Finish(run.id, "failed", result.model_dump_json()))
                self._board.conclude(run, result, asyncio.ensure_future(commit))
            else:
                self._board.remove(run)


async def _wait_for_slack() -> None:
    give_up = time.monotonic() + _LONGEST_WAIT
    while (wall := time.monotonic()) < give_up:
        cpu = time.thread_time()
        await asyncio.sleep(_SAMPLE)
        if time.thread_time() - cpu < _BUSY * (time.monotonic() - wall):
            return
