"""A provider's response, whichever HTTP client brought it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import httpx2


class Response(NamedTuple):
    """A response whose body is unread. `read` gives the bytes that have come, or none at the end. Always `close` it.

    `has_arrived` is true once the body's end is known to have come.
    """

    status: int
    raw_headers: Sequence[tuple[bytes, bytes]]
    read: Callable[[], Awaitable[bytes]]
    close: Callable[[], Awaitable[None]]
    has_arrived: Callable[[], bool] = lambda: False

    @classmethod
    def of(cls, response: httpx2.Response) -> Response:
        chunks = response.aiter_bytes()

        async def close() -> None:
            try:
                await chunks.aclose()
            finally:
                await response.aclose()

        return cls(response.status_code, response.headers.raw, partial(anext, chunks, b""), close)

    def headers(self) -> dict[str, str]:
        """By their names in lower case."""
        return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in self.raw_headers}
