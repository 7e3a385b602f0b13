"""Cancels, decisions and suppressions. Each finds its replica, and wakes what has left memory."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from registry import Key
from runtime._recorded import MAX_RESULT_CHARS
from runtime._values import encodable, json_of
from runtime.agents import (
    SessionStore,
    check_name,
    check_size,
    find_role,
    message_of,
)
from runtime.durable import Action, check_action, decide
from runtime.errors import UsageError
from runtime.journal import ACTOR_RUN, Delivered, Write
from runtime.replicas import new_name
from runtime.sessions._approvals import NoSuchCall, answer_call, arguments_text, refusal
from runtime.sessions._directory import RunDirectory
from runtime.sessions._messages import Messages, within_timeout
from runtime.sessions._run import TaskRun
from runtime.subsumption import Change, Suppressions, split_target

T = TypeVar("T")

_REASON_CHARS = 100_000
_DECISIONS = "#decisions"  # with a run's id, the recipient under which its decisions have their receipts


class WhichAgent(NamedTuple):
    """Which of the agents that have had a key an operator means."""

    run: str
    agent_id: str | None = None


class Commands:
    """An operator's commands. Each `_here` method runs in the replica that owns the session."""

    def __init__(self, directory: RunDirectory, messages: Messages) -> None:
        self._messages = messages
        self._directory = directory
        self._journal = directory.environment.journal.fail_fast
        calls = directory.environment.replicas.calls
        self._cancel = calls.routed("cancel", self._cancel_here)
        self._decide = calls.routed("decide", self._decide_here)
        self._resolve = calls.routed("resolve", self._resolve_here)
        self._suppress = calls.routed("suppress", self._suppress_here)
        self._release = calls.routed("release", self._release_here)

    async def cancel(self, id: str, then: Callable[[], Awaitable[T]]) -> T:
        async with within_timeout(f"run {id}"):
            await self._cancel(id, self._new_receipt() if id.startswith(ACTOR_RUN) else None)
            return await then()

    async def _cancel_here(self, id: str, receipt: str | None) -> None:
        """Halt the run. A durable actor gives up one more message at each cancel, so its cancels have receipts."""

        async def halt(run: TaskRun) -> bool:
            if await self._decided(id, receipt):
                return True
            if not run.ready:
                return False
            if noted := _note_decision(run, receipt, "cancelled"):
                run.commit(*noted)
            await run.halt("cancelled", "the run was cancelled")
            return True

        await self._directory.act(id, halt, until_true=True)

    async def decide(
        self, id: str, approved: bool, call_id: str | None = None, reason: str = "", arguments: object = None
    ) -> str:
        """Approve or deny a tool call; `call_id` says which, if there are several. Returns the tool's name."""
        check_size("reason", reason := encodable(reason), _REASON_CHARS)
        text = None if arguments is None else arguments_text(arguments)
        async with within_timeout(f"run {id}"):
            return await self._decide(id, approved, call_id, reason, text, self._new_receipt())

    async def _decide_here(
        self, id: str, approved: bool, call_id: str | None, reason: str, arguments: str | None, receipt: str | None
    ) -> str:
        async def answer(run: TaskRun) -> str | NoSuchCall | None:
            if name := await self._decided(id, receipt):
                return name
            note = partial(_note_decision, run, receipt)
            return await answer_call(run, approved, call_id, reason, arguments, note) if run.ready else None

        outcome = await self._directory.act(id, answer, until_true=True) or await self._decided(id, receipt)
        if isinstance(outcome, str):
            return outcome
        raise refusal(id, call_id, outcome.open if outcome else [], await self._journal.entries(id))

    async def resolve(self, run: str, action: Action, value: object = None, id: str | None = None) -> None:
        """Decide on an unknown outcome or a divergence; `id` says which, if there are several."""
        message_of([value], None, MAX_RESULT_CHARS)
        check_action(action, value)
        async with within_timeout(f"run {run}"):
            await self._resolve(run, action, json_of(value), id, self._new_receipt())

    async def _resolve_here(self, run_id: str, action: Action, value: str, id: str | None, receipt: str | None) -> None:
        async def resolve(run: TaskRun) -> str | None:
            if await self._decided(run_id, receipt):
                return "resolved"
            if not run.ready:
                return None
            if committed := decide(run, action, value, id, *_note_decision(run, receipt, action)):
                await committed
            return "resolved" if committed else "not waiting"

        outcome = await self._directory.act(run_id, resolve, until_true=True)
        if outcome != "resolved" and not await self._decided(run_id, receipt):
            raise UsageError("not_waiting", f"run {run_id} has no step to resolve; `show` tells how it stands")

    def _new_receipt(self) -> str | None:
        """An id for a decision. An owner that is lost may have made it, and the next must not make it again."""
        return new_name("d") if self._directory.environment.replicas.shared else None

    async def _decided(self, run: str, receipt: str | None) -> str | None:
        return await self._journal.reply("", run + _DECISIONS, receipt) if receipt else None

    def check_holder(self, key: Key, which: WhichAgent) -> None:
        """Raises UsageError unless that run's agent, or its coordinator, has the key now. Wake it first."""
        run = self._directory.runs.get(which.run)
        working = (each for each in (run.root, *run.open) if not each.ended) if run and run.ready else ()
        if not any(each.key == key and which.agent_id in (None, each.id) for each in working):
            why = f"that agent has ended: it no longer works as {key} in run {which.run}, so nothing was done"
            raise UsageError("not_working", f"{why}; `dump` lists those that work now")

    # Suppression

    async def suppress(
        self, session: str, target: str, reason: str, turns: int = 3, which: WhichAgent | None = None
    ) -> list[Change]:
        check_name("session", session)
        async with within_timeout(f"session {session!r}"):
            return await self._suppress(session, encodable(target).removeprefix("@"), encodable(reason), turns, which)

    async def _suppress_here(
        self, session: str, target: str, reason: str, turns: int, which: WhichAgent | None
    ) -> list[Change]:
        level = find_role(self._directory.configuration().settings.roles, split_target(target)[0]).level
        if which:
            await self._messages.wake_agent(key := _key_of(session, target))

        def suppress(held: Suppressions) -> list[Change]:
            if which:
                self.check_holder(key, which)
            return held.suppress(target, level, reason, turns)

        return await self._change(session, suppress)

    async def release(self, session: str, target: str) -> list[Change]:
        check_name("session", session)
        async with within_timeout(f"session {session!r}"):
            return await self._release(session, encodable(target).removeprefix("@"))

    async def _release_here(self, session: str, target: str) -> list[Change]:
        return await self._change(session, lambda held: held.release(target))

    async def _change(self, session: str, change: Callable[[Suppressions], list[Change]]) -> list[Change]:
        async def commit(store: SessionStore) -> list[Change]:
            changes = change(store.suppressions)
            await store.commit(store.announce(changes), *store.mark_use())
            return changes

        changes = await self._directory.act_on_session(session, commit)
        if refused := next((each for each in changes if each.type == "suppression_refused"), None):
            raise UsageError("refused", refused.reason)
        return changes


def _note_decision(run: TaskRun, receipt: str | None, reply: str) -> list[Write]:
    return [Delivered(run.id, "", run.id + _DECISIONS, receipt, reply)] if receipt else []


def _key_of(session: str, target: str) -> Key:
    role, index = split_target(target)
    if index is None:
        raise UsageError("bad_request", f"with a run, the target is one agent, as role/index; not {target!r:.80}")
    return Key(session, role, index)
