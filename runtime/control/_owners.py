"""Puts a question about a session to the replica that has it."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from runtime.replicas import Replicas

A = TypeVar("A")

_ANSWER_WITHIN = 3.0
_KINDS: dict[str, Any] = {kind.name: kind for kind in (ops.Dump, ops.Why, ops.Inspect, ops.Kill, ops.Restart)}


class Owners:
    """Use it on the runtime's loop. `answer_here` must ask no other replica."""

    def __init__(self, replicas: Replicas, answer_here: Callable[[ops.Operation[Any]], Awaitable[Any]]) -> None:
        self._replicas = replicas
        self._answer_here = answer_here
        self._ask = replicas.calls.expose("operation", self._answer)
        self._greet = replicas.calls.expose("greet", _greeted)

    async def ask(self, owner: str, session: str, operation: ops.Operation[A]) -> A:
        """Raises "owner_silent" if nothing was done. A kill is not safe to repeat, so nothing is sent twice."""
        arguments = json.dumps(vars(operation))
        try:
            async with asyncio.timeout(_ANSWER_WITHIN):
                if operation.reads:
                    return cast("A", json.loads(await self._ask(owner, operation.name, arguments)))
                await self._greet(owner)  # since a restart may rightly take long
        except TimeoutError:
            raise self._silent(owner, session) from None
        except BeamtreeError as error:
            raise self._silent(owner, session) if error.kind == "replica_lost" else error from None
        return cast("A", json.loads(await self._ask(owner, operation.name, arguments)))

    async def _answer(self, name: str, arguments: str) -> str:
        """Both are JSON in ASCII, since a key or a description may hold what is not UTF-8."""
        try:
            operation = TypeAdapter(_KINDS[name]).validate_python(json.loads(arguments))
        except (KeyError, ValidationError):
            why = f"replica {self._replicas.own.name} has that session, and cannot read this {name}"
            raise BeamtreeError("version_mismatch", f"{why}; bring all to the same version of beamtree") from None
        return json.dumps(await self._answer_here(operation), default=str)

    def _silent(self, owner: str, session: str) -> BeamtreeError:
        return BeamtreeError(
            "owner_silent",
            f"session {session!r} is on replica {owner}, which does not answer, so nothing was done. It may be dead, "
            f"paused or blocked, and then its sessions move after journal.lease; {where_to_ask(self._replicas, owner)}",
        )


def where_to_ask(replicas: Replicas, name: str) -> str:
    other = replicas.others.get(name)
    if other is None or other.head:
        return "`dump` lists the replicas"
    return f"to ask it directly, use `--pid {other.pid}` with its state folder on {other.host}"


async def _greeted() -> None:
    pass
