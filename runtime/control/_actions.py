"""The operations that go to the sessions or to a supervisor. They run on the runtime's loop."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from actors import ActorDied, Ref, StartFailed
from actors.lowlevel import Process
from registry import Key, Registry
from registry.lowlevel import process_at
from runtime._keys import ACTORS, ROOT
from runtime.calls import Spending
from runtime.control import operations as ops
from runtime.control._actor import CONTROL
from runtime.control._arguments import parse_key, unknown_actor
from runtime.control._messages import OperatorMessages, attachments_of
from runtime.control._rows import runtime_facts
from runtime.control.answers import Done, Json, NoteList
from runtime.control.remedies import command_on_run
from runtime.errors import BeamtreeError, UsageError
from runtime.schedules import Scheduler
from runtime.sessions import Result, RunRequest, Sessions, WhichAgent
from supervisors import BaseSupervisor, ChildError, Supervisor, recycle_child, restart_child, terminate_child


class Actions:
    """The operations that act on runs, sessions and actors. Use it on the runtime's loop."""

    def __init__(self, registry: Registry, sessions: Sessions, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._registry = registry
        self._sessions = sessions
        self._messages = OperatorMessages(sessions)

    async def do(self, operation: ops.Operation[Any]) -> Json | Done | NoteList:
        sessions = self._sessions
        match operation:
            case ops.Submit():
                result, _ = await sessions.submit(_request(operation))
            case ops.Retry() | ops.Fork():
                from runtime import reruns

                start = reruns.retry if isinstance(operation, ops.Retry) else reruns.fork
                result, _ = await start(sessions, **vars(operation))
            case ops.Wait(id, timeout):
                result = await self._wait(id, timeout)
            case ops.Show(id):
                result = await sessions.report(id)
            case ops.Cancel(id):
                result = await sessions.cancel(id)
            case ops.Files(session):
                return {"files": (await sessions.shared_state.files(session)).texts()}
            case ops.Transcript(session, limit):
                return (await sessions.shared_state.transcript(session, limit)).model_dump(mode="json")
            case ops.Memory(role, session):
                return note_list(await sessions.shared_state.notes(role, session))
            case ops.Spending(account, days, until):
                return spending_list(await sessions.spending(account, days, until))
            case ops.Schedules():
                return await self._scheduler.list()
            case ops.Fire(name):
                id, delay = await self._scheduler.fire(name)
                message = f"queued run {id}, since {delay}" if delay else f"started run {id}"
                return {"message": message, "id": id, "started": not delay}
            case _:
                return {"message": await self._command(operation)}
        return result.model_dump(mode="json")

    async def _command(self, operation: ops.Operation[Any]) -> str:
        sessions = self._sessions.commands
        match operation:
            case ops.Steer(id, text):
                return await self._messages.steer(id, text, attachments_of(operation.attachments))
            case ops.Send():
                return await self._messages.send(operation)
            case ops.Resolve():
                return await self._messages.resolve(operation)
            case ops.Approve(id, call_id, arguments):
                name = await sessions.decide(id, True, call_id, arguments=arguments)
                return f"approved {name} in run {id}{'' if arguments is None else ', with the arguments given'}"
            case ops.Deny(id, call_id, reason):
                return f"denied {await sessions.decide(id, False, call_id, reason)} in run {id}"
            case ops.Suppress(session, target, reason, turns):
                made = (await sessions.suppress(session, target, reason, turns, _which_agent(operation)))[-1]
                effect = "a task under way ends at its next step, or at once if it only waits"
                return f"suppressed {made.target} in session {session} for {_count(made.turns, 'turn')}; {effect}"
            case ops.Release(session, target):
                await sessions.release(session, target)
                return f"released {target} in session {session}; it takes tasks again, but none that has ended resumes"
            case ops.DeleteNote(role, id, session):
                await self._sessions.shared_state.delete_note(role, id, session)
                return f"deleted note {id} of {role}"
            case ops.Kill(key):
                return await self._kill(parse_key(key), _which_agent(operation))
            case ops.Restart(key):
                return await self._restart(parse_key(key), _which_agent(operation))
        raise TypeError(f"{operation!r} is not an operation")

    async def _wait(self, id: str, timeout: float | None) -> Result:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self._sessions.wait(id)
        return await self._sessions.result(id)

    async def _supervised(self, key: Key, which: WhichAgent | None) -> Process | None:
        """The actor that is listed under `key`, even if it is down."""
        if key == ROOT:
            raise UsageError("bad_request", f"{key} is the root, which nothing would restart; use `stop`")
        if process_at(self._registry, key) is None:
            await self._sessions.messages.wake_agent(key)
        if which:
            self._sessions.commands.check_holder(key, which)
        process = process_at(self._registry, key)
        if (facts := self._facts(key)).get("abandoned"):
            cause = f"{key} is the thread of tool {facts['tool']} of run {facts['run']}, which nothing can stop"
            raise BeamtreeError("not_running", f"{cause}; it ends when the function returns, or with the process")
        if process is None and any(zombie.key == key for zombie in self._registry.zombies()):
            raise BeamtreeError(
                "not_running", f"{key} is dead, but its code ignores that; only a restart of the process ends it"
            )
        return process

    def _facts(self, key: Key) -> Mapping[str, Any]:
        return runtime_facts(actor) if (actor := self._registry.snapshot(key)) else {}

    async def _kill(self, key: Key, which: WhichAgent | None) -> str:
        if (process := await self._supervised(key, which)) is None:
            raise unknown_actor(str(key))
        if process.alive:
            repeats = _warning_of_repeats(self._facts(key))
            process.ref.kill()
            return f"killed {key}{repeats}"
        if not self._is_dropped(key):
            raise BeamtreeError("not_running", f"{key} is down, and about to be restarted; try again then")
        await terminate_child(_supervisor_of(key, process), process.ref)
        return f"{key} was down already, and is no longer listed as dropped"

    async def _restart(self, key: Key, which: WhichAgent | None) -> str:
        if key == CONTROL:
            raise UsageError("bad_request", f"{key} carries this request, so it could not answer; use `kill`")
        process = await self._supervised(key, which)
        repeats = _warning_of_repeats(self._facts(key))
        try:
            if process is None:  # it may be one of the config's that has ended
                await restart_child(self._registry.via(ACTORS, Supervisor), key)
            else:
                start_again = restart_child if self._is_dropped(key) else recycle_child
                await start_again(_supervisor_of(key, process), process.ref)
        except (ChildError, StartFailed, ActorDied) as error:
            if process is None and isinstance(error, ChildError) and error.kind == "not_found":
                raise unknown_actor(str(key)) from None
            raise BeamtreeError("not_restarted", str(error)) from None
        return f"restarted {key}{repeats}"

    def _is_dropped(self, key: Key) -> bool:
        return (actor := self._registry.snapshot(key)) is not None and actor.status == "dropped"


def _which_agent(operation: ops.Kill | ops.Restart | ops.Suppress) -> WhichAgent | None:
    if operation.run is None and operation.task_id is not None:
        raise UsageError("bad_request", "a task_id is unique only within its run; give the run too")
    return None if operation.run is None else WhichAgent(operation.run, operation.task_id)


def _warning_of_repeats(facts: Mapping[str, Any]) -> str:
    if not (calls := facts.get("repeats")):
        return ""
    remedy = command_on_run("cancel", facts["run"])
    return f"; {', '.join(calls)} will run again, being idempotent. If that hangs too: {remedy}"


def _supervisor_of(key: Key, process: Process) -> Ref[BaseSupervisor]:
    if (parent := process.parent) is None or not parent.alive or not issubclass(parent.cls, BaseSupervisor):
        raise BeamtreeError("not_restarted", f"{key} has no running supervisor; use `kill`")
    return parent.ref


def note_list(notes: dict[str, str]) -> NoteList:
    return {"notes": [{"id": id, "text": text} for id, text in notes.items()]}


def spending_list(rows: list[Spending]) -> Json:
    return {"spending": [{**asdict(row), "day": row.day.isoformat()} for row in rows]}


def _request(submit: ops.Submit) -> RunRequest:
    history = [(*turn[:2], attachments_of(turn[2])) if len(turn) > 2 else turn for turn in submit.history]
    return RunRequest.of(**vars(submit) | {"history": history, "attachments": attachments_of(submit.attachments)})


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
