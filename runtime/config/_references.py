"""Checks what one part of a config says about another: roles, teams, models, tools, actors and schedules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from registry import Key, Registry
from runtime._settings import suggest
from runtime.agents import BUILT_IN_ROLES, check_program, check_variables
from runtime.errors import UsageError
from runtime.providers import Providers, ProviderSettings
from runtime.schedules import request_for
from runtime.tools import McpSettings, Toolbox, import_object
from supervisors import ChildSpec

from ._model import Config
from ._problems import Location, Problem, config_error


def check_references(config: Config) -> None:
    """For a Config made in code; `load_config` does this itself. Raises ConfigError with every problem."""
    if problems := list(broken_references(config, {})):
        raise config_error(config.path, problems)


def broken_references(config: Config, declared: Mapping[str, Collection[str]]) -> Iterator[Problem]:
    """`declared` has each section's names, with those whose own tables are at fault: naming one is no second fault."""
    roles = {*BUILT_IN_ROLES, *config.roles, *declared.get("roles", ())}
    yield from _lookalikes("roles", config.roles, BUILT_IN_ROLES)
    yield from _lookalikes("teams", config.teams, ("default",))
    yield from _unknown_models(config, declared.get("providers", ()))
    yield from _broken_tools(config, declared.get("mcp", ()))
    yield from _broken_middleware(config)
    yield from _actor_specs(config)[1]
    yield from _broken_schedules(config, roles, {"default", *config.teams, *declared.get("teams", ())})
    if config.runtime.deps is not None:
        yield from _refusal(("runtime", "deps"), _function, config.runtime.deps, config)
    for name, provider in config.providers.items():
        if isinstance(provider.api_key_function, str):
            yield from _refusal(("providers", name, "api_key_function"), _function, provider.api_key_function, config)
        if isinstance(function := provider.account_key_function, str):
            yield from _refusal(("providers", name, "account_key_function"), _function, function, config)
        if isinstance(provider.client, str):
            yield from _refusal(("providers", name, "client"), import_object, provider.client, config.folder)
    for name, role in config.roles.items():
        for delegate in role.delegates or ():
            yield from _unknown_role(("roles", name, "delegates"), delegate, roles)
        for option, spec in (("body", role.body), ("prompt_function", role.prompt_function)):
            if isinstance(spec, str):
                yield from _refusal(("roles", name, option), _function, spec, config)
        yield from _refusal(("roles", name, "command"), check_program, role, config.folder)
    for name, team in config.teams.items():
        for member in team.roles:
            yield from _unknown_role(("teams", name, "roles"), member.role, roles)
        for option, closer in (("synthesizer", team.synthesizer), ("judge", team.judge), ("arbiter", team.arbiter)):
            if closer is not None:
                yield from _unknown_role(("teams", name, option), closer, roles)
        for option, spec in (("policy", team.policy), ("score", team.score), ("agree", team.agree)):
            if isinstance(spec, str) and ":" in spec:
                yield from _refusal(("teams", name, option), _function, spec, config)


def actor_specs(config: Config) -> dict[str, ChildSpec[Any]]:
    """The children that `[actors]` describes, by name and in order. Raises ConfigError with every problem."""
    specs, problems = _actor_specs(config)
    if problems:
        raise config_error(config.path, problems)
    return specs


def durable_classes(config: Config) -> dict[str, type[Any]]:
    """The DurableActor classes that `[actors]` names, in a config that has been checked."""
    return {name: cls for name, settings in config.actors.items() if (cls := settings.durable_class(config.folder))}


def _actor_specs(config: Config) -> tuple[dict[str, ChildSpec[Any]], list[Problem]]:
    specs: dict[str, ChildSpec[Any]] = {}
    holders: dict[Key | None, str] = {}
    problems = []
    for name, settings in config.actors.items():
        try:
            if settings.durable_class(config.folder):
                if name in config.roles or name in BUILT_IN_ROLES:
                    raise UsageError("bad_config", f"a role is named {name!r} too; rename one of them")
                continue
            spec = specs[name] = settings.child_spec(name, config.folder)
        except UsageError as error:
            problems.append(Problem(("actors", name), error.message))
            continue
        if (other := holders.setdefault(spec.key, name)) != name:
            problems.append(Problem(("actors", name), f"its key {spec.key} is also that of {other!r}; give it its own"))
    return specs, problems


def unmet_needs(config: Config) -> Iterator[Problem]:
    """What a sound config needs of this environment and does not find, such as a key's variable."""
    providers = Providers(config.providers, Registry())
    told: set[str] = set()
    for location, model in _models(config):
        for problem in _refusal(location, providers.check, model):
            if problem.message not in told:
                told.add(problem.message)
                yield problem
    for name, role in config.roles.items():
        yield from _refusal(("roles", name), check_variables, role)


def secret_variables(config: Config) -> frozenset[str]:
    """The names of those that hold the runtime's own keys."""
    named = [config.journal.url_env, config.http.token_env]
    for provider in config.providers.values():
        named += (provider.api_key_env, *provider.account_keys_env.values(), *provider.headers_env.values())
    for server in config.mcp.values():
        named += (server.api_key_env, *server.headers_env.values())
    return frozenset(filter(None, named))


def _models(config: Config) -> Iterator[tuple[Location, str]]:
    yield from ((("runtime", "model"), model) for model in config.runtime.model)
    yield from ((("roles", name, "model"), model) for name, role in config.roles.items() for model in role.model)
    yield from ((("teams", name, "roles"), model) for name, team in config.teams.items() for model in team.models)


def _unknown_models(config: Config, declared: Collection[str]) -> Iterator[Problem]:
    usable = {}
    for name, settings in (dict.fromkeys(declared, ProviderSettings()) | config.providers).items():
        if problems := list(_refusal(("providers", name), Providers, {name: settings}, Registry())):
            yield from problems
        else:
            usable[name] = settings
    providers = Providers(usable, Registry())
    for location, model in _models(config):
        yield from _refusal(location, providers.model_settings, model)


def _lookalikes(section: str, names: Collection[str], built_in: Collection[str]) -> Iterator[Problem]:
    """[roles.Critic] would quietly make a new role, where the built-in one was meant to change."""
    seen = {name: name for name in built_in}
    for name in names:
        if (other := seen.setdefault(name.casefold(), name)) != name:
            yield Problem((section, name), f"it differs from {other!r} only in case; write that, or another name")


def _unknown_role(location: Location, name: str, roles: Collection[str]) -> Iterator[Problem]:
    if name not in roles:
        yield Problem(location, f"there is no role {name!r}; {suggest(name, roles)}")


def _broken_schedules(config: Config, roles: Collection[str], teams: Collection[str]) -> Iterator[Problem]:
    for name, schedule in config.schedules.items():
        yield from _refusal(("schedules", name), request_for(schedule).check, config.limits)
        if schedule.role is not None:
            yield from _unknown_role(("schedules", name, "role"), schedule.role, roles)
        if (team := schedule.team) is not None and team not in teams:
            yield Problem(("schedules", name, "team"), f"there is no team {team!r}; {suggest(team, teams)}")


def _broken_tools(config: Config, declared: Collection[str]) -> Iterator[Problem]:
    servers = dict.fromkeys(declared, McpSettings(command=("unknown",))) | config.mcp
    try:
        toolbox = Toolbox(servers, Registry(), config.folder)
    except UsageError as error:
        yield Problem(("mcp",), error.message)
        return
    for name, role in config.roles.items():
        location, specs = ("roles", name, "tools"), role.tools or ()
        alone = [problem for spec in specs for problem in _refusal(location, toolbox.check, [spec])]
        yield from alone or _refusal(location, toolbox.check, specs)


def _broken_middleware(config: Config) -> Iterator[Problem]:
    of_roles = [(("roles", name), role.middleware) for name, role in config.roles.items()]
    for location, specs in [(("runtime",), config.runtime.middleware), *of_roles]:
        for spec in specs:
            from runtime.middleware import find_middleware

            yield from _refusal((*location, "middleware"), find_middleware, spec, config.folder)


def _function(spec: str, config: Config) -> None:
    if not callable(import_object(spec, config.folder)):
        raise UsageError("bad_import", f"{spec!r} is not a function; name one")


def _refusal(location: Location, check: Callable[..., object], *arguments: object) -> Iterator[Problem]:
    try:
        check(*arguments)
    except UsageError as error:
        yield Problem(location, error.message)
