"""The commands that change something in a running daemon."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime.control import CommandClient, Operation, answers
from runtime.control import operations as ops

from ._access import daemon_or_idle_runtime
from ._arguments import split_key
from ._attachments import read_attachments
from ._exit import CommandError, Status, command_error, ignoring, kind_of
from ._paths import Paths
from ._terminal import note, one_line, out, styled


async def kill(paths: Paths, key: str, run: str | None) -> None:
    await _do(paths, ops.Kill(key, run))


async def restart(paths: Paths, key: str, run: str | None) -> None:
    await _do(paths, ops.Restart(key, run))


async def cancel(paths: Paths, id: str, offline: bool) -> None:
    try:
        async with daemon_or_idle_runtime(paths, ops.Show(id)) if offline else paths.daemon() as runtime:
            result = await runtime.perform(ops.Cancel(id))
    except Exception as error:
        if kind_of(error) != "no_daemon":
            raise
        raise CommandError(Status.NO_DAEMON, f"{error}; `cancel --offline` needs none") from None
    if (status := result["status"]) in ("running", "waiting"):  # only a durable actor outlives a cancel
        out(one_line(f"{id} goes on; any message that it had in hand is now a dead letter"))
    else:
        out(one_line(f"cancelled run {id}" if status == "cancelled" else f"run {id} had already ended: {status}"))
    for warning in result["warnings"] if status == "cancelled" else ():
        out(styled(one_line(f"Warning: {warning}", 2000), "yellow"))


async def send(
    paths: Paths,
    text: str,
    session: str | None,
    role: str | None,
    key: str | None,
    json: bool,
    attach: list[Path],
    **options: Any,
) -> None:
    if role is not None and session is None:
        raise CommandError(Status.USAGE, "--role goes with --session; name the session too")
    index = None
    if key is not None:
        session, role, index = _split(key)
    message = ops.Send(text, session, role, index, attachments=read_attachments(attach), **options)
    if json:
        await _do(paths, replace(message, text=None, value=_parse("the message", text)))
    elif message.run is not None and message == ops.Send(text, run=message.run):
        await _do(paths, ops.Steer(message.run, text))  # which an older daemon knows too
    else:
        await _do(paths, message)


async def resolve(paths: Paths, id: str, result: str | None, retry: bool, reuse: bool, step: str | None) -> None:
    if retry or reuse:
        await _do(paths, ops.Resolve(id, "retry" if retry else "reuse", step=step))
    else:
        await _do(paths, ops.Resolve(id, "result", _parse("--result", str(result)), step))


async def suppress(
    paths: Paths, target: str, session: str | None, reason: str | None, turns: int | None, run: str | None
) -> None:
    usual = ops.Suppress(*_locate(target, session), run=run)
    await _do(paths, replace(usual, reason=reason or usual.reason, turns=usual.turns if turns is None else turns))


async def release(paths: Paths, target: str, session: str | None) -> None:
    await _do(paths, ops.Release(*_locate(target, session)))


async def approve(paths: Paths, id: str, call: str | None, arguments: str | None) -> None:
    await _do(paths, ops.Approve(id, call, arguments and arguments.lstrip("\ufeff")))


async def deny(paths: Paths, id: str, call: str | None, reason: str) -> None:
    await _do(paths, ops.Deny(id, call, reason))


async def reload(paths: Paths) -> None:
    await _on_each(paths, _reload)


async def stop(paths: Paths) -> None:
    """Returns once the state folder is free, so that a script can start the next daemon at once."""
    await _on_each(paths, _stop)


async def _reload(daemon: CommandClient, pid: int) -> str:
    return (await daemon.perform(ops.Reload()))["message"]


async def _stop(daemon: CommandClient, pid: int) -> str:
    with ignoring("daemon_gone"):
        await daemon.perform(ops.Stop())
        while True:
            await daemon.perform(ops.Health())
            await asyncio.sleep(0.05)
    await _wait_exit(pid)
    return "the daemon has stopped"


async def _on_each(paths: Paths, act: Callable[[CommandClient, int], Awaitable[str]]) -> None:
    """Act on all the folder's replicas at once, and say which those were."""
    async with paths.daemon() as daemon:
        first = await daemon.perform(ops.Health())
        if "replica" not in first:
            return out(one_line(await act(daemon, first["pid"])))
    missed, endings = set(first["replicas"]), list[CommandError]()

    async def act_on(client: CommandClient) -> None:
        try:
            async with client:
                health = await client.perform(ops.Health())
                missed.discard(health.get("replica", ""))
                if first["temporary"] or not health["temporary"]:  # another command leaves by itself
                    out(one_line(f"pid {health['pid']}: {await act(client, health['pid'])}"))
        except Exception as error:
            if (ending := command_error(error)) is None:
                raise
            if kind_of(error) != "no_daemon":
                endings.append(CommandError(ending.status, *(f"pid {client.pid}: {x}" for x in ending.problems)))

    await asyncio.gather(*map(act_on, paths.daemon().each()))
    if missed:
        note(f"not reached, of the replicas on this database: {', '.join(sorted(missed))}")
    if endings:
        raise CommandError(endings[0].status, *sorted(problem for each in endings for problem in each.problems))
    return None


async def _wait_exit(pid: int) -> None:
    """Briefly: a process that its parent has not reaped seems to be there for ever."""
    for _ in range(20):
        try:
            os.kill(pid, 0)
        except OSError:
            return
        await asyncio.sleep(0.05)


async def _do(paths: Paths, operation: Operation[answers.Done]) -> None:
    async with paths.daemon() as daemon:
        out(one_line((await daemon.perform(operation))["message"]))


def _parse(what: str, text: str) -> object:
    try:
        value = json.loads(text.lstrip("\ufeff"))
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        remedy = """write true, 12, null, '{"a": 1}', or '"text"' with both pairs of quotes"""
        raise CommandError(Status.USAGE, f"{what} is not JSON ({error}); {remedy}") from None
    return value


def _locate(target: str, session: str | None) -> tuple[str, str]:
    if session is not None:
        return session, target.removeprefix("@")
    session, role, index = _split(target, remedy="write session/role/index, or add --session")
    return session, f"{role}/{index}"


def _split(key: str, remedy: str = "write session/role/index, as `dump` shows it") -> tuple[str, str, int]:
    if (parts := split_key(key)) is None:
        raise CommandError(Status.USAGE, f"{key!r} is not a key; {remedy}")
    return parts
