"""A vendor's SDK, reduced to what we need of it: authentication, proxies, TLS and a raw streamed POST."""

from __future__ import annotations

import importlib
import os
import threading
import time
from typing import TYPE_CHECKING, Any

from runtime.providers._endpoint import Endpoint
from runtime.providers._wire import Fault
from runtime.providers._wires._errors import status_fault

if TYPE_CHECKING:
    import httpx2

CONNECT_TIMEOUT = 5.0
_NO_KEY = "none"  # given no key, an SDK would look for one in the environment
_importing = threading.Lock()  # two threads that import shared packages in different orders can see them half made


class Sdk:
    """Construction imports the SDK, which takes seconds: do it in a thread."""

    def __init__(self, name: str, endpoint: Endpoint) -> None:
        with _importing:
            import aiohttp
            import httpx2

            self._sdk: Any = importlib.import_module(name)
            self._client = _client(self._sdk, endpoint)
        self._response_class = httpx2.Response
        base = self._client.base_url
        self._prefix = "" if base.query else str(base).rstrip("/")  # the SDK's own joining parses the URL thrice
        self._connect_errors = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
        self.transport_errors = (self._sdk.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError)

    async def post(self, path: str, content: bytes) -> httpx2.Response:
        """The response, with its body unread; the caller closes it. Raises Fault."""
        try:
            # `content` skips the SDK's walk over the request, and this `cast_to` its parsing of the stream.
            response: httpx2.Response = await self._client.post(
                self._prefix + path, cast_to=self._response_class, content=content, stream=True
            )
        except self._sdk.APIStatusError as error:
            fault = status_fault(error.status_code, error.body, dict(error.response.headers), time.time())
        except self.transport_errors as error:
            fault = self._transport_fault(error)
        else:
            return response
        raise fault  # outside the handler, since the SDK's exception holds the request's headers

    async def close(self) -> None:
        await self._client.close()

    def _transport_fault(self, error: BaseException) -> Fault:
        causes = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        if any(isinstance(cause, self._connect_errors) for cause in causes):
            return Fault("unreachable", f"no connection ({describe(causes[-1])})")
        return Fault("server_error", f"the connection failed before any answer ({describe(causes[-1])})")


def describe(error: BaseException) -> str:
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return "timed out"
    return str(getattr(error, "strerror", None) or error) or type(error).__name__


def _client(sdk: Any, endpoint: Endpoint) -> Any:
    import httpx2

    http_client = sdk.DefaultAioHttpClient(
        limits=httpx2.Limits(max_connections=0, keepalive_expiry=5.0),  # to aiohttp, 0 is no limit: admission has ours
        trust_env=not endpoint.is_loopback,  # a proxy cannot reach this machine's loopback
    )
    options = {
        "base_url": endpoint.url,
        "api_key": endpoint.key or _NO_KEY,
        "max_retries": 0,
        "timeout": httpx2.Timeout(None, connect=CONNECT_TIMEOUT),  # a read timeout would set a timer per chunk
        "default_headers": {} if endpoint.ambient else _own_headers_only(sdk, endpoint),
        "http_client": http_client,
    }
    if sdk.__name__ == "openai":
        return _terse(sdk.AsyncOpenAI)(**options, admin_api_key="")
    return _terse(sdk.AsyncAnthropic)(**options, open_telemetry=False)


def _terse(client_class: type) -> Any:
    """Without the six headers that describe this machine. No server needs them, and each is copied many times."""
    return type(client_class.__name__, (client_class,), {"platform_headers": lambda _: {}})


def _own_headers_only(sdk: Any, endpoint: Endpoint) -> dict[str, object]:
    """Undo the headers that an SDK fills from the environment, which are meant for the vendor alone."""
    lines = os.environ.get(f"{sdk.__name__.upper()}_CUSTOM_HEADERS", "").split("\n")
    names = [
        "OpenAI-Organization",
        "OpenAI-Project",
        *(line.partition(":")[0].strip() for line in lines if ":" in line),
    ]
    bearer = f"Bearer {endpoint.key or _NO_KEY}"
    return {name: bearer if name.lower() == "authorization" else sdk.omit for name in names}
