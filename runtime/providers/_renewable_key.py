"""A key that comes from a file or a function, and is fetched again once the server has refused it."""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from runtime.errors import UsageError
from runtime.providers._endpoint import checked_key, read_key_file
from runtime.providers._settings import ProviderSettings
from runtime.providers._wire import Fault

Load = Callable[[str], Any]
"""Finds the object that a "module:name" refers to."""


class KeySource(Protocol):
    """Gives each request its key. `name` says whose it is, and `recent` are those to hide in messages."""

    name: str
    recent: deque[str]

    async def get(self, refused: str | None = None) -> str: ...


class RenewableKey:
    """A provider's own key from a file or a function, as a `KeySource`."""

    def __init__(self, settings: ProviderSettings, load: Load) -> None:
        self.name = "api_key_file" if settings.api_key_file else "api_key_function"
        self.recent: deque[str] = deque(maxlen=4)  # a slow request may be told of one that has been replaced since
        self._settings = settings
        self._load = load
        self._fetching = asyncio.Lock()
        self._fetches = 0

    async def get(self, refused: str | None = None) -> str:
        """The key to use. Requests that were refused together share one fetch. Raises Fault."""
        fetches = self._fetches
        async with self._fetching:
            if not self.recent or (self.recent[-1] == refused and fetches == self._fetches):
                key, self._fetches = await self._fetch(), self._fetches + 1
                if not self.recent or key != self.recent[-1]:
                    self.recent.append(key)
            return self.recent[-1]

    async def _fetch(self) -> str:
        try:
            if (path := self._settings.api_key_file) is not None:
                return await asyncio.to_thread(read_key_file, path)
            key = await asyncio.to_thread(self._call)
            return checked_key(await key if inspect.isawaitable(key) else key, "what api_key_function returned")
        except UsageError as error:
            fault = Fault("bad_key", error.message)
        except Exception as error:  # its text may hold a secret
            fault = Fault("bad_key", f"api_key_function raised {type(error).__name__}")
        raise fault

    def _call(self) -> object:
        function: Any = self._settings.api_key_function
        return (self._load(function) if isinstance(function, str) else function)()
