"""The HTTP server, on its own thread. Nothing here waits for the main loop, so it answers while that is blocked."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from pathlib import Path

from aiohttp import web

from actors.lowlevel import real_work
from runtime.config import HttpSettings
from runtime.control._http._app import socket_app, tcp_app
from runtime.control._http._guard import AccessGuard, load_token
from runtime.control._http._listeners import (
    ConnectionLimit,
    Listener,
    ReplicaListener,
    SharedPort,
    UnixListener,
    tcp_listener,
)
from runtime.control.operations import Operations

_SOCKET_CONNECTIONS = 512
_IDLE_CONNECTION = 30.0
_SHUTDOWN_SECONDS = 0.1  # for answers that are ready when we stop

_Site = tuple[Listener | SharedPort, web.Application, int]


class HttpServer:
    """The sockets and their thread. It listens from its construction, which may raise UsageError, until `close`."""

    def __init__(self, operations: Operations, state_dir: Path | None, http: HttpSettings, *, shared: bool) -> None:
        self.url: str | None = None
        sites: list[_Site] = []
        with ExitStack() as listeners:
            if state_dir is not None:
                unix = listeners.enter_context(closing((ReplicaListener if shared else UnixListener)(state_dir)))
                sites.append((unix, socket_app(operations), _SOCKET_CONNECTIONS))
            if http.enabled:
                guard = AccessGuard(load_token(http.token_env, state_dir), (http.host, *http.allowed_hosts))
                tcp: Listener | SharedPort
                if shared and state_dir is not None and http.port:
                    tcp, self.url = SharedPort(state_dir, http.host, http.port), _url(http.host, http.port)
                else:
                    tcp = tcp_listener(http.host, http.port)
                    self.url = _url(*tcp.socket.getsockname()[:2])
                listeners.callback(tcp.close)
                sites.append((tcp, tcp_app(operations, guard, http.max_body), http.max_connections))
            self._closing: Future[None] = Future()
            self._ended: Future[None] = Future()
            self._ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
            self._thread = threading.Thread(target=self._main, args=(sites,), name="beamtree-control", daemon=True)
            self._thread.start()
            self._listeners = listeners.pop_all()

    async def wait_ended(self) -> None:
        """Raises what ended the thread, if that was not `close`."""
        await asyncio.wrap_future(self._ended)

    async def close(self) -> None:
        with self._listeners:
            self._closing.cancel()
            with real_work():
                await asyncio.gather(self.wait_ended(), return_exceptions=True)
            self._thread.join()

    def _main(self, sites: list[_Site]) -> None:
        try:
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self._serve(sites))
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self, sites: list[_Site]) -> None:
        async with AsyncExitStack() as stack:
            accepting = [await stack.enter_async_context(_serving(*site)) for site in sites]
            await asyncio.wait([asyncio.wrap_future(self._closing), *accepting], return_when=asyncio.FIRST_COMPLETED)
            for task in accepting:
                if task.done():
                    task.result()


@asynccontextmanager
async def _serving(
    listener: Listener | SharedPort, app: web.Application, limit: int
) -> AsyncIterator[asyncio.Task[None]]:
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=_IDLE_CONNECTION,
        shutdown_timeout=_SHUTDOWN_SECONDS,
    )
    await runner.setup()
    handlers = runner.server
    assert handlers is not None
    transports: weakref.WeakSet[asyncio.Transport] = weakref.WeakSet()
    accepting = asyncio.create_task(listener.serve(lambda: ConnectionLimit(handlers, limit, transports)))
    try:
        yield accepting
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        await runner.cleanup()
        for transport in list(transports):
            transport.abort()  # one whose peer stopped reading would never close by itself


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
