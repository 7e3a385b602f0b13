"""The local model: Chat Completions, to a server whose port changes with each restart."""

from __future__ import annotations

from actors import ActorDied, Ref
from registry import Key, Registry
from runtime.errors import BeamtreeError
from runtime.model import Reply, Request
from runtime.providers._endpoint import ProviderEndpoint
from runtime.providers._settings import ProviderSettings
from runtime.providers._tokens import estimate_tokens
from runtime.providers._wire import Fault, Listener
from runtime.providers._wires._http import HttpWire
from runtime.providers.local import LocalEndpoint, LocalServer


class LocalWire:
    """A `Wire` to the local model's present server."""

    def __init__(self, name: str, settings: ProviderSettings, registry: Registry, key: Key) -> None:
        self._name = name
        self._settings = settings
        self._registry = registry
        self._key = key
        self._http: HttpWire | None = None
        self._prepared_for: Ref[LocalServer] | None = None

    @property
    def ready(self) -> bool:
        return self._prepared_for is not None and self._prepared_for.alive

    async def prepare(self) -> None:
        """Wait for the server's set-up. Raises Fault."""
        _, http = await self._connect()
        await http.prepare()
        self._prepared_for = self._registry.lookup(self._key)

    async def close(self, *, for_good: bool = False) -> None:
        if self._http:
            await self._http.close(for_good=for_good)

    async def send(self, model: str, request: Request, listener: Listener) -> Reply:
        server, http = await self._connect()
        if (tokens := estimate_tokens(request)) >= server.context_window:  # it would silently drop old messages
            raise Fault(
                "context_overflow",
                f"about {tokens} tokens do not fit a window of {server.context_window}; raise local.context_window",
            )
        room = min(server.max_output_tokens, server.context_window - tokens)
        options = {
            "max_output_tokens": min(request.max_output_tokens or room, room),
            "temperature": server.temperature if request.temperature is None else request.temperature,
        }
        return await http.send(server.model, request.model_copy(update=options), listener)

    async def _connect(self) -> tuple[LocalEndpoint, HttpWire]:
        try:
            server = await self._registry.via(self._key, LocalServer).call(LocalServer.endpoint, timeout=None)
        except BeamtreeError as error:
            raise Fault(error.kind, error.message) from None
        except ActorDied as error:
            raise Fault("server_error", f"the local server died ({error.reason})") from None
        stale, url = self._http, f"{server.url}/v1"
        if stale and stale.endpoint.url == url:
            return server, stale
        http = self._http = HttpWire(self._name, self._settings, ProviderEndpoint(url))
        if stale:
            await stale.close(for_good=True)
        return server, http
