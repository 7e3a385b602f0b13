"""From the settings to the middleware of one agent."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from runtime.calls import Caller, ModelCall, NextModel, NextTool, ToolUse
from runtime.errors import UsageError
from runtime.middleware._api import Middleware
from runtime.middleware._invocation import Hook
from runtime.middleware._model import ModelInvocation
from runtime.middleware._tool import call_tool
from runtime.model import Reply
from runtime.tools import SearchPath, ToolResult, explain, import_object

_HOOKS = {"model": "request", "tool": "call"}


class Stack:
    """Middleware, outermost first, as one link of each chain."""

    def __init__(self, middleware: Sequence[Any]) -> None:
        self._model, self._tool = (_hooks(middleware, name) for name in _HOOKS)

    def model(self, caller: Caller, call: ModelCall, next: NextModel) -> Awaitable[Reply]:
        return ModelInvocation(self._model, caller, call, next).reply() if self._model else next(caller, call)

    def tool(self, caller: Caller, use: ToolUse, next: NextTool) -> Awaitable[ToolResult]:
        return call_tool(self._tool, caller, use, next) if self._tool else next(caller, use)


class Stacks:
    """All the middleware of one config. A class that is named several times has one instance. Raises UsageError."""

    def __init__(self, common: Sequence[object], by_role: Mapping[str, Sequence[object]], folder: SearchPath) -> None:
        instances: dict[int, object] = {}

        def load(spec: object) -> object:
            if id(found := find_middleware(spec, folder)) not in instances:
                instances[id(found)] = _instance(found)
            return instances[id(found)]

        self._common = [load(spec) for spec in common]
        self._by_role = {role: [load(spec) for spec in specs] for role, specs in by_role.items()}
        self._stacks: dict[tuple[str, ...], Stack] = {}

    def for_roles(self, roles: Iterable[str]) -> Stack:
        """That of an agent, given its role and those above it, from the top. Each middleware is in it once."""
        if (key := tuple(dict.fromkeys(role for role in roles if role in self._by_role))) not in self._stacks:
            listed = chain(self._common, *(self._by_role[role] for role in key))
            self._stacks[key] = Stack(list({id(each): each for each in listed}.values()))
        return self._stacks[key]


def find_middleware(spec: object, folder: SearchPath) -> object:
    """The object or class that `spec` is or names. Raises UsageError if it is no middleware."""
    found = import_object(spec, folder) if isinstance(spec, str) else spec
    if not (hooks := [name for name in _HOOKS if _overrides(found, name)]):
        remedy = "give it `async def model(self, ctx, request, next)`, `async def tool(self, ctx, call, next)` or both"
        raise UsageError("bad_middleware", f"{_name(found)} is no middleware; {remedy}")
    for name in hooks:
        function = getattr(found, name)
        is_unbound = inspect.isclass(found) and inspect.isfunction(inspect.getattr_static(found, name))
        if not (inspect.iscoroutinefunction(function) and _takes(function, 3 + is_unbound)):
            form = f"async def {name}(self, ctx, {_HOOKS[name]}, next)"
            raise UsageError("bad_middleware", f"{_name(found)}.{name} must be `{form}`")
    if inspect.isclass(found) and not _takes(found, 0):
        raise UsageError("bad_middleware", f"{_name(found)} takes arguments; make an instance, and give or name that")
    return found


def _instance(found: object) -> object:
    try:
        instance = found() if inspect.isclass(found) else found
    except Exception as error:
        raise UsageError("bad_middleware", f"making {_name(found)} failed with {explain(error)}") from error
    return find_middleware(instance, None)  # it may hide a method behind an attribute, such as `model`


def _hooks(middleware: Sequence[Any], name: str) -> list[Hook]:
    return [
        Hook(f"{_name(each)}.{name}", getattr(each, name), getattr(each, "streams", False) is True)
        for each in middleware
        if _overrides(each, name)
    ]


def _overrides(middleware: object, name: str) -> bool:
    function = getattr(middleware, name, None)
    return function is not None and getattr(function, "__func__", function) is not getattr(Middleware, name)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _name(middleware: object) -> str:
    return getattr(middleware, "__name__", type(middleware).__name__)
