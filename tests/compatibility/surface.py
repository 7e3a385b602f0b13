"""Lists all that users may rely on. To pin new names:

python -m tests.compatibility.surface > tests/compatibility/public.txt
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import re
import typing
from contextlib import redirect_stdout, suppress
from io import StringIO

from pydantic import BaseModel

from runtime.cli import main
from runtime.config import Config
from runtime.control import Operation
from runtime.events import EVENT_TYPES

MODULES = ["actors", "registry", "supervisors", "runtime", "runtime.model", "runtime.testing", "runtime.deploys"]
DOCUMENTED = {  # modules that export more, for the layers above them
    "runtime.subsumption": ["SubsumptionController", "SubsumptionLayer"],
    "runtime.config": ["Config", "ConfigError", "HttpSettings", "load_config"],
    "runtime.control": ["Client"],
    "runtime.steps": ["Step", "Steps"],
    "runtime.coordination": [
        "format_specialist_message",
        "aggregate_results",
        "resolve_conflicts",
        "detect_cross_consultation",
        "generate_unified_response",
    ],
}
INTERNAL = (  # methods of public classes that only our own layers call, and that the manual does not mention
    "actors.Monitor.notify",
    "supervisors.Backoff.after",
    "runtime.Agent.main",
    "runtime.Attachment.with_data",
    "runtime.model.Attachment.with_data",
    "runtime.Team.check",
    "runtime.Team.closer",
    "runtime.Team.models",
    "runtime.Team.to_json",
    "runtime.ToolResult.not_run",
    "runtime.ToolResult.outcome_unknown",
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


def members(name, cls):
    yield name
    if issubclass(cls, BaseModel):
        yield from (f"{name}.{field}" for field in cls.model_fields)
    elif issubclass(cls, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in cls)
    elif dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    elif name == "runtime.Runtime":
        yield from parameters(name, cls)
    for attribute, value in vars(cls).items():
        if attribute.startswith("_") or f"{name}.{attribute}" in INTERNAL:
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod):
            yield from parameters(f"{name}.{attribute}", getattr(cls, attribute))
        elif isinstance(value, property | functools.cached_property):
            yield f"{name}.{attribute}"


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
    for operation in Operation.__subclasses__():
        if operation.__module__ == Operation.__module__:
            yield f"operation {operation.name}"
            yield from (f"operation {operation.name} {field.name}" for field in dataclasses.fields(operation))


def surface():
    return sorted({*python_names(), *commands(), *config_keys(), *routes(), *(f"event {each}" for each in EVENT_TYPES)})


if __name__ == "__main__":
    print("\n".join(surface()))
