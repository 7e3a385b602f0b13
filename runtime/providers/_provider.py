"""One provider as a call sees it: its settings, its wire, and the actors that must be up before it is used."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from actors import ActorDied, StartFailed
from registry import Key, Registry
from runtime._keys import system_key
from runtime.providers._admission import Dispatchers
from runtime.providers._endpoint import ProviderEndpoint, find_endpoint
from runtime.providers._model_limits import ModelLimits
from runtime.providers._renewable_key import Load
from runtime.providers._settings import ModelSettings, ProviderSettings, has_account_keys
from runtime.providers._verbatim import Api
from runtime.providers._wire import Fault, Send, Wire
from runtime.providers._wires import HttpWire, LocalWire
from runtime.providers.local import check_local, local_server_spec
from supervisors import ChildError, ChildSpec, Supervisor, delete_child, restart_child, start_child, terminate_child

if TYPE_CHECKING:
    from runtime.providers._account_keys import AccountKey, AccountKeys

SUPERVISOR = system_key("providers")


@dataclass
class SharedParts:
    """What a runtime's providers share. `dispatchers` is None if admission is served from elsewhere."""

    registry: Registry
    dispatchers: Dispatchers | None
    load: Load
    running: bool = False  # their supervisor is up, or is being restarted


class Provider:
    """A provider's settings, its wire and what is known of its models.

    One that is `removed` from the config still serves the runs that began with it, but holds nothing when idle.
    """

    def __init__(self, name: str, settings: ProviderSettings, shared: SharedParts) -> None:
        registry, dispatchers = shared.registry, shared.dispatchers
        self.name = name
        self.removed = False
        self.calls = 0  # those under way that may yet use it
        self.settings = settings
        self.limits: defaultdict[str, ModelLimits] = defaultdict(ModelLimits)
        self._shared = shared
        self._registry = registry
        self._supervisor = registry.via(SUPERVISOR, Supervisor)
        self._dispatchers = dispatchers
        self._needs = Dispatchers.key(name) if dispatchers else SUPERVISOR
        self._server = system_key(f"server-{name}")
        self._own_wire: HttpWire | LocalWire | None = None
        self._any_model: ModelSettings | None = None
        self._releasing = asyncio.Lock()
        self.account_keys = self._new_account_keys()

    @property
    def wire(self) -> Wire:
        """Raises UsageError if a key or an extra is missing."""
        if self.settings.wire is not None:
            return self.settings.wire
        if self._own_wire is None and self.settings.api == "local":
            check_local(self.settings.local)
            self._own_wire = LocalWire(self.name, self.settings, self._registry, self._server)
        elif self._own_wire is None:
            endpoint = find_endpoint(self.name, self.settings)
            self._own_wire = HttpWire(self.name, self.settings, endpoint, self._shared.load)
        return self._own_wire

    def speaks(self, api: Api) -> bool:
        """OpenAI itself speaks both of its protocols, and the local server all three."""
        settings = self.settings
        if settings.wire is not None or settings.api in (api, "local"):
            return True
        is_vendors = not settings.base_url or ProviderEndpoint(settings.base_url).is_vendors
        return is_vendors and "anthropic" not in (api, settings.api)

    def sender(self, key: AccountKey | None) -> Send:
        """What makes a request with an account's key, or with the provider's own."""
        wire = self.wire
        return partial(wire.send, key=key) if key and isinstance(wire, HttpWire) else wire.send

    def _new_account_keys(self) -> AccountKeys | None:
        if not has_account_keys(self.settings):
            return None
        from runtime.providers._account_keys import AccountKeys

        return AccountKeys(self.name, self.settings, self._shared.load)

    @property
    def ready(self) -> bool:
        wired = self.settings.wire is not None or (self._own_wire is not None and self._own_wire.ready)
        return wired and self._needs in self._registry and not self._releasing.locked()

    def model_settings(self, model: str) -> ModelSettings:
        if self._any_model is None:
            local = {"context_window", "max_output_tokens"} if self.settings.api == "local" else set()
            self._any_model = ModelSettings(**self.settings.local.model_dump(include=local))
        return self.settings.models.get(model, self._any_model)

    def dispatcher_specs(self) -> list[ChildSpec[Any]]:
        if self._dispatchers is None:
            return []
        self._dispatchers.configure(self.name, self.settings)
        return [self._dispatchers.child_spec(self.name, lambda: self._registry.lookup(SUPERVISOR) is not None)]

    async def prepare(self) -> None:
        """Start whatever is not up. Raises Fault."""
        await self.start()
        if isinstance(wire := self.wire, LocalWire) and self._server not in self._registry:
            await self._start(local_server_spec(self.settings.local, self._server))
        if isinstance(wire, HttpWire | LocalWire):
            await wire.prepare()

    async def start(self) -> None:
        async with self._releasing:
            pass
        if not self._shared.running:
            raise Fault("not_running", "the runtime is not running; call inside `async with Runtime()`")
        if self._needs not in self._registry:
            for spec in self.dispatcher_specs():
                await self._start(spec)

    async def change(self, settings: ProviderSettings) -> None:
        """Requests under way end as they began; their retries use the new settings."""
        before, self.settings, self._any_model = self.settings, settings, None
        self.account_keys = self._new_account_keys()
        if (before.api, before.base_url) != (settings.api, settings.base_url):
            self.limits.clear()
        if self._dispatchers:
            self._dispatchers.configure(self.name, settings)
        wire, self._own_wire = self._own_wire, None
        if wire:
            await wire.close(for_good=True)
        if (before.api, before.local) != (settings.api, settings.local):
            await self._stop(self._server)

    async def release(self) -> None:
        """Stop the actors and connections of a removed provider, unless it is in use. A later call starts them."""
        if not self.removed or self.calls or (self._dispatchers and self._dispatchers.is_busy(self.name)):
            return
        if self._releasing.locked():
            return
        async with self._releasing:
            await self.close()
            await self._stop(self._server)
            if self._dispatchers:
                await self._stop(self._needs)
                self._dispatchers.remove(self.name)

    async def close(self) -> None:
        if self._own_wire:
            await self._own_wire.close()

    async def _start(self, spec: ChildSpec[Any]) -> None:
        try:
            try:
                await start_child(self._supervisor, spec)
            except ChildError as error:  # another call got there first, or it has used up its restarts
                if error.kind == "already_present":
                    with suppress(ChildError):
                        await restart_child(self._supervisor, spec.key)
        except ActorDied:
            raise Fault("not_running", "the providers' supervisor has stopped", retry=True) from None
        except StartFailed as error:
            raise Fault("not_running", str(error)) from None

    async def _stop(self, key: Key) -> None:
        if not self._shared.running:
            return
        with suppress(ChildError, ActorDied):
            await terminate_child(self._supervisor, key)
            await delete_child(self._supervisor, key)
