"""The way in for every model call, and the providers' part of the supervision tree."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from actors import Reason
from registry import Registry
from runtime._settings import suggest
from runtime.errors import BeamtreeError, UsageError
from runtime.model import Reply, Request
from runtime.providers._admission import Admission, Denial, Dispatchers, Permit, ProviderSnapshot, Ticket
from runtime.providers._attempt import CallObserver
from runtime.providers._call import RoutedCall
from runtime.providers._endpoint import ollama_url
from runtime.providers._provider import SUPERVISOR, Provider, SharedParts
from runtime.providers._renewable_key import Load
from runtime.providers._route import Route
from runtime.providers._settings import ModelSettings, ProviderSettings
from runtime.providers._verbatim import Api
from supervisors import ChildSpec, Supervisor

_BUILT_IN = {
    "openai": lambda: ProviderSettings(api="openai-chat"),
    "anthropic": lambda: ProviderSettings(api="anthropic"),
    "ollama": lambda: ProviderSettings(base_url=ollama_url()),
    "local": lambda: ProviderSettings(api="local"),
}


class Providers:
    """A runtime's providers, through which every model call goes.

    Models are named "provider/model". An `admission` decides when requests go, in place of our dispatchers.

    `load` finds what a "module:name" in the settings refers to.
    """

    def __init__(
        self,
        settings: Mapping[str, ProviderSettings],
        registry: Registry,
        admission: Admission | None = None,
        *,
        load: Load = resolve_name,
    ) -> None:
        _check_names(settings)
        self.dispatchers: Dispatchers | None = None
        if admission is None:
            admission = self.dispatchers = Dispatchers()
        self.admission = admission
        self._shared = SharedParts(registry, self.dispatchers, load)
        self._configured = set(settings)
        self._providers = {name: self._make(name, each) for name, each in settings.items()}

    def child_spec(self) -> ChildSpec[Supervisor]:
        return ChildSpec(
            ProvidersSupervisor, SUPERVISOR, (self,), shutdown="infinity", start_timeout=None, on_exit=self._exited
        )

    def check(self, models: str | Sequence[str], *, under_way: bool = False) -> None:
        """Raise UsageError for an unknown provider, a missing key or a missing extra.

        A provider that a reload has removed is unknown to new work, but not to work that was `under_way`.
        """
        self._routes(models, under_way=under_way)

    def forget(self, session: str) -> None:
        """Drop each provider's last error, if a request of that session met it."""
        if self.dispatchers:
            self.dispatchers.forget(session)

    def check_account(self, models: Iterable[str], account: str) -> None:
        """Raise UsageError, "missing_key", if the config shows that the account can use none of the models."""
        refusal = None
        for model in sorted(models):
            try:
                if keys := self._route(model).provider.account_keys:
                    keys.check(account)
                return
            except UsageError as error:
                refusal = refusal or error
        if refusal:
            raise refusal

    def speaking(self, models: Sequence[str], api: Api) -> tuple[str, ...]:
        """Those of the models that can be sent a `VerbatimRequest` in that protocol. Raises UsageError if none can."""
        if able := tuple(model for model in models if self._route(model).provider.speaks(api)):
            return able
        spoken = ", ".join(f"{model} speaks {self._route(model).provider.settings.api}" for model in models)
        remedy = f'give its role a model whose provider has api = "{api}", or have the program use the other'
        raise UsageError("wrong_protocol", f"the program speaks {api}, but {spoken}; {remedy}")

    def model_settings(self, model: str) -> ModelSettings:
        return self._route(model).settings

    def output_cap(self, model: str) -> int:
        """The cap for a caller that must set one: the config's, else 4,096 or what this model was found to need."""
        route = self._route(model)
        return route.limits.cap(route.settings)

    def raise_output_cap(self, model: str, cut_at: int) -> int | None:
        """Say that a cap of `cut_at` cut a reply. Returns the cap to try next, or None if there is no higher one.

        `output_cap` returns it from now on. A cap in the config is never raised.
        """
        route = self._route(model)
        return route.limits.raise_cap(route.settings, cut_at)

    async def complete(
        self,
        models: str | Sequence[str],
        request: Request,
        *,
        session: str = "",
        account: str | None = None,
        layer: int = 1,
        timeout: float | None = None,
        observer: CallObserver | None = None,
        before_send: Callable[[], Awaitable[None]] | None = None,
        load: Callable[[Request], Awaitable[Request]] | None = None,
    ) -> Reply:
        """Get a whole reply from the first of `models` that can give one. Raises BeamtreeError.

        `timeout` covers queueing, retries and fallbacks. Cancelling closes the stream and returns the permit.
        The request's `max_output_tokens` is never exceeded. A refusal that its messages may have caused is a
        `MessagesRefused`. A provider that a reload has removed still answers, so `check` new work first.
        `before_send` is awaited between each permit and its request; an exception from it ends the call. So is
        `load`, which gives the request its attachments' bytes, so that a call that waits holds none.
        """
        routes = self._routes(models)
        for route in routes:
            route.provider.calls += 1
        try:
            call = RoutedCall(self.admission, routes, request, session, layer, observer, before_send, account, load)
            return await call.run(timeout)
        finally:
            for route in routes:
                route.provider.calls -= 1
            for route in routes:
                if route.provider.removed:
                    await route.provider.release()

    async def admit(self, ticket: Ticket, waiting: Callable[[str], None]) -> Permit | Denial:
        """`admission.acquire` for a call made in another process. It needs no key here, and starts no local server."""
        try:
            provider = self._route(f"{ticket.provider}/{ticket.model}").provider
            provider.calls += 1
            try:
                await provider.start()
            finally:
                provider.calls -= 1
        except BeamtreeError as error:
            return Denial(error.kind, error.message, final=True)
        return await self.admission.acquire(ticket, waiting)

    def snapshot(self) -> list[ProviderSnapshot]:
        """The configured providers, and the built-in ones that have been used. May be called from any thread."""
        removed = {provider.name for provider in list(self._providers.values()) if provider.removed}
        return [each for each in self.admission.snapshot() if each.name not in removed or each.in_flight or each.queued]

    async def reconfigure(self, settings: Mapping[str, ProviderSettings]) -> None:
        """Streams under way finish, and waiting calls keep their places, even if their provider is removed."""
        _check_names(settings)
        gone, self._configured = self._configured - settings.keys(), set(settings)
        for name in gone:
            self._providers[name].removed = name not in _BUILT_IN
        for name in gone & _BUILT_IN.keys():
            await self._providers[name].change(_BUILT_IN[name]())
        for name, wanted in settings.items():
            if name not in self._providers:
                self._providers[name] = self._make(name, wanted)
            elif self._providers[name].settings != wanted:
                await self._providers[name].change(wanted)
            self._providers[name].removed = False
            if self._shared.running:
                await self._providers[name].start()
        for provider in list(self._providers.values()):
            await provider.release()

    def _exited(self, reason: Reason, restarting: bool) -> None:
        self._shared.running = restarting
        if self.dispatchers and not restarting:
            self.dispatchers.dismiss_all()

    def _dispatcher_specs(self) -> list[ChildSpec[Any]]:
        """Of the configured providers, and of any other that calls may be waiting for."""
        names = [name for name in self._providers if name in self._configured or name in (self.dispatchers or ())]
        return [spec for name in sorted(names) for spec in self._providers[name].dispatcher_specs()]

    def _make(self, name: str, settings: ProviderSettings) -> Provider:
        return Provider(name, settings, self._shared)

    def _routes(self, models: str | Sequence[str], *, under_way: bool = True) -> list[Route]:
        names = [models] if isinstance(models, str) else dict.fromkeys(models)
        routes = [self._route(name, under_way=under_way) for name in names]
        if not routes:
            raise UsageError("unknown_model", 'no model is named; give one as "provider/model"')
        for route in routes:
            _ = route.provider.wire
        return routes

    def _route(self, full_name: str, *, under_way: bool = True) -> Route:
        name, _, model = full_name.strip().partition("/")
        if name not in self._providers and name in _BUILT_IN:
            self._providers[name] = self._make(name, _BUILT_IN[name]())
        if (provider := self._providers.get(name)) is None or (provider.removed and not under_way):
            remedy = suggest(name, {*self._configured, *_BUILT_IN})
            raise UsageError(
                "unknown_provider", f'{full_name!r} is not "provider/model" with a known provider; {remedy}'
            )
        if not model and provider.settings.wire is None and provider.settings.api != "local":
            raise UsageError("unknown_model", f'{full_name!r} names no model; write "{name}/MODEL"')
        return Route(provider, model)


class ProvidersSupervisor(Supervisor):
    """The supervisor of the dispatchers and the local model.

    Its restart costs no call: those that wait keep their places, and a connection closes only once it is idle.
    """

    def __init__(self, providers: Providers) -> None:
        self._providers = providers._providers
        providers._shared.running = True
        super().__init__(providers._dispatcher_specs())
        self.exit_stack.push_async_callback(self._close_connections)

    async def _close_connections(self) -> None:
        for provider in list(self._providers.values()):
            await provider.close()


def _check_names(settings: Mapping[str, ProviderSettings]) -> None:
    for name in settings:
        if not name or "/" in name or name != name.strip() or not name.isprintable():
            raise UsageError("bad_config", f'{name!r} cannot name a provider; use a plain word, with no "/"')
