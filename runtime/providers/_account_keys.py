"""The keys that accounts have at one provider. They are held in memory only, and only for the latest accounts."""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import math
from collections import OrderedDict, deque
from typing import Any

from runtime.errors import UsageError
from runtime.providers._endpoint import checked_key, read_key
from runtime.providers._renewable_key import Load
from runtime.providers._settings import ProviderSettings, has_own_key
from runtime.providers._wire import Fault

FRESH_FOR = 60.0  # seconds, after which a key is looked up again
LOOKUP_TIMEOUT = 30.0
MOST_ACCOUNTS = 10_000


class AccountKeys:
    """Finds each account's key at one provider, and keeps the latest."""

    def __init__(self, provider: str, settings: ProviderSettings, load: Load) -> None:
        self._provider = provider
        self._settings = settings
        self._load = load
        self._keys: OrderedDict[str, AccountKey] = OrderedDict()
        self._asking: dict[str, asyncio.Task[object]] = {}

    def check(self, account: str) -> None:
        """Raises UsageError, "missing_key", if the config and the environment show that the account has none."""
        settings = self._settings
        if not (self._from_environment(account) or settings.account_key_function or settings.shared_key_fallback):
            raise UsageError("missing_key", self._has_none(account))

    async def key_of(self, account: str | None) -> AccountKey | None:
        """None if the call goes out with the provider's own key. Raises Fault if it may not."""
        if account is None:
            if has_own_key(self._settings):
                return None
            why = f"provider {self._provider!r} has only accounts' keys; name an account, or give it api_key_env"
            raise Fault("missing_key", why)
        if (key := self._keys.get(account)) is None:
            key = self._keys[account] = AccountKey(account, self)
            if len(self._keys) > MOST_ACCOUNTS:
                self._keys.popitem(last=False)
        self._keys.move_to_end(account)
        await key.refresh()
        if key.id:
            return key
        if self._settings.shared_key_fallback:
            return None
        self._keys.pop(account, None)  # so that a key which is added counts at once
        raise Fault("missing_key", self._has_none(account))

    async def look_up(self, account: str) -> str | None:
        """Raises Fault."""
        try:
            if (key := self._from_environment(account)) or not self._settings.account_key_function:
                return key
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                found = await asyncio.shield(self._asking.get(account) or self._start_asking(account))
            return None if found is None else checked_key(found, f"what account_key_function gave for {account!r}")
        except UsageError as error:
            fault = Fault("missing_key" if error.kind == "missing_key" else "bad_key", error.message)
        except Exception as error:  # its text may hold a secret
            fault = Fault("bad_key", f"account_key_function failed with {type(error).__name__} for {account!r}")
        raise fault

    def source_of(self, account: str) -> str:
        settings = self._settings
        in_function = settings.account_key_function and account not in settings.account_keys_env
        return "account_key_function" if in_function else "account_keys_env"

    def _from_environment(self, account: str) -> str | None:
        variable = self._settings.account_keys_env.get(account)
        try:
            return variable and read_key(self._provider, variable)
        except UsageError as error:
            raise UsageError(error.kind, f"for account {account!r}, {error.message}") from None

    def _start_asking(self, account: str) -> asyncio.Task[object]:
        """It outlasts a caller who gives up, so that a function which hangs for one account holds one thread."""

        async def ask() -> object:
            try:
                found = await asyncio.to_thread(self._call, account)
                return await asyncio.wait_for(found, LOOKUP_TIMEOUT) if inspect.isawaitable(found) else found
            finally:
                del self._asking[account]

        task = self._asking[account] = asyncio.create_task(ask())
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be waiting by then
        return task

    def _call(self, account: str) -> object:
        function: Any = self._settings.account_key_function
        return (self._load(function) if isinstance(function, str) else function)(account)

    def _has_none(self, account: str) -> str:
        remedy = f"give it one in {self.source_of(account)}, or set shared_key_fallback"
        return f"account {account!r} has no key for provider {self._provider!r}; {remedy}"


class AccountKey:
    """One account's key, as a `KeySource`.

    Its `id` tells keys apart in a provider's queue, without the key; it is empty if there is none.
    """

    def __init__(self, account: str, keys: AccountKeys) -> None:
        self.name = f"{keys.source_of(account)} for account {account!r}"
        self.id = ""
        self.recent: deque[str] = deque(maxlen=4)
        self._account = account
        self._keys = keys
        self._looking = asyncio.Lock()
        self._looks = 0
        self._looked_at = -math.inf
        self._failure: Fault | None = None

    async def refresh(self, *, at_once: bool = False) -> None:
        """Calls that come together share one look-up. If that fails, the last answer stands. Raises Fault."""
        now, looks = asyncio.get_running_loop().time, self._looks
        if not at_once and now() < self._looked_at + FRESH_FOR:
            return
        async with self._looking:
            if looks == self._looks:
                try:
                    self._take(await self._keys.look_up(self._account))
                except Fault as fault:
                    self._failure = None if math.isfinite(self._looked_at) else fault
                self._looks += 1
                self._looked_at = -math.inf if self._failure else now()
        if self._failure:
            raise self._failure.reworded(self._failure.message)

    async def get(self, refused: str | None = None) -> str:
        if refused is not None and refused == self.recent[-1]:
            await self.refresh(at_once=True)
        if not self.id:
            raise Fault("missing_key", f"account {self._account!r} no longer has a key; give it another")
        return self.recent[-1]

    def _take(self, key: str | None) -> None:
        self._failure, self.id = None, hashlib.sha256(key.encode()).hexdigest()[:24] if key else ""
        if key and not (self.recent and key == self.recent[-1]):
            self.recent.append(key)
