"""The control API's place in the supervision tree."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, contextmanager
from pathlib import Path

from actors import Actor
from runtime._keys import system_key
from runtime._lazy import import_late
from runtime.config import HttpSettings
from runtime.control.answers import Event, Handled
from runtime.control.operations import A, Events, Operation, Operations, Trace, Wait
from supervisors import ChildSpec

CONTROL = system_key("control")


def control_spec(
    operations: Operations, state_dir: Path | None, http: HttpSettings, *, shared: bool = False
) -> ChildSpec[Control]:
    """Serve `operations` on the socket in `state_dir`, and over TCP if `http` is enabled. Both may be `shared`.

    Start it first, so that it stops last and answers through a drain. If it cannot listen, its start fails with a
    UsageError as the cause. If `operations` is a context manager, it is entered for as long as the actor lives.
    """
    return ChildSpec(Control, CONTROL, (operations, state_dir, http, shared))


class Control(Actor):
    """The actor that owns the HTTP server's thread."""

    def __init__(self, operations: Operations, state_dir: Path | None, http: HttpSettings, shared: bool) -> None:
        self._operations = operations
        self._state_dir = state_dir
        self._http = http
        self._shared = shared
        self._counted = _CountingOperations(operations)
        self._url: str | None = None

    async def init(self) -> None:
        if isinstance(self._operations, AbstractContextManager):
            self.exit_stack.enter_context(self._operations)
        if self._state_dir is not None or self._http.enabled:
            await self._serve()

    async def _serve(self) -> None:
        await asyncio.to_thread(import_late, "runtime.control._http")  # aiohttp would block the host's loop
        from runtime.control._http import HttpServer

        server = HttpServer(
            self._counted if self._shared else self._operations, self._state_dir, self._http, shared=self._shared
        )
        self.exit_stack.push_async_callback(server.close)
        self.start_task(server.wait_ended())
        self._url = server.url

    def describe(self) -> Mapping[str, object]:
        return {name: fact for name, fact in (("url", self._url), ("unanswered", self._counted.unanswered)) if fact}


class _CountingOperations:
    """`Operations` that count the requests which a stop would cut off: those that act, wait for a run or follow one."""

    def __init__(self, operations: Operations) -> None:
        self.unanswered = 0
        self._operations = operations

    async def perform(self, operation: Operation[A]) -> A:
        with self._counting(isinstance(operation, Wait) or not operation.reads):
            return await self._operations.perform(operation)

    @asynccontextmanager
    async def follow(self, events: Events) -> AsyncIterator[AsyncIterator[Event]]:
        with self._counting(events.run is not None):
            async with self._operations.follow(events) as feed:
                yield feed

    def trace(self, trace: Trace) -> AbstractAsyncContextManager[AsyncIterator[Handled]]:
        return self._operations.trace(trace)

    @contextmanager
    def _counting(self, counts: bool) -> Iterator[None]:
        self.unanswered += counts
        try:
            yield
        finally:
            self.unanswered -= counts
