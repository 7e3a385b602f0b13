"""Requests that differ only in their body from one that an SDK has built, and that worked.

They go straight to aiohttp, as the SDK's do in the end. Its layers above that cost a quarter of a fan-out's CPU.
"""

from __future__ import annotations

import ssl
from collections.abc import Collection
from dataclasses import dataclass

import aiohttp
import httpx2
from yarl import URL

from runtime.providers._wires._response import Response

_SET_BY_AIOHTTP = frozenset({"accept-encoding", "content-length", "cookie", "host"})
_REDIRECTS = frozenset({301, 302, 303, 307, 308})


@dataclass(slots=True)
class _Template:
    """A request but for its body. `variant` is whatever else the SDK was given to build it."""

    variant: object
    url: URL
    headers: dict[str, str]


class Repeats:
    """The latest request that worked at each path, and the connections on which it is repeated.

    `configured` names the headers that the config adds.
    """

    def __init__(
        self, configured: Collection[str], tls: ssl.SSLContext, connect_timeout: float, keepalive: float
    ) -> None:
        self._left_out = _SET_BY_AIOHTTP.difference(map(str.lower, configured))
        self._tls = tls
        self._timeout = aiohttp.ClientTimeout(sock_connect=connect_timeout)
        self._keepalive = keepalive
        self._templates: dict[str, _Template] = {}
        self._session: aiohttp.ClientSession | None = None

    def learn(self, path: str, variant: object, content: bytes, response: httpx2.Response) -> None:
        """Unless it was redirected, the SDK changed its body, or it has a header that must be new each time."""
        request = response.request
        if response.history or request.content != content or any("idempotency" in name for name in request.headers):
            return
        sent = ((name.decode(), value.decode()) for name, value in request.headers.raw)
        url = URL(str(request.url))
        self._templates[path] = _Template(variant, url, {k: v for k, v in sent if k.lower() not in self._left_out})
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=self._keepalive, ssl=self._tls),
            cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),  # "unsafe" takes a host that is an address
            timeout=self._timeout,
        )
        self._session.cookie_jar.update_cookies_from_headers(response.headers.get_list("set-cookie"), url)

    async def post(self, path: str, variant: object, content: bytes) -> Response | None:
        """None if it is for the SDK to make, since no such request has worked yet, or the server now redirects it."""
        if not (self._session and (template := self._templates.get(path)) and template.variant == variant):
            return None
        response = await self._session.post(template.url, headers=template.headers, data=content, allow_redirects=False)
        if response.status in _REDIRECTS:
            response.release()
            self._templates.pop(path, None)
            return None

        async def close() -> None:
            response.release()

        return Response(response.status, response.raw_headers, response.content.readany, close, response.content.is_eof)

    async def close(self) -> None:
        if self._session:
            await self._session.close()
