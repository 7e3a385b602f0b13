"""A function's parameters as the model sees them: a JSON schema, and the way from JSON text to a call."""

from __future__ import annotations

import copy
import functools
import inspect
import json
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails

from runtime._near_misses import Misnamed, misnamed_keys
from runtime.errors import UsageError
from runtime.tools._context import DurableContext, ToolContext
from runtime.tools._overencoded import decode_strings
from runtime.tools._result import explain
from runtime.tools._schema import portable_schema

MAX_ARGUMENT_CHARS = 4_000_000
_MAX_DECODINGS = 4  # strings within strings
_MAX_PROBLEMS = 10
_MAX_PROBLEM_CHARS = 300


class InvalidArguments(Exception):
    """Arguments that do not fit a tool's parameters. The message tells the model what to correct."""


class Signature:
    """A function's parameters. Their model and schema are made when first needed, and that may raise UsageError."""

    _is_remote = False

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        self.description, self._described = _read_docstring(function)
        self.is_async = is_async(function)
        parameters = list(_open_parameters(function, name))
        self._parameters = [p for p in parameters if p.kind is not Parameter.VAR_KEYWORD]
        self._injected = {p.name for p in self._parameters if is_context(p.annotation)}
        self.is_durable = any(is_context(p.annotation, DurableContext) for p in self._parameters)
        self._reserved = {*self._injected, *_bound_keywords(function)}
        self._takes_extras = len(parameters) > len(self._parameters)

    @functools.cached_property
    def _arguments(self) -> tuple[type[BaseModel], dict[str, Any]]:
        fields = [p for p in self._parameters if p.name not in self._injected]
        try:
            return _model_and_schema(fields, self._described, self._takes_extras)
        except Exception as error:
            raise UsageError("bad_tool", f"tool {self._name!r}: {_blame(fields, error)}") from error

    @property
    def schema(self) -> dict[str, Any]:
        return self._arguments[1]

    def for_remote(self, schema: dict[str, Any]) -> Signature:
        """A copy for a tool whose server validates the arguments: its schema serves only to mend their encoding."""
        remote = copy.copy(self)
        remote._arguments, remote._is_remote = (self._arguments[0], schema), True
        return remote

    def validate(self, arguments: str) -> BaseModel:
        if len(arguments) > MAX_ARGUMENT_CHARS:
            raise InvalidArguments(f"they are {len(arguments):,} characters long; the limit is {MAX_ARGUMENT_CHARS:,}")
        text = arguments.strip()
        try:
            values = self._parse("{}" if text in ("", "null") else text)
        except ValidationError as error:
            raise InvalidArguments(self._problems(error)) from None
        except Exception as error:  # raised by a validator of the user's
            raise InvalidArguments(explain(error)) from None
        if reserved := self._reserved.intersection(values.model_extra or ()):
            raise InvalidArguments(f"{', '.join(sorted(reserved))}: no such parameter")
        if fault := next((each for each in _misnamed(values, text) if each.is_misspelling), None):
            raise InvalidArguments(fault.message[:_MAX_PROBLEM_CHARS])
        return values

    def validate_strictly(self, arguments: str) -> None:
        """As `validate`, and against a remote tool's schema too, so that a person hears of a slip in time."""
        values = self.validate(arguments)
        if not self._is_remote:
            return
        from jsonschema import Draft202012Validator, exceptions  # type: ignore[import-untyped]
        from referencing import Registry

        validator = Draft202012Validator(self.schema, registry=Registry())  # which fetches no `$ref`
        try:
            error = exceptions.best_match(validator.iter_errors(values.model_extra))
        except Exception:  # a fault of the schema, such as a pattern that is not Python's
            return
        if error:
            raise InvalidArguments(f"{error.json_path}: {error.message}".removeprefix("$.")[:_MAX_PROBLEM_CHARS])

    def values_of(self, arguments: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The values of only those parameters, from JSON data or their defaults. Raises InvalidArguments."""
        part = copy.copy(self)
        part._parameters = [p for p in self._parameters if p.name in names and p.name not in self._injected]
        part._arguments = _model_and_schema(part._parameters, {}, self._takes_extras)[0], self.schema
        return part.named_values(json.dumps(arguments))

    def named_values(self, arguments: str) -> dict[str, Any]:
        """What the function would get, by name. Raises InvalidArguments."""
        values = self.validate(arguments)
        own = {p.name: _value_of(p, values) for p in self._parameters if p.name not in self._injected}
        return own | (values.model_extra or {})

    def doubt(self, arguments: str) -> str | None:
        """For valid arguments: an unknown key that may be meant for one that is missing, though it looks unlike it."""
        with suppress(InvalidArguments):
            if arguments.count("{") > 1 and (fault := next(_misnamed(self.validate(arguments), arguments), None)):
                return fault.message[:_MAX_PROBLEM_CHARS]
        return None

    def takes(self, context: type[ToolContext]) -> bool:
        return any(is_context(each.annotation, context) for each in self._parameters)

    def bind(self, function: Callable[..., Any], arguments: str, context: ToolContext) -> functools.partial[Any]:
        """The call that `arguments` ask for, not yet made."""
        values = self.validate(arguments)
        positional, keywords = [], dict(values.model_extra or {})
        for parameter in self._parameters:
            value = context if parameter.name in self._injected else _value_of(parameter, values)
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value
        return functools.partial(function, *positional, **keywords)

    def _parse(self, text: str, decodings: int = _MAX_DECODINGS) -> BaseModel:
        """Only strings that validation refuses are decoded, since a validator may take more than its schema says."""
        if self._is_remote and decodings and (mended := decode_strings(text, self.schema)) != text:
            return self._parse(mended, decodings - 1)
        model, _ = self._arguments
        try:
            return model.model_validate_json(text)  # pydantic's parser refuses more than 200 levels of nesting
        except ValidationError as error:
            problems = error.errors(include_url=False, include_context=False)
            refused = {(each["loc"][:1], each["input"]) for each in problems if isinstance(each["input"], str)}
            if not (decodings and refused) or (mended := decode_strings(text, self.schema, refused)) == text:
                raise
        return self._parse(mended, decodings - 1)

    def _problems(self, error: ValidationError) -> str:
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        shown = [self._problem(problem)[:_MAX_PROBLEM_CHARS] for problem in problems[:_MAX_PROBLEMS]]
        more = [f"and {len(problems) - len(shown)} more"] if len(problems) > len(shown) else []
        return "; ".join(shown + more)

    def _problem(self, problem: ErrorDetails) -> str:
        where, what = ".".join(map(str, problem["loc"])), problem["msg"]
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
            what = f"no such parameter (this tool takes {', '.join(self.schema['properties']) or 'none'})"
        return f"{where}: {what}" if where else what


def _value_of(parameter: Parameter, values: BaseModel) -> Any:
    if (field := _field_name(parameter)) in values.model_fields_set or isinstance(parameter.default, FieldInfo):
        return getattr(values, field)
    return parameter.default  # not pydantic's copy of it: a sentinel keeps its identity


def _misnamed(values: BaseModel, arguments: str) -> Iterator[Misnamed]:
    """Only nested objects can have such a key, since an unknown parameter is refused."""
    return misnamed_keys(values, json.loads(arguments)) if arguments.count("{") > 1 else iter(())


def underlying(function: Callable[..., Any]) -> Any:
    """The function or callable object inside any partials."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def definition(function: Callable[..., Any]) -> Any:
    """The `def` whose parameters these are."""
    inner = inspect.unwrap(underlying(function))
    if isinstance(inner, functools.partial):
        return definition(inner)
    return inner if inspect.isroutine(inner) or inspect.isclass(inner) else inspect.unwrap(type(inner).__call__)


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling it cannot block. A plain wrapper around an async function may, so it does not count."""
    inner = underlying(function)
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in (inner, type(inner).__call__))


def _bound_keywords(function: Callable[..., Any]) -> set[str]:
    """What a partial has fixed, such as a key, is neither shown to the model nor open to it."""
    return {*function.keywords, *_bound_keywords(function.func)} if isinstance(function, functools.partial) else set()


def _open_parameters(function: Callable[..., Any], name: str) -> Iterator[Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise UsageError("bad_tool", f"tool {name!r} has no signature to read; wrap it in a def") from error
    bound = _bound_keywords(function)
    module = sys.modules.get(getattr(definition(function), "__module__", ""))
    names = getattr(definition(function), "__globals__", vars(module) if module else {})
    for parameter in parameters:
        if parameter.name not in bound and parameter.kind is not Parameter.VAR_POSITIONAL:
            yield parameter.replace(annotation=_evaluate(parameter, names, name))


def _evaluate(parameter: Parameter, names: dict[str, Any], tool: str) -> Any:
    """One annotation at a time, so that a return type imported only for type checkers does no harm."""
    if parameter.annotation is Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    try:
        return get_type_hints(holder, names, include_extras=True)[parameter.name]
    except Exception as error:
        raise UsageError(
            "bad_tool",
            f"tool {tool!r}: the annotation of {parameter.name!r} cannot be read ({explain(error)}); "
            "define or import its type at the top level of the module, above the tool",
        ) from error


def is_context(annotation: Any, base: type[ToolContext] = ToolContext) -> bool:
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return any(is_context(each, base) for each in get_args(annotation))
    return isinstance(annotation, type) and get_origin(annotation) is None and issubclass(annotation, base)


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter, from a Google, NumPy, Sphinx or Epydoc docstring."""
    text = inspect.cleandoc(definition(function).__doc__ or underlying(function).__doc__ or "")
    with suppress(docstring_parser.ParseError):
        parsed = docstring_parser.parse(text)
        if parsed.params:
            returns = parsed.returns and parsed.returns.description
            parts = [(parsed.description or "").strip(), f"Returns: {returns}" if returns else ""]
            return "\n\n".join(filter(None, parts)), {p.arg_name: p.description for p in parsed.params if p.description}
    return text, {}


class _LeanSchema(GenerateJsonSchema):
    """Makes JSON schemas without titles, which only repeat the names and are paid for in every request."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _field_name(parameter: Parameter) -> str:
    """Parameters go by alias, since pydantic keeps names such as `json`, `model_config` and `_x` for itself."""
    return f"parameter {parameter.name}"


def _field(parameter: Parameter, description: str | None) -> tuple[Any, Any]:
    annotation = parameter.annotation
    notes = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    declared = [note for note in (*notes, parameter.default) if isinstance(note, FieldInfo)]
    descriptions = [*(info.description for info in declared), *(n for n in notes if isinstance(n, str)), description]
    field = Field(alias=parameter.name, description=next(filter(None, descriptions), None))
    return Annotated[annotation, field], ... if parameter.default is Parameter.empty else parameter.default


def _model_and_schema(
    parameters: list[Parameter], described: dict[str, str], takes_extras: bool
) -> tuple[type[BaseModel], dict[str, Any]]:
    fields: dict[str, Any] = {_field_name(p): _field(p, described.get(p.name)) for p in parameters}
    model = create_model("Arguments", __config__=ConfigDict(extra="allow" if takes_extras else "forbid"), **fields)
    schema = model.model_json_schema(schema_generator=_LeanSchema)
    del schema["title"]
    return model, portable_schema(schema)


def _blame(parameters: list[Parameter], error: Exception) -> str:
    for parameter in parameters:
        try:
            _model_and_schema([parameter], {}, takes_extras=False)
        except Exception as own:
            cause = explain(own).splitlines()[0].partition(". ")[0]
            return (
                f"parameter {parameter.name!r} cannot be given as JSON ({cause}); "
                "use a plain type or a pydantic model, or fix its value with functools.partial"
            )
    return explain(error).splitlines()[0]
