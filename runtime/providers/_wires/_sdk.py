"""A vendor's SDK, reduced to what we need of it: authentication, proxies, TLS and a raw streamed POST.

The SDK makes a request until one has worked. Those like it are then left to `Repeats`.
"""

from __future__ import annotations

import importlib
import inspect
import json
import os
import sys
import threading
import time
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from runtime._collector import making_long_lived
from runtime._lazy import import_late
from runtime.providers._endpoint import ProviderEndpoint
from runtime.providers._renewable_key import Load
from runtime.providers._wire import Fault
from runtime.providers._wires._errors import status_fault
from runtime.providers._wires._response import Response

if TYPE_CHECKING:
    import httpx2

    from runtime.providers._wires._repeats import Repeats

Headers = dict[str, str] | None

CONNECT_TIMEOUT = 5.0
_KEEPALIVE = 5.0
_LONGEST_ERROR = 1 << 20  # bytes of an error's body that are read
_NO_KEY = "none"  # given no key, an SDK would look for one in the environment
_importing = threading.Lock()  # two threads that import shared packages in different orders can see them half made


def import_alone(name: str) -> Any:
    """A module that shares packages with the SDKs. One that has been imported does not wait for another's import."""
    with nullcontext() if name in sys.modules else _importing:
        return import_late(name)


class Sdk:
    """A client of a vendor's SDK, for one endpoint.

    Construction imports the SDK, which takes seconds: do it in a thread.

    `vendors` is false for a compatible server. `users` counts the requests under way, which closing waits for.
    """

    def __init__(self, name: str, endpoint: ProviderEndpoint) -> None:
        self.endpoint = endpoint
        self.vendors = endpoint.is_vendors
        self.users = 0
        self._repeats: Repeats | None = None
        with _importing, making_long_lived():
            import aiohttp
            import httpx2

            self._sdk: Any = importlib.import_module(name)
            self._client = self._make_client()
        self._response_class = httpx2.Response
        # If the key is in another header, a placeholder beside it may be refused.
        keyless = endpoint.headers and not endpoint.key and "authorization" not in map(str.lower, endpoint.headers)
        headers = {"Authorization": self._sdk.omit} if keyless else {}
        # The client has these already, but the SDK makes a deep copy of the default of each option that is left out.
        self._options: dict[str, Any] = {"headers": headers, "max_retries": 0, "timeout": _timeout()}
        # The SDK's own joining parses the URL thrice, and puts the path after the query.
        self._prefix, self._query = str(self._client.base_url).rstrip("/"), urlsplit(endpoint.url).query
        self._connect_errors = (aiohttp.ClientConnectionError, httpx2.ConnectError, httpx2.ConnectTimeout)
        self.transport_errors: tuple[type[Exception], ...] = (
            self._sdk.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError,
            UnicodeEncodeError,  # the transport lets it out for a status line that is not UTF-8
        )  # fmt: skip

    async def post(self, path: str, content: bytes, key: str | None, headers: Headers = None) -> Response:
        """`key` replaces the endpoint's. Raises Fault."""
        try:
            response = await self._post(path, content, key, headers)
            if 200 <= response.status < 300:
                return response
            fault = await self._status_fault(response)
        except self._sdk.APIStatusError as error:
            fault = status_fault(error.status_code, error.body, dict(error.response.headers), time.time())
        except self.transport_errors as error:
            fault = self._transport_fault(error)
        raise fault  # outside the handler, since the SDK's exception holds the request's headers

    async def close(self) -> None:
        await self._client.close()
        if self._repeats:
            await self._repeats.close()

    async def _post(self, path: str, content: bytes, key: str | None, headers: Headers) -> Response:
        if self._repeats and (repeated := await self._repeats.post(path, (key, headers), content)):
            return repeated
        response = await self._post_through_sdk(path, content, key, headers)
        if self._repeats:
            self._repeats.learn(path, (key, headers), content, response)
        return Response.of(response)

    def _post_through_sdk(self, path: str, content: bytes, key: str | None, headers: Headers) -> Any:
        url = f"{self._prefix}{path}?{self._query}" if self._query else self._prefix + path
        options = self._options | {"headers": {"Authorization": f"Bearer {key}"}} if key else self._options
        if headers:
            options = options | {"headers": options["headers"] | headers}
        # `content` skips the SDK's walk over the request, and this `cast_to` its parsing of the stream.
        return self._client.post(url, cast_to=self._response_class, content=content, stream=True, options=options)

    def _make_client(self) -> Any:
        import httpx2

        from runtime.providers._wires._repeats import Repeats

        sdk, endpoint = self._sdk, self.endpoint
        is_proxied = _has_proxy() and not endpoint.is_loopback  # a proxy cannot reach our loopback
        is_plain_loopback = endpoint.is_loopback and urlsplit(endpoint.url).scheme == "http"
        tls = httpx2.create_ssl_context(trust_env=not is_plain_loopback)  # a stale SSL_CERT_FILE must not stop it
        if not is_proxied:
            self._repeats = Repeats(endpoint.headers, tls, CONNECT_TIMEOUT, _KEEPALIVE)
        http_client = sdk.DefaultAioHttpClient(
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=_KEEPALIVE),  # 0 is no limit: admission has ours
            trust_env=is_proxied,
            verify=tls,
            follow_redirects=not endpoint.headers,  # only Authorization is withheld from another host
            event_hooks={"response": [self._raise_status_fault]},
        )
        options = {
            "base_url": urlsplit(endpoint.url)._replace(query="", fragment="").geturl(),
            "api_key": endpoint.key or _NO_KEY,
            "max_retries": 0,
            "timeout": _timeout(),
            "default_headers": _headers(sdk, endpoint),
            "http_client": http_client,
        }
        if sdk.__name__ == "openai":
            return _terse(sdk.AsyncOpenAI)(**options, admin_api_key="")
        return _terse(sdk.AsyncAnthropic)(**options, open_telemetry=False)

    async def _raise_status_fault(self, response: httpx2.Response) -> None:
        """Before the SDK sees an error, since it would read the body to its end, however long."""
        if response.is_error:
            raise await self._status_fault(Response.of(response))

    async def _status_fault(self, response: Response) -> Fault:
        """Reads the response, and closes it. Its status stands even if its body breaks off."""
        data = bytearray()
        try:
            with suppress(*self.transport_errors):
                while len(data) < _LONGEST_ERROR and (chunk := await response.read()):
                    data += chunk
        finally:
            await response.close()
        text = data.decode(errors="replace").strip()
        body: object = text
        with suppress(ValueError, RecursionError):
            body = json.loads(text)
        return status_fault(response.status, body, response.headers(), time.time())

    def _transport_fault(self, error: BaseException) -> Fault:
        causes = [error]
        while cause := causes[-1].__cause__:
            if isinstance(cause, Fault):  # ours, which the SDK has wrapped
                return cause.with_traceback(None)
            causes.append(cause)
        if any(isinstance(cause, self._connect_errors) for cause in causes):
            return Fault("unreachable", f"no connection ({describe(causes[-1])})")
        return Fault("server_error", f"the connection failed before any answer ({describe(causes[-1])})")


class GivenSdk(Sdk):
    """The user's own client, such as one for a cloud, which addresses and signs each request itself.

    `given` is the client, a function that makes it, or the "module:name" of either. Raises Fault.
    """

    def __init__(self, name: str, given: object, load: Load) -> None:
        with _importing:
            given = load(given) if isinstance(given, str) else given
            self._made_here = callable(given)
            client: Any = given() if callable(given) else given
        self._given: Any = client
        packages = {cls.__module__.partition(".")[0] for cls in type(self._given).__mro__}
        if name not in packages or not inspect.iscoroutinefunction(getattr(self._given, "post", None)):
            wanted = f"an async client of the {name} package, as `api` demands"
            raise Fault("bad_config", f"`client` is a {type(self._given).__name__}, and not {wanted}; mend either")
        held = (getattr(self._given, each, None) for each in ("api_key", "auth_token", "access_token"))
        secrets = tuple(each for each in held if isinstance(each, str))
        super().__init__(name, ProviderEndpoint(str(client.base_url), other_secrets=secrets))
        self.vendors |= any(cloud in type(self._given).__name__ for cloud in ("Azure", "Bedrock", "Vertex", "Foundry"))
        self._known_errors = (self._sdk.APIStatusError, *self.transport_errors)
        if _frames_its_streams(self._given):
            from botocore.eventstream import ParserError  # type: ignore[import-not-found,import-untyped,unused-ignore]

            self.transport_errors += (ParserError,)

    async def close(self) -> None:
        if self._made_here:
            await self._given.close()

    async def _post(self, path: str, content: bytes, key: str | None, headers: Headers) -> Response:
        body, options = json.loads(content), {"headers": headers} if headers else {}
        try:  # the client reads the model from the body, and moves it into the path
            posted = self._client.post(path, cast_to=self._response_class, body=body, stream=True, options=options)
            return Response.of(await posted)
        except self._known_errors:
            raise
        except Exception as error:  # from a cloud's library for credentials, whose text may hold a secret
            fault = Fault("bad_key", f"the client could not make the request ({name_of(error)})")
        raise fault

    def _make_client(self) -> Any:
        client = self._given.with_options(max_retries=0, timeout=_timeout())
        # With any middleware, the SDK turns Bedrock's binary frames into server-sent events.
        return client.with_middleware(_pass_on) if _frames_its_streams(client) else client


def describe(error: BaseException) -> str:
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return "timed out"
    return str(getattr(error, "strerror", None) or error) or type(error).__name__


def name_of(error: Exception) -> str:
    """What can safely be said of an error in the user's code."""
    return f"{error.name} is not installed" if isinstance(error, ModuleNotFoundError) else type(error).__name__


async def _pass_on(request: object, call_next: Any) -> Any:
    return await call_next(request)


def _frames_its_streams(client: object) -> bool:
    return any(cls.__name__ == "AsyncAnthropicBedrock" for cls in type(client).__mro__)


def _has_proxy() -> bool:
    """Whether a proxy may apply. It is then for the SDK to say to which hosts."""
    from urllib.request import getproxies

    return not getproxies().keys().isdisjoint(("http", "https", "all"))


def _timeout() -> httpx2.Timeout:
    import httpx2

    return httpx2.Timeout(None, connect=CONNECT_TIMEOUT)  # a read timeout would set a timer per chunk


def _terse(client_class: type) -> Any:
    """Without the six headers that describe this machine. No server needs them, and each is copied many times."""
    return type(client_class.__name__, (client_class,), {"platform_headers": lambda _: {}})


def _headers(sdk: Any, endpoint: ProviderEndpoint) -> dict[str, object]:
    """The config's headers. Those that an SDK fills from the environment are meant for the vendor alone."""
    headers: dict[str, object] = {}
    if not endpoint.ambient:
        lines = os.environ.get(f"{sdk.__name__.upper()}_CUSTOM_HEADERS", "").split("\n")
        custom = (line.partition(":")[0].strip() for line in lines if ":" in line)
        bearer = f"Bearer {endpoint.key or _NO_KEY}"
        for name in ("OpenAI-Organization", "OpenAI-Project", *custom):
            headers[name] = bearer if name.lower() == "authorization" else sdk.omit
    given = {name.lower(): value for name, value in endpoint.headers.items()}
    # Under the spelling that is there already, since the SDKs merge headers as dictionaries.
    spellings = {name.lower(): name for name in ("Authorization", *headers)}
    return {**headers, **{spellings.get(name, name): value for name, value in given.items()}}
