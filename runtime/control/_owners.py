"""Forwards an operation on a session to the replica that owns it."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from runtime.control import answers
from runtime.control import operations as ops
from runtime.control._arguments import parse_key
from runtime.control._health import DatabaseProbe
from runtime.control._main_loop import MainLoop
from runtime.control._rows import replica_row
from runtime.errors import BeamtreeError, UsageError
from runtime.replicas import Replicas
from runtime.sessions import RunDirectory

A = TypeVar("A")
_Found = tuple[str, str | None]
"""A session and its owner."""

_ANSWER_WITHIN = 3.0
_KINDS: dict[str, Any] = {kind.name: kind for kind in (ops.Dump, ops.Why, ops.Inspect, ops.Kill, ops.Restart)}


class Owners:
    """The way to the replicas that own sessions, for any thread. `answer_here` must ask no other replica."""

    def __init__(
        self,
        loop: MainLoop,
        directory: RunDirectory,
        probe: DatabaseProbe,
        answer_here: Callable[[ops.Operation[Any]], Awaitable[Any]],
    ) -> None:
        self._loop = loop
        self._directory = directory
        self._replicas = replicas = directory.environment.replicas
        self._probe = probe
        self._answer_here = answer_here
        self._perform_there = replicas.calls.expose("operation", self._perform_for_replica)
        self._ping = replicas.calls.expose("ping", _answer_ping)

    async def answer(self, operation: ops.Why | ops.Inspect | ops.Kill | ops.Restart) -> Any:
        found = await self._find_owner(session := parse_key(operation.key).session)
        if not (found and (owner := found[1]) and self._is_another(owner)):
            try:
                return await self._answer_here(operation)
            except UsageError as error:
                if found or error.kind != "unknown_actor":
                    raise
                cause = f"{operation.key} is not on this replica, which cannot ask the journal where it is just now"
                raise BeamtreeError("owner_unknown", f"{cause}; `dump` says why, and lists the others") from None
        answer: Any = await self._loop.run_once_started(partial(self._ask, owner, session, operation))
        if "message" in answer:
            return {"message": f"on replica {owner}: {answer['message']}"}
        for row in answer.get("chain") or [answer["actor"]]:
            row["replica"] = owner
        return answer

    async def _find_owner(self, session: str | None, run: str | None = None) -> _Found | None:
        """The session, by default the run's, and the replica that has it. None while the journal cannot be asked."""
        if session is None and (in_memory := self._directory.runs.get(run or "")):
            session = in_memory.session
        if session is not None and (awake := self._directory.sessions.get(session)) and awake.store:
            return session, self._replicas.own.name

        async def read() -> _Found:
            journal = self._directory.environment.journal.fail_fast
            record = await journal.run(run) if session is None and run else None
            name = session or (record.session if record else "")
            return name, await journal.owner(name)

        return await self._loop.try_run(read)

    def _is_another(self, owner: str) -> bool:
        """Whether it is neither this replica nor one of its workers."""
        other = self._replicas.others.get(owner)
        return self._replicas.own.name not in (owner, other and other.head)

    async def dump(self, wanted: ops.Dump) -> answers.Tree:
        """With the list of replicas."""
        found = await self._find_owner(wanted.session, wanted.run) if wanted.session or wanted.run else None
        tree: answers.Tree | None = None
        silent = []
        if found and (owner := found[1]) and self._is_another(owner):
            try:
                tree = await self._loop.run_once_started(partial(self._ask, owner, found[0], wanted))
            except BeamtreeError:
                silent = [owner]
            for row in tree["actors"] if tree else ():
                row["replica"] = owner
        tree = tree or cast("answers.Tree", await self._answer_here(wanted))
        own, now = self._replicas.own, self._directory.environment.clock.now()
        tree["replica"] = own.name
        tree["replicas"] = [
            replica_row(own, len(self._directory.sessions)),
            *map(replica_row, self._replicas.others.values()),
        ]
        tree["replicas_age"] = round(now - (self._probe.heartbeat_at or own.started_at), 1)
        if found:
            tree["owner"] = found[1]
        if silent:
            tree["unanswered"] = silent
        return tree

    async def refuse_trace(self, key: str) -> None:
        """Raises "session_elsewhere" if another replica has the key's session."""
        found = await self._find_owner(parse_key(key).session)
        if found and (owner := found[1]) and self._is_another(owner):
            cause = f"session {found[0]!r} is on replica {owner}, and a trace reaches no other replica"
            raise BeamtreeError("session_elsewhere", f"{cause}; {_where_to_ask(self._replicas, owner)}")

    async def _ask(self, owner: str, session: str, operation: ops.Operation[A]) -> A:
        """Raises "owner_silent" if nothing was done. A kill is not safe to repeat, so nothing is sent twice."""
        arguments = json.dumps(vars(operation))
        try:
            async with asyncio.timeout(_ANSWER_WITHIN):
                if operation.reads:
                    return cast("A", json.loads(await self._perform_there(owner, operation.name, arguments)))
                await self._ping(owner)  # since a restart may rightly take long
        except TimeoutError:
            raise self._silent(owner, session) from None
        except BeamtreeError as error:
            raise self._silent(owner, session) if error.kind == "replica_lost" else error from None
        return cast("A", json.loads(await self._perform_there(owner, operation.name, arguments)))

    async def _perform_for_replica(self, name: str, arguments: str) -> str:
        """Both are JSON in ASCII, since a key or a description may hold what is not UTF-8."""
        try:
            operation = TypeAdapter(_KINDS[name]).validate_python(json.loads(arguments))
        except (KeyError, ValidationError):
            why = f"replica {self._replicas.own.name} has that session, and cannot read this {name}"
            raise BeamtreeError("version_mismatch", f"{why}; bring all to the same version of beamtree") from None
        return json.dumps(await self._answer_here(operation), default=str)

    def _silent(self, owner: str, session: str) -> BeamtreeError:
        remedy = _where_to_ask(self._replicas, owner)
        return BeamtreeError(
            "owner_silent",
            f"session {session!r} is on replica {owner}, which does not answer, so nothing was done. It may be dead, "
            f"paused or blocked, and then its sessions move after journal.lease; {remedy}",
        )


def _where_to_ask(replicas: Replicas, name: str) -> str:
    other = replicas.others.get(name)
    if other is None or other.head:
        return "`dump` lists the replicas"
    return f"to ask it directly, use `--pid {other.pid}` with its state folder on {other.host}"


async def _answer_ping() -> None:
    pass
