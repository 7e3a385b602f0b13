"""Everything between a role's list of tools and the result of one call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any
from weakref import WeakSet

from actors import ActorDied, Overloaded
from actors.lowlevel import log, real_work
from registry import Registry
from runtime._keys import system_key
from runtime.errors import UsageError
from runtime.tools._call import BeforeStart, Call, Interrupted, MayBegin, NotRun, Withdrawn
from runtime.tools._context import ToolContext
from runtime.tools._importing import SearchPath, folders_of, import_object
from runtime.tools._invoke import Unfinished
from runtime.tools._mcp.servers import Servers
from runtime.tools._mcp.settings import McpSettings
from runtime.tools._mcp.tools import RemoteFunction
from runtime.tools._pool import run_in_pool
from runtime.tools._processes import ProcessPool, check_isolatable
from runtime.tools._result import ToolResult, explain
from runtime.tools._signature import InvalidArguments, underlying
from runtime.tools._sources import sources
from runtime.tools._tasks import run_in_task
from runtime.tools._threads import ThreadPool
from runtime.tools._tool import Tool, tool
from supervisors import ChildSpec, Supervisor

Spec = Tool | Callable[..., Any] | str

_TOOLS, _THREADS, _PROCESSES = map(system_key, ("tools", "tool_threads", "tool_processes"))
_MAX_CACHED = 4096


class ToolSupervisor(Supervisor):
    """The supervisor of the pools and MCP servers. It reads their list at each start, since a reload may change it."""

    def __init__(self, servers: Servers) -> None:
        pools = [ThreadPool.spec(_THREADS), ProcessPool.spec(_PROCESSES)]
        super().__init__([*pools, *(server.child_spec() for server in servers.by_name.values())])


class Toolbox:
    """Resolves and runs tools. Blocking, isolated and MCP tools need its `child_spec()` to be running."""

    def __init__(self, mcp: Mapping[str, McpSettings], registry: Registry, search_path: SearchPath = None) -> None:
        self._folders = folders_of(search_path)
        self._servers = Servers(mcp, Path(self._folders[0]) if self._folders else None)
        self._supervisor = registry.via(_TOOLS, Supervisor)
        self._threads = registry.via(_THREADS, ThreadPool)
        self._processes = registry.via(_PROCESSES, ProcessPool)
        self._cache: dict[str | int, Tool] = {}
        self._abandoned: WeakSet[Call] = WeakSet()

    def child_spec(self) -> ChildSpec[ToolSupervisor]:
        return ChildSpec(ToolSupervisor, _TOOLS, (self._servers,), shutdown="infinity", start_timeout=None)

    async def reconfigure(self, mcp: Mapping[str, McpSettings]) -> None:
        """Start the new servers, stop the removed ones, and restart those whose command or address has changed."""
        await self._servers.reconfigure(mcp, self._supervisor)

    def check(self, specs: Sequence[Spec]) -> None:
        """Raise the UsageError that `resolve` would, as far as that is known without asking any server."""
        tools: dict[str, Tool] = {}
        for spec in specs:
            if isinstance(spec, str) and ":" not in spec:
                self._servers.locate(spec)
            else:
                _add(tools, self._local(spec))

    async def resolve(self, specs: Sequence[Spec]) -> dict[str, Tool]:
        """The tools in order, by the names that the model sees.

        Raises UsageError, or BeamtreeError "mcp_unavailable" for a server that has never listed its tools.
        """
        tools: dict[str, Tool] = {}
        for spec in specs:
            remote = isinstance(spec, str) and ":" not in spec
            for each in await self._servers.find(str(spec)) if remote else [self._local(spec)]:
                _add(tools, each)
        return tools

    async def run(
        self,
        tool: Tool,
        arguments: str,
        context: ToolContext,
        before_start: BeforeStart | None = None,
        may_begin: MayBegin | None = None,
    ) -> ToolResult:
        """Make one call. Whatever goes wrong with it comes back as a result.

        `before_start` is awaited at most once, in this task and outside the tool's timeout, when the call has its
        worker or connection and has had no effect yet. If it raises, the tool does not begin and the exception comes
        out of here. If the worker or connection is lost meanwhile, the result still says that the tool was not run.

        `may_begin` has the last word. It is awaited after that, in any task, and the tool begins the moment it is true.
        """
        try:
            invoke = tool.signature.bind(tool.function, arguments, plain(context) if tool.isolate else context)
        except InvalidArguments as problem:
            return ToolResult.not_run(tool.name, f"invalid arguments: {problem}")
        return await self.perform(Call(tool, invoke, context, before_start, may_begin))

    async def perform(self, call: Call) -> ToolResult:
        """As `run`, for a call whose arguments are bound."""
        tool, context = call.tool, call.context
        try:
            async with call.deadline:
                outcome = await self._dispatch(call)
                return outcome if isinstance(outcome, ToolResult) else await run_in_task(call, outcome)
        except Withdrawn as withdrawn:
            raised = withdrawn.error
        except NotRun as why:
            return call.timed_out() if call.deadline.expired() else ToolResult.not_run(tool.name, str(why))
        except (Interrupted, Overloaded, ActorDied) as why:
            return call.interrupted(str(why))
        except Exception as error:
            if call.deadline.expired():
                log(logging.WARNING, "tool.timed_out", tool=tool.name, key=str(context.key), began=bool(call.began))
                return call.timed_out()
            log(logging.ERROR, "tool.call_failed", tool=tool.name, key=str(context.key), exc_info=error)
            return call.interrupted(explain(error))
        finally:
            call.over = True
            if call.thread:
                self._abandoned.add(call)
        raise raised  # out here, so that its context stays its own

    def still_running(self, run: str) -> list[str]:
        """The tools of a run whose threads have outlived their calls."""
        return sorted({call.tool.name for call in self._abandoned if call.thread and call.context.run == run})

    async def _dispatch(self, call: Call) -> ToolResult | Unfinished:
        tool = call.tool
        if isinstance(tool.function, RemoteFunction):
            with real_work():
                return await self._servers.call(tool.function, call)
        if tool.is_async and not tool.isolate:
            await call.announce()
            return await run_in_task(call)
        call.wait_for("a free worker", None if call.queues_without_limit else tool.timeout)
        with real_work():
            return await run_in_pool(self._processes if tool.isolate else self._threads, call)

    def _local(self, spec: Spec) -> Tool:
        if isinstance(spec, Tool) and not spec.isolate:
            return spec
        # A callable need not be hashable. Its id stays its own for as long as the entry holds it.
        key = spec if isinstance(spec, str) else id(spec)
        if (found := self._cache.get(key)) is None:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            found = self._cache[key] = self._load(spec)
        return found

    def _load(self, spec: Spec) -> Tool:
        function = import_object(spec, self._folders) if isinstance(spec, str) else spec
        if not callable(function):
            raise UsageError("bad_tool", f"tool {spec!r} is not a function, but of type {type(function).__name__}")
        loaded = function if isinstance(function, Tool) else tool(function)
        if loaded.isolate:
            check_isolatable(loaded)
            sources.keep(getattr(underlying(loaded.function), "__module__", None) or "")
        return loaded


def _add(tools: dict[str, Tool], new: Tool) -> None:
    if (old := tools.setdefault(new.name, new)) is not new:
        raise UsageError(
            "duplicate_tool",
            f"two tools are called {new.name!r} ({_origin(old)} and {_origin(new)}); "
            "drop one, or rename it with tool(..., name=...)",
        )


def _origin(tool: Tool) -> str:
    if isinstance(tool.function, RemoteFunction):
        return f"{tool.function.server}.{tool.function.name}"
    function = underlying(tool.function)
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__qualname__)}"


def plain(context: ToolContext) -> ToolContext:
    """A subclass may hold live objects, which cannot go to another process."""
    ids = (getattr(context, field.name) for field in fields(ToolContext))
    return ToolContext(*ids, data=context.data, account=context.account)
