"""What a body, a tool or a step is given: its agent's address and token, and the official clients for them."""

from __future__ import annotations

import asyncio
import threading
from functools import cache
from itertools import count
from typing import Any, Literal
from weakref import WeakValueDictionary

from actors.lowlevel import process_of
from runtime.agents import AgentContext
from runtime.errors import BeamtreeError
from runtime.foreign._program import Program
from runtime.foreign._server import EndpointServer
from runtime.foreign._stored_responses import StoredResponses
from runtime.providers import import_alone
from runtime.tools import Endpoint

Sdk = Literal["openai", "anthropic"]

_opening = threading.Lock()  # tools that block ask from their threads
_incarnations: dict[AgentContext, _Incarnation] = {}


def open_access(context: AgentContext, scope: str, body: asyncio.Task[Any] | None) -> ProgramAccess:
    """Raises BeamtreeError, "no_endpoint", if no port can be had."""
    with _opening:
        if (incarnation := _incarnations.get(context)) is None:
            incarnation = _incarnations[context] = _Incarnation(context)
        return incarnation.open(scope, body)


class ProgramAccess:
    """One program's endpoint, and the SDK clients for it.

    A tool's calls are known by a prefix of their path, since the token is the whole agent's.
    """

    def __init__(self, incarnation: _Incarnation, program: Program, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._incarnation = incarnation
        self._program = program

    def client(self, sdk: Sdk) -> Any:
        """It has no timeout: the queue, the retries and the role's own timeout bound a call."""
        endpoint, module = self.endpoint, import_alone(sdk)
        options = {"api_key": endpoint.token, "timeout": None, "http_client": self._incarnation.http_client(sdk)}
        if sdk == "openai":
            return module.AsyncOpenAI(base_url=endpoint.openai_base_url, **options)
        return module.AsyncAnthropic(base_url=endpoint.anthropic_base_url, open_telemetry=False, **options)

    def close(self) -> None:
        self._program.close()


class _Incarnation:
    """The server and the programs of one incarnation of an agent. A program is let go with its context."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._actor = process_of(context.actor)
        self._programs: WeakValueDictionary[str, Program] = WeakValueDictionary()
        self._later: Program | None = None
        self._numbers = count(1)
        self._pause = asyncio.Lock()
        self._stored = StoredResponses()
        self._http_clients: dict[Sdk, Any] = {}
        try:
            self._server = EndpointServer(self._find)
        except OSError as error:
            why = f"the agent got no loopback port ({error.strerror}); raise the limit on open files, or run fewer"
            raise BeamtreeError("no_endpoint", why) from None
        self._actor.node.loop.call_soon_threadsafe(self._start)

    def open(self, scope: str, body: asyncio.Task[Any] | None) -> ProgramAccess:
        prefix = "" if body else f"/{next(self._numbers)}"
        program = self._programs[prefix] = Program(self._context, self._pause, self._stored, scope, body)
        return ProgramAccess(self, program, Endpoint(self._server.url + prefix, self._server.token))

    def http_client(self, sdk: Sdk) -> Any:
        """One for the agent, which closes it. A tool that has a thread and a loop of its own needs its own."""
        options = {"trust_env": False, "verify": False}  # no proxy, and no TLS whose certificates are slow to load
        if asyncio._get_running_loop() is not self._actor.node.loop:
            return import_alone(sdk).DefaultAsyncHttpxClient(**options)
        if sdk not in self._http_clients:
            self._http_clients[sdk] = _shared_client_class(sdk)(**options)
        return self._http_clients[sdk]

    def _find(self, prefix: str) -> Program | None:
        """A tool may keep its client for its next call."""
        if (program := self._programs.get(prefix)) or not prefix[1:].isdecimal():
            return program
        self._later = self._later or Program(self._context, self._pause, self._stored, "later", None)
        return self._later

    def _start(self) -> None:
        self._actor.ensure_owned().start_task(self._serve()).add_done_callback(self._ended)

    async def _serve(self) -> None:
        try:
            await self._server.serve()
        finally:
            for client in list(self._http_clients.values()):
                await client.close_for_all()

    def _ended(self, _: object) -> None:
        self._server.close()
        with _opening:
            del _incarnations[self._context]


@cache
def _shared_client_class(sdk: Sdk) -> type:
    """A program may close its SDK's client, as `async with` does, while another of the agent's is at work."""
    base = import_alone(sdk).DefaultAioHttpClient

    async def leave_open(_: object) -> None:
        pass

    return type("SharedClient", (base,), {"aclose": leave_open, "close_for_all": base.aclose})
