"""Lists all that users may rely on. To pin new names:

python -m tests.compatibility.surface > tests/compatibility/public.txt
"""

import dataclasses
import dis
import enum
import importlib
import inspect
import itertools
import pkgutil
import re
import typing
from contextlib import redirect_stdout, suppress
from io import StringIO
from unittest.mock import Mock

from pydantic import BaseModel

from runtime.cli import main
from runtime.config import Config
from runtime.control import Operation, operations
from runtime.control._http._app import _probes, _routes
from runtime.events import EVENT_TYPES

MODULES = ["actors", "registry", "supervisors", "runtime", "runtime.model", "runtime.testing", "runtime.deploys"]
DOCUMENTED = {  # modules that export more, for the layers above them
    "runtime.subsumption": ["SubsumptionController", "SubsumptionLayer"],
    "runtime.config": ["Config", "ConfigError", "HttpSettings", "load_config"],
    "runtime.control": ["Client"],
    "runtime.control.operations": ["Trace"],
    "runtime.steps": ["Step", "Steps"],
    "runtime.providers": ["MessagesRefused"],
    "runtime.coordination": [
        "format_specialist_message",
        "aggregate_results",
        "resolve_conflicts",
        "detect_cross_consultation",
        "generate_unified_response",
    ],
}
RETURNED = {  # classes that users meet but do not import, so that only their members are kept
    "Registry.broadcast()": "registry._registry:Delivery",
    "Handled.message": "registry._inspection:MessageInfo",
    "count_children()": "supervisors._base:ChildCounts",
    "which_children()[]": "supervisors._base:ChildInfo",
    "Runtime.actor()": "runtime.durable_actors:DurableVia",
    "Runtime.events()": "runtime.events:Subscription",
    "Runtime.runs()": "runtime._run:RunPage",
    "Runtime.transcript()": "runtime.sessions:Transcript",
    "Run.report()": "runtime.sessions:Report",
    "ToolContext.endpoint": "runtime.tools:Endpoint",
    "PendingCall.tool": "runtime.tools:Tool",
}
INTERNAL = (  # what only our own layers use, and the manual does not mention
    "actors.Monitor.notify",
    "actors.ProcessGroup.clear_stderr",
    "actors.open_process(on_dropped=)",
    "registry.Registry.stack(only_cause=)",
    "supervisors.Backoff.after",
    "supervisors.Portal.ended",
    "supervisors.Portal.value",
    "runtime.Agent.context_class",
    "runtime.Agent.main",
    "runtime.Attachment.with_data",
    "runtime.model.Attachment.with_data",
    "runtime.model.ToolCall.written_by",
    "runtime.model.ToolCall.written_id",
    "runtime.PendingCall.written_by",
    "runtime.PendingCall.written_id",
    "runtime.Team.check",
    "runtime.Team.closer",
    "runtime.Team.models",
    "runtime.Team.to_json",
    "runtime.ToolResult.not_run",
    "runtime.ToolResult.outcome_unknown",
    *(f"PendingCall.tool.{each}" for each in ("check", "inside", "is_async", "signature", "timeout_is_set")),
    *(f"PendingCall.tool.{each}" for each in ("description", "parameters")),  # users read these from its `schema`
)
CONSTRUCTED = (  # besides models and dataclasses, whose fields are their parameters
    "runtime.Attachment",
    "runtime.Runtime",
    "runtime.ToolContext",
    "runtime.control.Client",
    "runtime.testing.ScriptedModel",
)


def parameters(name, function):
    yield name
    for position, each in enumerate(
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ):
        if each.kind is each.KEYWORD_ONLY:
            yield f"{name}({each.name}=)"
        elif each.kind <= each.POSITIONAL_OR_KEYWORD:
            yield f"{name}({position}: {each.name})"
        elif options := re.fullmatch(r"Unpack\[(\w+)]", str(each.annotation)):
            yield from (f"{name}({key}=)" for key in function.__globals__[options[1]].__annotations__)


def attributes(cls):
    """Those that the class itself defines, for itself or for its instances."""
    own = vars(cls)
    assigned = dis.get_instructions(own["__init__"]) if inspect.isfunction(own.get("__init__")) else ()
    on_self = (
        store.argval
        for load, store in itertools.pairwise(assigned)
        if store.opname == "STORE_ATTR" and "self" in str(load.argval)
    )
    names = {*own, *inspect.get_annotations(cls), *on_self} - {"model_config", "model_post_init"}
    return {name: own.get(name) for name in names if not name.startswith("_")}


def members(name, cls):
    yield name
    if issubclass(cls, BaseModel):
        yield from (f"{name}.{field}" for field in cls.model_fields)
    elif issubclass(cls, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in cls)
    elif dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    if name in CONSTRUCTED:
        yield from parameters(name, cls)
    for attribute, value in attributes(cls).items():
        if f"{name}.{attribute}" in INTERNAL:
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield from parameters(f"{name}.{attribute}", getattr(cls, attribute))
        elif not isinstance(value, enum.Enum):
            yield f"{name}.{attribute}"


def fields_within(annotation, prefix, outer=()):
    """The fields of the models and typed dicts that an annotation holds, at any depth."""
    if typing.get_origin(annotation):
        for each in typing.get_args(annotation):
            yield from fields_within(each, prefix, outer)
    elif inspect.isclass(annotation) and annotation not in outer and not is_exported(annotation):
        if issubclass(annotation, BaseModel):
            fields = {name: field.annotation for name, field in annotation.model_fields.items()}
        else:
            fields = typing.get_type_hints(annotation) if typing.is_typeddict(annotation) else {}
        for name, inner in fields.items():
            yield prefix + name
            yield from fields_within(inner, f"{prefix}{name}.", (*outer, annotation))


def is_exported(cls):
    modules = map(importlib.import_module, MODULES)
    return any(cls.__name__ in each.__all__ and getattr(each, cls.__name__) is cls for each in modules)


def returned():
    for name, path in RETURNED.items():
        yield from members(name, cls := pkgutil.resolve_name(path))
        yield from fields_within(cls, f"{name}.")


def python_names():
    exports = {name: importlib.import_module(name).__all__ for name in MODULES} | DOCUMENTED
    for module, names in exports.items():
        for name in names:
            value, full = getattr(importlib.import_module(module), name), f"{module}.{name}"
            if inspect.isclass(value):
                yield from members(full, value)
            else:
                yield from parameters(full, value) if inspect.isfunction(value) else [full]


def help_of(*command):
    with redirect_stdout(text := StringIO()), suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def commands():
    for command in re.findall(r"^    ([a-z][a-z-]+)\b", help_of(), re.M):
        yield f"beamtree {command}"
        yield from (
            f"beamtree {command} {flag}" for flag in re.findall(r"^  (?:-\w, )?(--[a-z-]+)", help_of(command), re.M)
        )


def config_keys(model=Config, prefix="config "):
    for name, field in model.model_fields.items():
        if not field.exclude and (model, name) != (Config, "path"):
            yield prefix + name
            table = ".*." if typing.get_origin(field.annotation) is dict else "."
            for inner in (field.annotation, *typing.get_args(field.annotation)):
                if inspect.isclass(inner) and issubclass(inner, BaseModel):
                    yield from config_keys(inner, prefix + name + table)


def routes():
    for route in _routes(Mock()) + _probes(Mock()):
        yield f"route {route.method} {route.path}"
    for operation in vars(operations).values():
        if inspect.isclass(operation) and issubclass(operation, Operation) and hasattr(operation, "name"):
            yield f"runtime.control.operations.{operation.__name__}"
            yield f"operation {operation.name}"
            yield from (f"operation {operation.name} {field.name}" for field in dataclasses.fields(operation))
            yield from fields_within(operation.__orig_bases__[0], f"answer {operation.name} ")


def surface():
    events = (f"event {each}" for each in EVENT_TYPES)
    return sorted({*python_names(), *returned(), *commands(), *config_keys(), *routes(), *events} - set(INTERNAL))


if __name__ == "__main__":
    print("\n".join(surface()))
