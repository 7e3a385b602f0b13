"""`batch`: many tasks at once, with the results in input order.

Each line is a run with a stable id. So the journal, not this command, knows what is done, and starting over is safe.
"""

from __future__ import annotations

import asyncio
import itertools
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from runtime.control import Operations, answers
from runtime.control import operations as ops

from . import _waiting
from ._attachments import read_attachments
from ._batch_file import BatchFile, BatchLine
from ._exit import CommandError, Status, command_error, kind_of
from ._hosting import LEAVING, with_runtime
from ._layout import count, duration, facts, spent
from ._paths import Paths
from ._progress import narrate
from ._request import UNFINISHED, finished, submit, task_group
from ._terminal import JsonLines, is_interactive, one_line, styled, tell, tell_in_place

IN_FLIGHT = 2_000
AHEAD = 20_000  # results that may wait behind a slow line
_FAILURES_TOLD = 5
_UPLOADS = 4  # lines whose attachments are in memory at once
_BAR_WIDTH = 24
_ASKING = ("approval_requested", "approval_flagged", *_waiting.EVENTS)
_FOLLOW_AFTER = 1.0  # seconds; a run that ends sooner is not worth a stream of its own


async def batch(paths: Paths, file: Path, retry_failed: bool, attach: list[Path], **options: Any) -> Status:
    if read_attachments(attach):  # so that a wrong one is told once
        options["attachments"] = [each.absolute() for each in attach]
    lines = BatchFile(
        file, {name: value for name, value in options.items() if value is not None and value is not False}
    )
    job = _BatchJob(lines, retry_failed=retry_failed)
    try:
        await with_runtime(paths, job.run)
    except asyncio.CancelledError:
        tell(f"beamtree: stopped after {job.summary.total:,} of {len(lines):,} lines; the same command does the rest")
        raise
    tell(*(f"beamtree: {each}" for each in lines.warnings), *job.summary.lines())
    return Status.DONE if job.summary.statuses["completed"] == len(lines) else Status.FAILED


class _BatchJob:
    def __init__(self, file: BatchFile, *, retry_failed: bool) -> None:
        self._file = file
        self._retry_failed = retry_failed
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._uploading = asyncio.Semaphore(_UPLOADS)
        self._output = JsonLines()
        self._stored: set[int] = set()  # lines yet to be printed whose runs had ended before we asked
        self._ended = 0
        self._notices = _waiting.WaitNotices()
        self._has_replicas = False
        self._approvals: dict[str | None, set[str]] = {}  # those told, by run
        self.summary = _BatchSummary()

    async def run(self, runtime: Operations) -> None:
        """Carries on from the first line that has not been printed."""
        self._ended = self.summary.total
        default_model = (await runtime.perform(ops.Models()))["default_model"]
        results: asyncio.Queue[tuple[BatchLine, asyncio.Task[answers.Result]]] = asyncio.Queue(AHEAD)
        self._has_replicas = len((await runtime.perform(ops.Health())).get("replicas", ())) > 1
        async with runtime.follow(ops.Events(types=_ASKING)) as requests, task_group() as tasks:

            async def feed() -> None:
                room = asyncio.Semaphore(IN_FLIGHT)
                for line in itertools.islice(self._file.lines(default_model), self.summary.total, None):
                    await room.acquire()
                    await results.put((line, tasks.create_task(self._do(runtime, line, room))))

            extras = [tasks.create_task(extra) for extra in (feed(), self._pass_on(requests), self._show_bar())]
            while self.summary.total < len(self._file):
                line, result = await results.get()
                await self._print(line, await result)
            await self._output.flush()
            for extra in extras:
                extra.cancel()

    async def _pass_on(self, requests: AsyncIterator[answers.Event]) -> None:
        async for event in requests:
            if self._has_replicas and event["type"] not in _waiting.EVENTS:  # two streams may bring it
                told = self._approvals.setdefault(event["run"], set())
                if (which := repr((event["task"], sorted(event["data"].items())))) in told:
                    continue
                told.add(which)
            tell(*narrate(event), *self._notices.in_event(event))

    async def _finished(self, runtime: Operations, result: answers.Result) -> answers.Result:
        """The stream of all events lacks those of runs that other replicas have."""
        if self._has_replicas and result["status"] in UNFINISHED:
            result = await runtime.perform(ops.Wait(result["id"], _FOLLOW_AFTER))
            if result["status"] in UNFINISHED:
                async with runtime.follow(ops.Events(run=result["id"], types=_ASKING)) as requests:
                    await self._pass_on(requests)
            self._approvals.pop(result["id"], None)
        return await finished(runtime, result)

    async def _print(self, line: BatchLine, result: answers.Result) -> None:
        self._output.add({**result, "line": line.number})
        self.summary.add(line.number, result, stored=line.number in self._stored)
        self._stored.discard(line.number)
        await self._output.flush()

    async def _do(self, runtime: Operations, line: BatchLine, room: asyncio.Semaphore) -> answers.Result:
        try:
            if line.problem:
                return _refused(line, "bad_line", line.problem)
            accepted = await self._submit_in_turn(runtime, line)
            if accepted["status"] not in UNFINISHED:
                self._stored.add(line.number)
            elif accepted["status"] == "waiting":
                tell(*self._notices.in_result(accepted))
            return await self._finished(runtime, accepted)
        except Exception as error:
            kind, ending = kind_of(error), command_error(error)
            if kind is None or ending is None or kind in LEAVING:
                raise
            if ending.status is Status.USAGE and self._is_every_lines_fault(kind):
                raise CommandError(Status.USAGE, *ending.problems) from None
            return _refused(line, kind, "; ".join(ending.problems))
        finally:
            self._ended += 1
            room.release()

    def _is_every_lines_fault(self, kind: str) -> bool:
        """A wrong --role or a missing key is bad usage, and would otherwise be told once for each line."""
        return kind not in ("too_large", "bad_request", "bad_attachment", "unsupported_attachment") and self._all_alike

    @cached_property
    def _all_alike(self) -> bool:
        return not self._file.has_own_options()

    async def _submit_in_turn(self, runtime: Operations, line: BatchLine) -> answers.Result:
        """Lines of one session are a conversation, so they must be accepted in order."""
        session, paths = line.request.get("session"), line.request.get("attachments", ())
        turn = nullcontext() if session is None else self._turns.setdefault(session, asyncio.Lock())
        async with turn, self._uploading if paths else nullcontext():
            request = replace(ops.Submit(**line.request), attachments=read_attachments(paths))
            return await self._latest_attempt(runtime, request)

    async def _latest_attempt(self, runtime: Operations, request: ops.Submit) -> answers.Result:
        """A line that ended badly may have had effects, so only --retry-failed gives it another run."""
        result = await submit(runtime, request)
        for attempt in itertools.count(2):
            if result["status"] in ("completed", *UNFINISHED):
                break
            again = f"{request.id}~{attempt}"
            try:
                result = await runtime.perform(ops.Wait(again, timeout=0))
            except Exception as error:
                if kind_of(error) != "unknown_run":
                    raise
                return await submit(runtime, replace(request, id=again)) if self._retry_failed else result
        return result

    async def _show_bar(self) -> None:
        if not is_interactive(sys.stderr):
            return
        try:
            while True:
                tell_in_place(self._bar())
                await asyncio.sleep(0.1)
        finally:
            tell_in_place("")

    def _bar(self) -> str:
        filled = _BAR_WIDTH * self._ended // len(self._file)
        failed = self.summary.total - self.summary.statuses["completed"]
        return facts(
            styled("━" * filled, "green") + styled("─" * (_BAR_WIDTH - filled), dim=True),
            f"{self._ended:,}/{len(self._file):,}",
            failed and styled(f"{failed:,} failed", "red"),
            duration(self.summary.seconds),
        )


def _refused(line: BatchLine, kind: str, message: str) -> answers.Result:
    return {
        "id": line.request["id"],
        "session": "",
        "status": "failed",
        "output": None,
        "error": {"kind": kind, "message": message},
        "usage": {"input_tokens": 0, "output_tokens": 0, "cached_tokens": 0, "cost": 0.0},
        "partial": None,
        "members": [],
        "warnings": [],
        "approvals": [],
        "waiting_for": [],
        "unread": [],
        "behind": None,
        "joined": None,
    }


class _BatchSummary:
    """The counts and first failures of a batch, for its summary."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.total = 0
        self._usage: Counter[str] = Counter()
        self._failures: list[str] = []
        self._stored = 0
        self._can_retry = False
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def add(self, number: int, result: answers.Result, *, stored: bool) -> None:
        self.total += 1
        self._stored += stored
        self.statuses[result["status"]] += 1
        self._usage.update(result["usage"])
        if result["status"] != "completed":
            self._can_retry |= bool(result["session"])  # a refused line never had a run
            if len(self._failures) < _FAILURES_TOLD:
                cause = result["error"]["message"] if result["error"] else result["status"]
                self._failures.append(one_line(f"line {number}: {cause}"))

    def lines(self) -> list[str]:
        untold = self.total - self.statuses["completed"] - len(self._failures)
        statuses = ", ".join(f"{number:,} {name.replace('_', ' ')}" for name, number in self.statuses.most_common())
        return [
            *self._failures,
            *([f"and {untold:,} more"] if untold else []),
            facts(f"{count(self.total, 'line')}: {statuses}", spent(self._usage), duration(self.seconds)),
            *(
                [f"the journal already held {count(self._stored, 'result')}, which did not run again"]
                if self._stored
                else []
            ),
            *(["--retry-failed runs the lines that ended badly again"] if self._can_retry else []),
        ]
