"""Isolated tools run in worker processes, which a timeout or a cancel kills. `_isolated` is the other end."""

from __future__ import annotations

import asyncio
import io
import json
import logging
import os
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from actors import SHUTDOWN, Actor, Command, Ref, open_process
from actors.lowlevel import log
from runtime._keys import system_key
from runtime.errors import UsageError
from runtime.tools._call import Call, NotRun, OutcomeUnknown
from runtime.tools._importing import packaged_folders
from runtime.tools._isolated import GO, HEADER, attribute, frame, function_of, itself, serve
from runtime.tools._pool import Pool
from runtime.tools._result import ToolResult, explain
from runtime.tools._tool import Tool
from supervisors import ChildSpec

_LOAD_SECONDS = 60.0
_BOOT = f"import json, sys; sys.path[:] = json.loads(sys.argv.pop()); import {serve.__module__} as m; m.serve()"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by name what the worker can import, and by value the rest: closures, and the functions of a script."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Tool):
            return itself, (value.function,)
        if isinstance(value, FunctionType) and value.__module__ != "__main__":
            with suppress(AttributeError, KeyError):
                # After `@tool`, its name in its module belongs to the Tool.
                named = attribute(sys.modules[value.__module__], value.__qualname__)
                if isinstance(named, Tool) and named.function is value:
                    return function_of, (value.__module__, value.__qualname__)
        return super().reducer_override(value)


def _pickled(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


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


class ToolProcess(Actor):
    _call: Call | None = None

    async def init(self) -> None:
        command = Command([sys.executable, "-P", "-u", "-c", _BOOT, json.dumps(_import_path())], pipes=True)
        self._process = await self.exit_stack.enter_async_context(open_process(command, on_stderr=self._log))
        self.start_task(self._end_with_process())

    async def load(self, call: Call, job: bytes) -> None:
        call.wait_for("a worker process to load it", _LOAD_SECONDS)
        if failure := await self._exchange(call, (_import_path(), packaged_folders(), job)):
            raise NotRun(f"a worker process could not load it: {failure}")

    async def work(self, call: Call) -> ToolResult:
        call.begin()
        return ToolResult(*await self._exchange(call, GO))

    def describe(self) -> Mapping[str, object]:
        call = self._call
        return {"pid": self._process.pid, **(call.describe() if call else {})}

    async def _exchange(self, call: Call, message: object) -> Any:
        self._call = call
        try:
            self._process.stdin.write(frame(message))
            (size,) = HEADER.unpack(await self._process.stdout.readexactly(HEADER.size))
            return pickle.loads(await self._process.stdout.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            ended = await self._process.wait()
            raise (NotRun if call.began is None else OutcomeUnknown)(f"its process ended: {ended}") from None
        finally:
            self._call = None

    async def _end_with_process(self) -> None:
        await self._process.wait()
        self.stop()

    def _log(self, line: str) -> None:
        log(logging.INFO, "tool.output", tool=self._call and self._call.tool.name, line=line)


class ProcessPool(Pool):
    size = max(8, os.cpu_count() or 1)
    worker = ChildSpec(ToolProcess, system_key("tool_process"), restart="temporary")

    async def _load(self, worker: Ref[ToolProcess], call: Call) -> None:
        try:
            job = _pickled(call.invoke)
        except Exception as error:
            raise NotRun(f"it cannot be sent to another process ({explain(error)})") from error
        await worker.call(ToolProcess.load, call, job, timeout=None)

    async def _work(self, worker: Ref[ToolProcess], call: Call) -> ToolResult:
        return await worker.call(ToolProcess.work, call, timeout=None)

    async def _dismiss(self, worker: Ref[Any], call: Call) -> None:
        worker.exit(SHUTDOWN)
        await worker.wait()
