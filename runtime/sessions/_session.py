"""A session's subtree.

_session (rest_for_one)
├─ _state         the lease, the conversation, the suppressions, and what each agent has done so far
├─ _agents        a dynamic supervisor
└─ _coordinator   sees each run through
"""

from __future__ import annotations

from collections.abc import Mapping

from actors import Actor, Reason, Ref
from runtime._keys import system_key
from runtime.agents import Roster, SessionStore
from runtime.errors import BeamtreeError
from runtime.sessions._board import Board, Slot
from runtime.sessions._conduct import see_through
from supervisors import Backoff, ChildSpec, DynamicSupervisor, RestartBudget, Supervisor, TooManyRestarts

_BACKOFF = Backoff(initial=0.05, maximum=5.0)
_BUDGET = RestartBudget(max_restarts=6, max_seconds=60.0)


def session_spec(board: Board, slot: Slot) -> ChildSpec[Supervisor]:
    def on_exit(reason: Reason, restarting: bool) -> None:
        if not restarting:
            if isinstance(reason.exception, TooManyRestarts) and not board.services.drain.begun:
                slot.fault = BeamtreeError("crashed", f"session {slot.name} keeps crashing: {reason.exception}")
            slot.changed.notify()

    children = [
        ChildSpec(SessionState, system_key("state", slot.name), (board, slot), start_timeout=None),
        DynamicSupervisor.spec(system_key("agents", slot.name)),
        ChildSpec(Coordinator, system_key("coordinator", slot.name), (board, slot), start_timeout=None),
    ]
    key = system_key("session", slot.name)
    return Supervisor.spec(key, children, strategy="rest_for_one", backoff=_BACKOFF, budget=_BUDGET, on_exit=on_exit)


def elsewhere(session: str) -> BeamtreeError:
    return BeamtreeError("session_elsewhere", f"another process has session {session!r} open; send its work there")


class SessionState(Actor):
    """Each incarnation takes a new lease, which fences off whatever is left of the one before."""

    trap_exit = True

    def __init__(self, board: Board, slot: Slot) -> None:
        self._board = board
        self._slot = slot
        self._store: SessionStore | None = None
        self._roster: Roster | None = None

    async def init(self) -> None:
        self.exit_stack.callback(self._let_go)

    def _let_go(self) -> None:
        self._slot.roster = self._roster = self._store = None

    async def open(self, agents: Ref[DynamicSupervisor]) -> Roster | None:
        """The roster for this supervisor of agents; None if the session is another process's."""
        self._store = self._store or await self._take_lease()
        if self._store and not (self._roster and self._roster.supervisor is agents):
            if self._roster:
                self._roster.disband()
            self._roster = Roster(self._board.services, self._store, agents, self.start_task)
        self._slot.roster, self._slot.unopened = self._roster, False
        self._slot.changed.notify()
        return self._roster

    async def _take_lease(self) -> SessionStore | None:
        board, slot = self._board, self._slot
        believed_unfinished = dict(slot.runs)
        opened = await board.services.journal.open_session(slot.name, board.owner)
        if opened is None:
            slot.fault = elsewhere(slot.name)
            return None
        for record in opened.unfinished:
            believed_unfinished.pop(record.id, None)
            board.adopt(record)
        for finished_elsewhere in believed_unfinished.values():
            board.remove(finished_elsewhere)
        return SessionStore(opened, board.services, lambda error: self.stop(Reason.of(error)))

    async def terminate(self, reason: Reason) -> None:
        if self._store and reason.clean:
            self._board.release(self._store.lease)

    def describe(self) -> Mapping[str, object]:
        if self._store is None:
            return {"waiting_on": "the journal"}
        return {"turns": self._store.conversation.last, "suppressions": self._store.suppressions.standing()}


class Coordinator(Actor):
    """Has no state of its own: after a crash it replays each run from the top, and finds the agents again."""

    def __init__(self, board: Board, slot: Slot) -> None:
        self._board = board
        self._slot = slot

    async def init(self) -> None:
        self.start_task(self._take_runs())

    async def _take_runs(self) -> None:
        slot, registry = self._slot, self._board.services.registry
        agents = registry.lookup(system_key("agents", slot.name))
        state = registry.via(system_key("state", slot.name), SessionState)
        if agents is None or (roster := await state.call(SessionState.open, agents, timeout=None)) is None:
            return
        slot.arrivals[:] = slot.runs.values()
        while True:
            for run in slot.arrivals:
                if not run.closing:
                    self.start_task(see_through(run, roster, self._board))
            slot.arrivals.clear()
            await slot.changed.wait()

    def describe(self) -> Mapping[str, object]:
        runs = list(self._slot.runs.values())
        if held := next((run for run in runs if run.lacks), None):
            return {"status": "misconfigured", "waiting_on": f"a config for run {held.id}: {held.lacks}"}
        crews = [run.crew for run in runs if run.crew]
        tasks = (task for crew in crews for task in list(crew.tasks.values()))
        waits_for = [str(task.key) for task in tasks if not task.history.outcome and task.leads]
        if not waits_for:
            return {"status": "working" if crews else "idle"}
        more = f" and {len(waits_for) - 1} more" if len(waits_for) > 1 else ""
        return {"status": "coordinating", "waiting_on": f"agent {waits_for[0]}{more}", "waits_for": waits_for[:100]}
