"""Isolated tools run in worker processes, which a timeout or a cancel kills. `_isolated` is the other end."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from actors import SHUTDOWN, Actor, Command, ProcessExited, Ref, open_process
from actors.lowlevel import log
from runtime._attachment import MAX_BYTES
from runtime._keys import system_key
from runtime.errors import UsageError
from runtime.tools._call import Call, Interrupted, NotRun
from runtime.tools._importing import packaged_folders
from runtime.tools._isolated import ID_BYTES, REPLY, Imports, attachments_in, request, serve
from runtime.tools._pool import Pool, WorkerUnfit
from runtime.tools._result import MAX_RESULT_CHARS, ToolResult, explain
from runtime.tools._sources import sources
from runtime.tools._tool import Tool
from supervisors import ChildSpec

_LOAD_SECONDS = 60.0
_MAX_REPLY_BYTES = 7 * MAX_RESULT_CHARS  # a lone surrogate takes six
# Little that its own imports make is garbage, so the collector neither runs during them nor looks at it later.
_BOOT = (
    "import gc, json, sys; gc.disable(); sys.path[:] = json.loads(sys.argv.pop()); "
    f"import {serve.__module__} as m; gc.freeze(); gc.enable(); m.serve()"
)


def _pickled(value: object) -> bytes:
    from runtime.tools._pickling import pickled  # only isolated tools need cloudpickle

    return pickled(value)


def check_isolatable(tool: Tool) -> None:
    try:
        _pickled(tool.function)
    except Exception as error:
        raise UsageError(
            "bad_tool",
            f"tool {tool.name!r} cannot be sent to another process ({explain(error)}); "
            "make it a top-level function of an importable module",
        ) from error


def _import_path() -> list[str]:
    return [os.fspath(entry) for entry in sys.path]


class _Broken(Exception):
    """The worker can serve no more calls, for this reason."""


class ToolProcess(Actor):
    """One worker of the process pool.

    A model reads what the worker printed only when it dies, and only if no other call can have printed it.
    """

    _call: Call | None = None
    _imports: Imports | None = None
    _tool: str | None = None
    _has_worked = False
    _quiet = True

    async def init(self) -> None:
        command = Command([sys.executable, "-P", "-u", "-c", _BOOT, json.dumps(_import_path())], pipes=True)
        opening = open_process(command, on_stderr=self._log, on_dropped=self._log_dropped)
        self._process = await self.exit_stack.enter_async_context(opening)
        self.start_task(self._end_with_process())

    async def load(self, call: Call, job: bytes, imports: Imports) -> None:
        call.wait_for("a worker process to load it", _LOAD_SECONDS)
        news = None if imports == self._imports else imports
        if self._imports:
            if news and news.snapshot.outdates(self._imports.snapshot):
                raise WorkerUnfit("its worker has older code")
            self._process.clear_stderr()
        self._imports, self._tool = imports, call.tool.name
        try:
            loaded, _ = await self._exchange(call, job, news)
        except _Broken as why:
            raise (WorkerUnfit if self._has_worked else NotRun)(str(why)) from None
        if loaded.is_error:
            raise NotRun(f"a worker process could not load it: {loaded.text}")

    async def work(self, call: Call) -> ToolResult:
        await call.begin()
        self._has_worked = True
        try:
            result, self._quiet = await self._exchange(call)
        except _Broken as why:
            raise Interrupted(str(why)) from None
        return result

    def describe(self) -> Mapping[str, object]:
        call = self._call
        return {"pid": self._process.pid, **(call.describe() if call else {})}

    async def _exchange(
        self, call: Call, job: bytes | None = None, imports: Imports | None = None
    ) -> tuple[ToolResult, bool]:
        self._call, id, replies = call, os.urandom(ID_BYTES), self._process.stdout
        try:
            self._process.stdin.write(request(id, job, imports))
            header = await replies.readexactly(ID_BYTES + REPLY.size)
            is_error, quiet, size, attached = REPLY.unpack_from(header, ID_BYTES)
            if not header.startswith(id) or size + attached > _MAX_REPLY_BYTES + MAX_BYTES:
                log(logging.WARNING, "tool.protocol_broken", tool=call.tool.name, pid=self._process.pid)
                raise _Broken("its process sent something other than its answer, and was ended")
            text = (await replies.readexactly(size)).decode(errors="replace")
            attachments = attachments_in(await replies.readexactly(attached)) if attached else ()
            if job is None:
                self._process.clear_stderr()  # so that the log has its lines before its result
            return ToolResult(text, is_error, attachments), quiet
        except (asyncio.IncompleteReadError, OSError):
            ended = await self._process.wait()
            log(logging.WARNING, "tool.process_ended", tool=call.tool.name, how=str(ended))
            shown = ended if self._quiet else ProcessExited(ended.program, ended.status, ())
            raise _Broken(f"its process ended: {shown}") from None
        finally:
            self._call = None

    async def _end_with_process(self) -> None:
        await self._process.wait()
        self.stop()

    def _log(self, line: str) -> None:
        log(logging.INFO, "tool.output", tool=self._tool, line=line)

    def _log_dropped(self, lines: int, size: int) -> None:
        log(logging.WARNING, "tool.output_dropped", tool=self._tool, lines=lines, bytes=size)


class ProcessPool(Pool):
    """The pool of processes for isolated tools."""

    size = max(8, os.cpu_count() or 1)
    worker = ChildSpec(ToolProcess, system_key("tool_process"), restart="temporary")

    async def _load(self, worker: Ref[ToolProcess], call: Call) -> None:
        sources.warn_of_changes()
        try:
            job = _pickled(call.invoke)
        except Exception as error:
            raise NotRun(f"it cannot be sent to another process ({explain(error)})") from error
        imports = Imports(_import_path(), packaged_folders(), sources.snapshot)
        await worker.call(ToolProcess.load, call, job, imports, timeout=None)

    async def _work(self, worker: Ref[ToolProcess], call: Call) -> ToolResult:
        return await worker.call(ToolProcess.work, call, timeout=None)

    async def _dismiss(self, worker: Ref[Any], call: Call) -> None:
        worker.exit(SHUTDOWN)
        await worker.wait()
