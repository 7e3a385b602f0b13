"""The control API's place in the supervision tree."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path

from actors import Actor
from runtime._keys import system_key
from runtime.config import HttpSettings
from runtime.control.operations import Operations
from supervisors import ChildSpec

CONTROL = system_key("control")


def control_spec(operations: Operations, state_dir: Path | None, http: HttpSettings) -> ChildSpec[Control]:
    """Serve `operations` on the socket in `state_dir`, and over TCP if `http` is enabled.

    Start it first, so that it stops last and answers through a drain. If it cannot listen, its start fails with a
    UsageError as the cause. If `operations` is a context manager, it is entered for as long as the actor lives.
    """
    return ChildSpec(Control, CONTROL, (operations, state_dir, http))


class Control(Actor):
    def __init__(self, operations: Operations, state_dir: Path | None, http: HttpSettings) -> None:
        self._operations = operations
        self._state_dir = state_dir
        self._http = http
        self._url: str | None = None

    async def init(self) -> None:
        if isinstance(self._operations, AbstractContextManager):
            self.exit_stack.enter_context(self._operations)
        if self._state_dir is not None or self._http.enabled:
            await self._serve()

    async def _serve(self) -> None:
        await asyncio.to_thread(import_module, "runtime.control._http")  # aiohttp would block the host's loop
        from runtime.control._http import Server

        server = Server(self._operations, self._state_dir, self._http)
        self.exit_stack.push_async_callback(server.close)
        self.start_task(server.wait_ended())
        self._url = server.url

    def describe(self) -> Mapping[str, object]:
        return {"url": self._url} if self._url else {}
