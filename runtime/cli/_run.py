"""`run`: one task, watched until it ends."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from runtime.config import decode, is_undecoded
from runtime.control import Operations, answers
from runtime.control import operations as ops

from . import _waiting
from ._attachments import read_attachments
from ._chaos import Chaos
from ._exit import CommandError, Status, ignoring, kind_of
from ._file_transfer import read_files
from ._hosting import with_runtime
from ._layout import duration, facts, spent, status
from ._paths import Paths
from ._progress import ALWAYS_TOLD, TOLD_IF_VERBOSE, RunTree, narrate
from ._request import UNFINISHED, cancel_quietly, finished, new_id, problem_lines, submit, task_group
from ._terminal import is_interactive, note, one_line, out, out_json, out_text, results, styled, tell

_REFRESH = 0.2
_LONG_WAIT = 30.0
_TOLD_ELSEWHERE = ("waiting", "setup")  # for a person, and for the local model
_MAX_TASK_BYTES = 16 * 2**20

_Submit = Callable[[Operations], Awaitable[answers.Result]]


async def run(
    paths: Paths,
    task: str,
    id: str | None,
    files: list[Path],
    attach: list[Path],
    detach: bool,
    json: bool,
    verbose: bool,
    chaos: bool,
    **options: Any,
) -> Status:
    if detach and (verbose or chaos):
        raise CommandError(Status.USAGE, "--verbose and --chaos need to watch the run; leave out --detach")
    request = ops.Submit(
        _read_task(task) if task or not attach else "",
        attachments=read_attachments(attach),
        id=new_id() if id is None else id,
        files=read_files(files) or None,
        **options,
    )
    submit_to = partial(_submit_once, request=request, named=id is not None)
    if detach:
        return print_accepted(await with_runtime(paths, submit_to, daemon_only=True), json=json)
    watcher = RunWatcher(str(request.id), named=id is not None, verbose=verbose, json=json, chaos=chaos)
    try:
        result = await with_runtime(paths, partial(watcher.run, submit_to=submit_to))
    except Exception as error:
        if kind_of(error) not in ("daemon_gone", "stopped"):
            raise
        raise CommandError(Status.NO_DAEMON, f"{error}; to attach then, add --id {request.id}") from None
    ended = print_result(result, json=json)
    if files and not json and request.session is None:
        note(f"to get the session's files: beamtree files {result['session']} --to DIR")
    return ended


def print_accepted(result: answers.Result, *, json: bool) -> Status:
    out_json(result) if json else out(one_line(result["id"]))
    return Status.DONE if result["status"] in ("completed", *UNFINISHED) else Status.FAILED


def print_result(result: answers.Result, *, json: bool) -> Status:
    if json:
        out_json(result)
    elif result["output"]:
        out_text(result["output"])
    tell(*problem_lines(result))
    return Status.DONE if result["status"] == "completed" else Status.FAILED


def _read_task(task: str) -> str:
    if task == "-":
        if len(data := sys.stdin.buffer.read(_MAX_TASK_BYTES + 1)) > _MAX_TASK_BYTES:
            raise CommandError(Status.USAGE, f"the task is over {_MAX_TASK_BYTES // 2**20} MiB; send less at once")
        try:
            task = decode(data)
        except ValueError as error:
            raise CommandError(Status.USAGE, f"standard input: {error}") from None
    elif is_undecoded(task):  # by an ASCII locale, which cron may give us
        task = os.fsencode(task).decode(errors="surrogateescape")
    if is_undecoded(task):
        raise CommandError(Status.USAGE, "the task is not UTF-8; convert it, with iconv for example")
    if not task.strip():
        raise CommandError(Status.USAGE, 'the task is empty; say what to do, as in: beamtree run "Explain tides"')
    return task


async def _submit_once(runtime: Operations, request: ops.Submit, *, named: bool) -> answers.Result:
    with ignoring("unknown_run"):
        if named and (await runtime.perform(ops.Show(str(request.id))))["task"] != request.task:
            note(f"run {request.id} was given another task; for this one, choose a new --id")
    return await submit(runtime, request)


class RunWatcher:
    """Tells how a run goes. Unless it is `named`, so that the same command finds it again, leaving cancels it."""

    def __init__(self, id: str, *, named: bool, verbose: bool, json: bool, chaos: bool = False) -> None:
        live = not json and is_interactive(results()) and is_interactive(sys.stderr)
        self._id = id
        self._named = named
        self._told = (*ALWAYS_TOLD, *(TOLD_IF_VERBOSE if verbose else ()))
        self._notices = _waiting.WaitNotices()
        self._tree = RunTree() if live else None
        self._chaos = Chaos() if chaos else None
        self._began = time.monotonic()

    async def run(self, runtime: Operations, submit_to: _Submit) -> answers.Result:
        try:
            result = await self._watch(runtime, submit_to)
        except (asyncio.CancelledError, BrokenPipeError):
            await self._give_up(runtime)
            raise
        if self._tree:
            tell(*self._tree.lines(self._title(status(result["status"]), spent(result["usage"]))), "")
        return result

    async def _watch(self, runtime: Operations, submit_to: _Submit) -> answers.Result:
        types = {*self._told, *(RunTree.EVENTS if self._tree else ()), *(Chaos.EVENTS if self._chaos else ())}
        async with runtime.follow(ops.Events(run=self._id, types=sorted({*types, *_waiting.EVENTS}))) as events:
            accepted = await submit_to(runtime)
            if accepted["status"] not in UNFINISHED:
                return accepted
            tell(*_waiting.queue_lines(accepted), *self._notices.in_result(accepted))
            async with task_group() as tasks:
                listening = tasks.create_task(self._listen(events))
                extras = [tasks.create_task(extra) for extra in self._extras(runtime, accepted["session"])]
                result = await finished(runtime, accepted)
                await listening
                for extra in extras:
                    extra.cancel()
        return result

    def _extras(self, runtime: Operations, session: str) -> Iterator[Coroutine[Any, Any, None]]:
        if self._chaos:
            yield self._chaos.strike(runtime)
        if self._tree:
            yield self._draw(runtime, self._tree)
        else:
            yield self._explain_long_waits(runtime, session)
        if self._tree or self._chaos:
            yield self._follow_text(runtime)

    async def _explain_long_waits(self, runtime: Operations, session: str) -> None:
        """With no live tree, a provider's outage would look like a hang of ours. Each cause is told once."""
        stuck = ops.Dump(session=session, run=self._id, stuck=True, stuck_after=_LONG_WAIT)
        told: set[str] = set()
        while True:
            await asyncio.sleep(_LONG_WAIT / 3)
            for agent in (await runtime.perform(stuck))["actors"]:
                if (cause := agent["waiting_on"]) and cause not in told and agent["status"] not in _TOLD_ELSEWHERE:
                    told.add(cause)
                    note(f"still waiting on {cause}; see `beamtree why {agent['key']}`")

    async def _follow_text(self, runtime: Operations) -> None:
        """Text has a stream of its own, so that a flood of it pushes out no other event."""
        async with runtime.follow(ops.Events(run=self._id, types=RunTree.TEXT_EVENTS)) as events:
            async for event in events:
                if self._tree:
                    self._tree.hear(event)
                if self._chaos:
                    self._chaos.hear_text(event)

    async def _listen(self, events: AsyncIterator[answers.Event]) -> None:
        async for event in events:
            for listener in (self._tree, self._chaos):
                if listener:
                    listener.hear(event)
            if event["type"] in self._told:
                tell(*narrate(event))
            elif event["type"] in _waiting.EVENTS:
                tell(*self._notices.in_event(event))

    async def _draw(self, runtime: Operations, tree: RunTree) -> None:
        from ._screen import redrawn

        with redrawn(sys.stderr) as draw:
            while True:
                tree.see((await runtime.perform(ops.Dump(run=self._id, prompts=True)))["actors"])
                draw(tree.lines(self._title()))
                await asyncio.sleep(_REFRESH)

    def _title(self, *more: str) -> str:
        return facts(styled(f"run {self._id}", bold=True), *more, duration(time.monotonic() - self._began))

    async def _give_up(self, runtime: Operations) -> None:
        if self._named:
            note(f"run {self._id} is not cancelled; the same command takes it up again")
        else:
            await cancel_quietly(runtime, self._id)
