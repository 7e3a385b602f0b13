"""Finds a runtime for `run`, `batch` and `chat`: the one that holds the state folder, or else one in this process.

A command that hosts a runtime serves other commands too, but leaves when its own work is done. Its guests then
start over: one becomes the host, and each finds its runs again by their ids. So do those of a replica that leaves or
falls silent, if another in the folder can go on.
"""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TypeVar

from runtime.control import CommandClient, Operations
from runtime.control import operations as ops

from ._exit import CommandError, Status, ignoring, kind_of
from ._paths import Paths
from ._terminal import note

T = TypeVar("T")
Work = Callable[[Operations], Awaitable[T]]

LEAVING = ("daemon_gone", "no_daemon", "draining", "stopped", "journal_closed", "not_answering")
_HELD = ("already_running", "state_locked")
_POLL = 0.1
_LONGEST_WAIT = 60.0
_LOOK_EVERY = 1.0
_SILENT_AFTER = 5.0


class _TryAgain(Exception):
    """The state folder is changing hands."""


async def with_runtime(paths: Paths, work: Work[T], *, daemon_only: bool = False) -> T:
    """Call `work` with a runtime's operations; again if its host leaves or freezes, so it must be able to carry on."""
    if paths.config_file and not paths.config_file.exists():
        paths.load_config()  # raises; a daemon's config must not quietly stand in for a misspelt one
    loop = asyncio.get_running_loop()
    if task := asyncio.current_task():
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        return await _as_guest_or_host(paths, work, daemon_only=daemon_only)
    finally:
        loop.remove_signal_handler(signal.SIGTERM)  # one that reaches a closing loop prints a traceback


async def _as_guest_or_host(paths: Paths, work: Work[T], *, daemon_only: bool) -> T:
    loop = asyncio.get_running_loop()
    held_since = None
    while True:
        try:
            async with AsyncExitStack() as stack:
                if holder := await _connect(paths, stack, required=daemon_only):
                    held_since = None
                    return await _as_guest(paths, holder, work, daemon_only=daemon_only)
                return await work(await _host(paths, stack))
        except _TryAgain as again:
            held_since = held_since or loop.time()
            if again.__cause__ and loop.time() - held_since > _LONGEST_WAIT:
                raise again.__cause__ from None
            await asyncio.sleep(_POLL)


async def _connect(paths: Paths, stack: AsyncExitStack, *, required: bool) -> CommandClient | None:
    try:
        return await stack.enter_async_context(paths.daemon())
    except Exception as error:
        if required or kind_of(error) not in LEAVING or kind_of(error) == "not_answering":
            raise
        return None


async def _as_guest(paths: Paths, holder: CommandClient, work: Work[T], *, daemon_only: bool) -> T:
    is_daemon = False
    watching = asyncio.create_task(_leave_if_silent(paths, holder))
    try:
        health = await holder.perform(ops.Health())
        is_daemon = not health["temporary"]
        if daemon_only and not is_daemon:
            raise CommandError(Status.NO_DAEMON, "--detach needs a daemon; start one with `beamtree serve`")
        if not _same_file(health["config"], paths.config_file):
            if not is_daemon:
                await _wait_until_gone(paths, holder)
            elif paths.config_file:
                theirs = health["config"] or "no config file"
                note(f"the daemon does the work, with {theirs} and not {paths.config_file}")
        return await _retrying_while_blocked(holder, work)
    except Exception as error:
        if kind_of(error) == "missing_key":
            raise CommandError(
                Status.USAGE, f"{error} for the process that holds {paths.state_dir}, and start that again"
            ) from None
        # A daemon's place is not taken: it was stopped on purpose, or is about to be started again.
        if kind_of(error) not in LEAVING or (is_daemon and not await _has_another(paths, holder)):
            raise
        raise _TryAgain from None
    finally:
        watching.cancel()


async def _has_another(paths: Paths, holder: CommandClient) -> bool:
    """Whether the folder has another replica that takes work."""
    if holder.pid is None:
        return False
    try:
        async with asyncio.timeout(_SILENT_AFTER), paths.daemon() as other:
            health = await other.perform(ops.Health())
    except Exception as error:
        if not (kind_of(error) or isinstance(error, TimeoutError)):
            raise
        return False
    return other.socket != holder.socket and health["alive"] and health["reason"] != "draining"


async def _leave_if_silent(paths: Paths, holder: CommandClient) -> None:
    """The sessions of a replica that is paused or blocked pass to the others, and it would never tell."""
    while holder.pid is not None:
        await asyncio.sleep(_LOOK_EVERY)
        try:
            async with asyncio.timeout(_SILENT_AFTER):
                is_alive = (await holder.perform(ops.Health()))["alive"]
        except TimeoutError:
            is_alive = False
        except Exception as error:
            if kind_of(error) is None:
                raise
            return  # the work finds that out too
        if not is_alive and await _has_another(paths, holder):
            holder.disconnect()


async def _retrying_while_blocked(holder: CommandClient, work: Work[T]) -> T:
    while True:
        if not (health := await holder.perform(ops.Health()))["alive"]:
            note(f"waiting, since {health['reason']}")
            while not (await holder.perform(ops.Health()))["alive"]:
                await asyncio.sleep(_POLL)
        with ignoring("loop_blocked"):
            return await work(holder)
        await asyncio.sleep(_POLL)


async def _wait_until_gone(paths: Paths, holder: CommandClient) -> None:
    """Ends by raising "daemon_gone". That command's roles and models are not the ones that this one was given."""
    busy = f"a command with another config holds {paths.state_dir}"
    note(f"waiting, since {busy}; give this one its own --state-dir to go ahead")
    while True:
        await asyncio.sleep(_POLL)
        await holder.perform(ops.Health())


async def _host(paths: Paths, stack: AsyncExitStack) -> Operations:
    from runtime.daemon import host_for_command

    config = paths.load_config()
    try:
        return await stack.enter_async_context(host_for_command(config, paths.state_dir, note))
    except Exception as error:
        if kind_of(error) in _HELD:
            raise _TryAgain from error
        raise


def _same_file(theirs: str | None, ours: Path | None) -> bool:
    return (theirs and os.path.realpath(theirs)) == (ours and os.path.realpath(ours))
