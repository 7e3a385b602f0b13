"""The door through which every model call goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from registry import Registry
from runtime._settings import suggest
from runtime.errors import BeamtreeError, UsageError
from runtime.model import Reply, Request
from runtime.providers._admission import Admission, Denial, Dispatchers, Permit, ProviderSnapshot, Ticket
from runtime.providers._attempt import Observer
from runtime.providers._call import Call, Route
from runtime.providers._endpoint import ollama_url
from runtime.providers._provider import SUPERVISOR, Provider
from runtime.providers._settings import ModelSettings, ProviderSettings
from supervisors import ChildSpec, Supervisor

_BUILT_IN = {
    "openai": lambda: ProviderSettings(api="openai-chat"),
    "anthropic": lambda: ProviderSettings(api="anthropic"),
    "ollama": lambda: ProviderSettings(base_url=ollama_url()),
    "local": lambda: ProviderSettings(api="local"),
}


class Providers:
    """Models are named "provider/model". An `admission` decides when requests go, in place of our dispatchers."""

    def __init__(
        self, settings: Mapping[str, ProviderSettings], registry: Registry, admission: Admission | None = None
    ) -> None:
        _check_names(settings)
        self._registry = registry
        self._dispatchers: Dispatchers | None = None
        if admission is None:
            admission = self._dispatchers = Dispatchers()
        self.admission = admission
        self._configured = set(settings)
        self._providers = {name: self._make(name, each) for name, each in settings.items()}

    def child_spec(self) -> ChildSpec[Supervisor]:
        return ChildSpec(ProvidersSupervisor, SUPERVISOR, (self,), shutdown="infinity", start_timeout=None)

    def check(self, models: str | Sequence[str]) -> None:
        """Raise UsageError for an unknown provider, a missing key or a missing extra."""
        self._routes(models)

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
        layer: int = 1,
        timeout: float | None = None,
        observer: Observer | None = None,
    ) -> Reply:
        """Get a whole reply from the first of `models` that can give one. Raises BeamtreeError.

        `timeout` covers queueing, retries and fallbacks. Cancelling closes the stream and returns the permit.
        The request's `max_output_tokens` is never exceeded. A refusal that its messages may have caused is a
        `MessagesRefused`.
        """
        return await Call(self.admission, self._routes(models), request, session, layer, observer).run(timeout)

    async def admit(self, ticket: Ticket, waiting: Callable[[str], None]) -> Permit | Denial:
        """`admission.acquire` for a call made in another process. It needs no key here, and starts no local server."""
        try:
            await self._route(f"{ticket.provider}/{ticket.model}").provider.start()
        except BeamtreeError as error:
            return Denial(error.kind, error.message, final=True)
        return await self.admission.acquire(ticket, waiting)

    def snapshot(self) -> list[ProviderSnapshot]:
        """The configured providers, and the built-in ones that have been used. May be called from any thread."""
        return self.admission.snapshot()

    async def reconfigure(self, settings: Mapping[str, ProviderSettings]) -> None:
        """Streams under way finish, and waiting calls keep their places, unless their provider is removed."""
        _check_names(settings)
        gone, self._configured = self._configured - settings.keys(), set(settings)
        for name in gone:
            await self._providers.pop(name).remove()
        for name, wanted in settings.items():
            if name not in self._providers:
                self._providers[name] = self._make(name, wanted)
            elif self._providers[name].settings != wanted:
                await self._providers[name].change(wanted)
            if SUPERVISOR in self._registry:
                await self._providers[name].start()

    def _make(self, name: str, settings: ProviderSettings) -> Provider:
        return Provider(name, settings, self._registry, self._dispatchers)

    def _routes(self, models: str | Sequence[str]) -> list[Route]:
        routes = [self._route(model) for model in ([models] if isinstance(models, str) else dict.fromkeys(models))]
        if not routes:
            raise UsageError("unknown_model", 'no model is named; give one as "provider/model"')
        for route in routes:
            _ = route.provider.wire
        return routes

    def _route(self, full_name: str) -> Route:
        name, _, model = full_name.strip().partition("/")
        if name not in self._providers and name in _BUILT_IN:
            self._providers[name] = self._make(name, _BUILT_IN[name]())
        if (provider := self._providers.get(name)) is None:
            remedy = suggest(name, {*self._providers, *_BUILT_IN})
            raise UsageError(
                "unknown_provider", f'{full_name!r} is not "provider/model" with a known provider; {remedy}'
            )
        if not model and provider.settings.wire is None and provider.settings.api != "local":
            raise UsageError("unknown_model", f'{full_name!r} names no model; write "{name}/MODEL"')
        return Route(provider, model)


class ProvidersSupervisor(Supervisor):
    """The connections belong here and not to a dispatcher, so that streams outlive a dispatcher's crash."""

    def __init__(self, providers: Providers) -> None:
        self._providers = providers._providers
        super().__init__(
            [spec for name in sorted(providers._configured) for spec in self._providers[name].dispatcher_specs()]
        )
        self.exit_stack.push_async_callback(self._close_connections)

    async def _close_connections(self) -> None:
        for provider in list(self._providers.values()):
            await provider.close()


def _check_names(settings: Mapping[str, ProviderSettings]) -> None:
    for name in settings:
        if not name or "/" in name or name != name.strip() or not name.isprintable():
            raise UsageError("bad_config", f'{name!r} cannot name a provider; use a plain word, with no "/"')
