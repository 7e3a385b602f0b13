"""Tries each unfinished run in turn."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from actors.lowlevel import real_work
from runtime._clock import Clock
from runtime._deps import open_deps
from runtime._runtime import Runtime, config_of, deps_of
from runtime._settings import parse_duration
from runtime.config import Config
from runtime.deploys._dry_run import DryRuns, NeedsDeps
from runtime.deploys._findings import Finding
from runtime.deploys._job_thread import Exited, Hung, JobThread
from runtime.deploys._stored import JournalSource, StoredRun
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import NEWEST
from runtime.sessions import request_of, target_of

_SECONDS_PER_ENTRY = 0.001
_MOST_HANGS = 3  # for each role or team, since each costs a whole timeout


@dataclass(frozen=True, slots=True)
class RunsCheck:
    """What `check_runs` found: of the `unfinished` runs, `resume` would.

    Each of the others has a finding, newest run first.
    """

    unfinished: int
    resume: int
    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        """Every run would resume, as far as anything but an MCP server can tell."""
        return all(each.kind == "mcp_tool" for each in self.findings)


async def check_runs(runtime: Runtime, *, timeout: float | str = 20, prompts: bool = False) -> RunsCheck:
    """Replay the unfinished runs of a runtime's journal against its code and config. Do not enter the runtime.

    Nothing is written, and the journal may be in use. A run whose code has not settled after `timeout` hangs.
    With `prompts`, findings show the arguments of steps. Raises UsageError, "no_journal" among others.
    """
    config = config_of(runtime)
    if config.runtime.state_dir is None and config.journal.postgres_url() is None:
        raise UsageError("no_journal", "this runtime's journal is in memory; give it the state_dir of the one to check")
    source = JournalSource(config.journal, config.runtime.state_dir or Path())
    count, findings = 0, []
    async with AsyncExitStack() as stack:
        trials = _TimedDryRuns(
            config, DryRuns(config, source, deps_of(runtime), prompts=prompts), _seconds(timeout), stack
        )
        async for stored in _unfinished(source):
            count += 1
            if finding := await trials.finding_for(stored):
                findings.append(finding)
    return RunsCheck(count, count - len(findings), tuple(findings))


async def _unfinished(source: JournalSource) -> AsyncIterator[StoredRun]:
    before: int | None = NEWEST
    while before is not None:
        runs, before = await asyncio.to_thread(asyncio.run, source.unfinished(before))
        for run in runs:
            yield run


class _TimedDryRuns:
    """Dry runs on a thread, each with a deadline, so that code which hangs becomes a finding."""

    def __init__(self, config: Config, dry: DryRuns, seconds: float, stack: AsyncExitStack) -> None:
        self._config, self._dry, self._seconds, self._stack = config, dry, seconds, stack
        self._clock = Clock()
        self._hangs: Counter[str] = Counter()
        self._thread = JobThread()
        stack.callback(lambda: self._thread.close())

    async def finding_for(self, stored: StoredRun) -> Finding | None:
        id, session, target = stored.record.id, stored.record.session, target_of(request_of(stored.record))
        if self._hangs[target] >= _MOST_HANGS:
            return Finding(id, session, "unknown", "not_tried", f"it was not tried, since other runs of {target} hang")
        seconds = self._seconds + len(stored.entries) * _SECONDS_PER_ENTRY
        try:
            with real_work():
                return await self._thread.run(self._dry.resume(stored, self._clock.now()), seconds)
        except Hung as hung:
            self._hangs[target] += 1
            self._thread = JobThread()
            where = f", at {hung.line}" if hung.line else ""
            return Finding(id, session, "hangs", "hangs", f"its code had not settled after {self._seconds:g} s{where}")
        except Exited as exited:
            return Finding(id, session, "fails", "crashed", f"its code raises {exited}")
        except NeedsDeps:
            self._dry.deps = await self._open_deps()
            return await self.finding_for(stored)

    async def _open_deps(self) -> object:
        """Only for code that reads them, since a factory may connect to things."""
        factory = self._config.runtime.deps or ""
        if (deps := await open_deps(factory, self._config.folder, self._stack)) is None:
            raise BeamtreeError("deps_failed", f"runtime.deps: {factory} gave None; have it return what tools need")
        return deps


def _seconds(timeout: float | str) -> float:
    try:
        if (seconds := parse_duration(timeout)) > 0:
            return seconds
    except ValueError as error:
        raise UsageError("bad_request", f"timeout: {error}") from None
    raise UsageError("bad_request", f"timeout must be more than 0, not {timeout}")
