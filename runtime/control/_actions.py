"""The operations that go to the sessions or to a supervisor. They run on the runtime's loop."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from actors import ActorDied, StartFailed
from registry import Key, Registry, Snapshot
from runtime._keys import system_key
from runtime.control import operations as ops
from runtime.control._actor import CONTROL
from runtime.control.answers import Done, Json
from runtime.errors import BeamtreeError, UsageError
from runtime.model import Message
from runtime.sessions import Result, RunRequest, Sessions
from supervisors import ChildError, recycle_child

ROOT = system_key("root")


class Actions:
    def __init__(self, registry: Registry, sessions: Sessions) -> None:
        self._registry = registry
        self._sessions = sessions

    async def do(self, operation: ops.Operation[Any]) -> Json | Done:
        sessions = self._sessions
        match operation:
            case ops.Submit():
                result, _ = await sessions.submit(_request(operation))
            case ops.Wait(id, timeout):
                result = await self._wait(id, timeout)
            case ops.Show(id):
                result = await sessions.report(id)
            case ops.Cancel(id):
                result = await sessions.cancel(id)
            case _:
                return {"message": await self._command(operation)}
        return result.model_dump(mode="json")

    async def _command(self, operation: ops.Operation[Any]) -> str:
        sessions = self._sessions.commands
        match operation:
            case ops.Steer(id, text):
                return f"sent to {_count(await sessions.steer(id, text), 'agent')}"
            case ops.Send(text, session, role, index):
                return f"sent to {_count(await sessions.tell_all(text, session, role, index), 'agent')}"
            case ops.Approve(id, call_id):
                return f"approved {await sessions.decide(id, True, call_id)} in run {id}"
            case ops.Deny(id, call_id, reason):
                return f"denied {await sessions.decide(id, False, call_id, reason)} in run {id}"
            case ops.Suppress(session, target, reason, turns):
                made = (await sessions.suppress(session, target, reason, turns))[-1]
                return f"suppressed {made.target} in session {session} for {_count(made.turns, 'turn')}"
            case ops.Release(session, target):
                await sessions.release(session, target)
                return f"released {target} in session {session}"
            case ops.Kill(key):
                return self._kill(await self._supervised(key))
            case ops.Restart(key):
                return await self._restart(await self._supervised(key))
        raise TypeError(f"{operation!r} is not an operation")

    async def _wait(self, id: str, timeout: float | None) -> Result:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self._sessions.wait(id)
        return await self._sessions.result(id)

    async def _supervised(self, key: str) -> Snapshot:
        if (parsed := parse_key(key)) not in self._registry:
            await self._sessions.commands.wake_agent(parsed)
        actor = find_actor(self._registry, key)
        if actor.status == "zombie":
            raise BeamtreeError(
                "not_running", f"{key} is dead, but its code ignores that; only a restart of the process ends it"
            )
        if actor.key == ROOT:
            raise UsageError("bad_request", f"{key} is the root, which nothing would restart; use `stop`")
        return actor

    def _kill(self, actor: Snapshot) -> str:
        if (ref := self._registry.lookup(actor.key)) is None:
            raise BeamtreeError("not_running", f"{actor.key} is down, and about to be restarted; try again then")
        ref.kill()
        return f"killed {actor.key}"

    async def _restart(self, actor: Snapshot) -> str:
        if actor.key == CONTROL:
            raise UsageError("bad_request", f"{actor.key} carries this request, so it could not answer; use `kill`")
        supervisor = self._registry.lookup(actor.parent) if actor.parent else None
        if supervisor is None:
            raise BeamtreeError("not_restarted", f"{actor.key} has no running supervisor with a key; use `kill`")
        try:
            await recycle_child(supervisor, actor.key)
        except (ChildError, StartFailed, ActorDied) as error:
            raise BeamtreeError("not_restarted", str(error)) from None
        return f"restarted {actor.key}"


def parse_key(text: str) -> Key:
    try:
        return Key.parse(text)
    except ValueError as error:
        raise UsageError("bad_request", str(error)) from None


def find_actor(registry: Registry, text: str) -> Snapshot:
    """Works from any thread."""
    key = parse_key(text)
    found = registry.snapshot(key) or next((zombie for zombie in registry.zombies() if zombie.key == key), None)
    if found is None:
        raise UsageError("unknown_actor", f"no actor has the key {text}; it may have finished. `dump` lists them")
    return found


def _request(submit: ops.Submit) -> RunRequest:
    history = [Message(role=role, text=text) for role, text in submit.history]
    return RunRequest.of(**{**vars(submit), "history": history})


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
