"""The user's functions that code calls with Python's own arguments: a role's body, and a step."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints
from weakref import WeakKeyDictionary

from runtime._attachment import MAX_BYTES, Collected
from runtime._recorded import Codec, Raised, brief, codec_of
from runtime.errors import BeamtreeError, UsageError
from runtime.tools._context import DurableContext
from runtime.tools._result import ToolResult, explain
from runtime.tools._signature import definition, is_async, is_context
from runtime.tools._tool import DEFAULT_TIMEOUT, Tool, name_of

_RETURNED, _RAISED = "=", "!"
_NAMES_CONTEXT = re.compile(r"(runtime\.)?Context( \| None)?")


class Annotations:
    """A function's type hints. One that cannot be read is an error only if it is the result's, and that is needed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        inner = definition(function)
        self._name = name_of(function)
        self._names = dict[str, Any]()
        for name, cell in zip(_free_names(inner), getattr(inner, "__closure__", None) or (), strict=False):
            with suppress(ValueError):  # it is not yet bound
                self._names |= {name: cell.cell_contents} if isinstance(cell.cell_contents, type) else {}
        self._globals = getattr(inner, "__globals__", {})
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # as for many built-ins
            signature = inspect.Signature()
        self._result = function if inspect.isclass(function) else signature.return_annotation
        self.parameters = [each.replace(annotation=self._or_any(each)) for each in signature.parameters.values()]
        self.context = next((n for n, each in enumerate(self.parameters) if is_context(each.annotation)), None)
        self.is_durable = any(is_context(each.annotation, DurableContext) for each in self.parameters)
        self.is_async = is_async(function)

    @cached_property
    def result(self) -> tuple[Any, Codec]:
        try:
            return (type := self._read(self._result)), codec_of(type)
        except Exception as error:
            why = f"its return type cannot be stored as JSON ({explain(error).splitlines()[0].partition('. ')[0]})"
            remedy = "return plain data or a pydantic model, defined at the top level of its module"
            raise UsageError("bad_step", f"{self._name} was not run: {why}; {remedy}") from None

    def _or_any(self, parameter: Parameter) -> Any:
        with suppress(Exception):
            return self._read(parameter.annotation)
        if _NAMES_CONTEXT.fullmatch(str(parameter.annotation)):  # taken for a ToolContext, it would not be durable
            why = f"the annotation of {parameter.name!r} cannot be read; import Context at the top level of the module"
            raise UsageError("bad_role", f"{self._name}: {why}")
        return Any

    def _read(self, annotation: Any) -> Any:
        if annotation is Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return get_type_hints(holder, self._globals, self._names, include_extras=True)["it"]


def _free_names(function: Any) -> tuple[str, ...]:
    return function.__code__.co_freevars if inspect.isfunction(function) else ()


_of_functions: WeakKeyDictionary[Any, Annotations] = WeakKeyDictionary()
_of_methods: WeakKeyDictionary[Any, Annotations] = WeakKeyDictionary()


def annotations_of(function: Callable[..., Any]) -> Annotations:
    known, key = (_of_methods, function.__func__) if inspect.ismethod(function) else (_of_functions, function)
    if not inspect.isfunction(key):
        return Annotations(function)
    return known.get(key) or known.setdefault(key, Annotations(function))


@dataclass(frozen=True, slots=True)
class PlainFunction:
    """A step's function that is no `@tool`, with a tool's defaults. It needs no schema, so it takes any arguments."""

    name: str
    function: Callable[..., Any]
    is_async: bool
    timeout: float | None = DEFAULT_TIMEOUT
    isolate: None = None
    idempotent: bool = False
    approval: bool = False
    timeout_is_set: bool = False


def step_function(function: Callable[..., Any]) -> tuple[Tool | PlainFunction, Annotations]:
    """Under a partial or a decorator, a tool keeps its options."""
    if isinstance(function, Tool):
        return function, annotations_of(function.function)
    if not callable(function):
        remedy = "write ctx.step(pay, 7), not ctx.step(pay(7))"
        if inspect.iscoroutine(function):
            function.close()
        raise UsageError("bad_step", f"a step takes a function and its arguments, not {function!r:.80}; {remedy}")
    annotations = annotations_of(function)
    if inner := Tool.inside(function):
        return replace(inner, function=function), annotations
    return PlainFunction(name_of(function), function, annotations.is_async), annotations


def recording(function: Callable[[], object], name: str, type: Any) -> ToolResult | Awaitable[ToolResult]:
    """Call a step's function, in whichever thread or process. `outcome_of` reads the result."""
    try:
        value = function()
    except Exception as error:
        return _raised(error)
    return _recording_later(value, name, type) if inspect.isawaitable(value) else _returned(value, name, type)


async def _recording_later(work: Awaitable[object], name: str, type: Any) -> ToolResult:
    try:
        value = await work
    except Exception as error:
        return _raised(error)
    return _returned(value, name, type)


def outcome_of(result: ToolResult) -> str | Raised:
    """The JSON of what the function returned, or what it raised."""
    return result.text[1:] if result.text[0] == _RETURNED else Raised.model_validate_json(result.text[1:])


def _returned(value: object, name: str, type: Any) -> ToolResult:
    try:
        text = codec_of(type).encode(value, attachments := Collected())
        if attachments and sum(each.size for each in attachments) > MAX_BYTES:
            raise ValueError(f"its attachments have more than {MAX_BYTES:,} bytes")
        return ToolResult(_RETURNED + text, attachments=attachments)
    except Exception as error:
        remedy = "return plain data or a pydantic model that fits its annotation, and keep large data elsewhere"
        why = f"{name} ran, and will not run again, but its result cannot be stored ({brief(error)}); {remedy}"
        return _raised(BeamtreeError("unstorable_result", why))


def _raised(error: Exception) -> ToolResult:
    return ToolResult(_RAISED + Raised.of(error).model_dump_json())
