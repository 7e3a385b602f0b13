"""Blocking tools run on pykka actors. A thread cannot be killed, so one that outlives its call is replaced."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import pykka

from actors import SHUTDOWN, PykkaActor, Ref, threaded
from registry import Registry
from runtime._keys import system_key
from runtime.tools._call import Call, NotRun
from runtime.tools._invoke import Unfinished, invoke
from runtime.tools._pool import Pool
from runtime.tools._result import ToolResult
from supervisors import ChildSpec

MAX_STUCK_PER_TOOL = 32
_WORKER = system_key("tool_thread")


class _Runner(pykka.ThreadingActor):
    """The pykka actor on whose thread the tool's function runs."""

    def run(self, call: Call) -> ToolResult | Unfinished:
        call.thread = threading.get_ident()  # first, so that a caller who gives up now sees it
        try:
            if call.over:  # while this thread waited for its turn
                return ToolResult.not_run(call.tool.name, "its caller has given up")
            return call.variables.run(invoke, call.invoke)
        finally:
            call.thread = None


_run_on_thread = threaded(_Runner.run)


class ToolThread(PykkaActor[_Runner]):
    """One worker of the thread pool: the supervised side of a `_Runner`."""

    _pykka_class = _Runner
    _call: Call | None = None

    async def work(self, call: Call) -> ToolResult | Unfinished:
        await call.begin()
        self._call = call
        try:
            return await _run_on_thread(self, call)
        finally:
            self._call = None

    def describe(self) -> Mapping[str, object]:
        call = self._call
        return {**super().describe(), **(call.describe() if call else {})}


class ThreadPool(Pool):
    """The pool of threads for blocking tools."""

    size = 64
    worker = ChildSpec(ToolThread, _WORKER, restart="temporary", shutdown="brutal_kill")

    async def init(self) -> None:
        await super().init()
        self._stuck: dict[str, list[Ref[Any]]] = {}

    def _closed_(self) -> None:
        super()._closed_()
        self.exit_stack.callback(self._kill_workers)  # last, so that it runs before the wait for the workers

    def _kill_workers(self) -> None:
        """If the pool is killed, its restart must not wait for busy threads."""
        for worker in Registry.current().select(session=_WORKER.session, role=_WORKER.role).values():
            worker.kill()

    async def _work(self, worker: Ref[ToolThread], call: Call) -> ToolResult | Unfinished:
        return await worker.call(ToolThread.work, call, timeout=None)

    def _check(self, call: Call) -> None:
        """Stuck threads take no slot, so this is what bounds them; and only the tool that leaks them suffers."""
        if len(stuck := self._still_stuck(call.tool.name)) >= MAX_STUCK_PER_TOOL:
            raise NotRun(
                f"{len(stuck)} earlier calls of it are still running past their timeout or cancel; "
                'it needs timeouts of its own, or isolate="process"'
            )

    async def _dismiss(self, worker: Ref[Any], call: Call) -> None:
        worker.exit(SHUTDOWN)  # takes effect when the function returns
        self._stuck[call.tool.name] = [*self._still_stuck(call.tool.name), worker]

    def _still_stuck(self, tool: str) -> list[Ref[Any]]:
        return [worker for worker in self._stuck.get(tool, ()) if worker.alive]
