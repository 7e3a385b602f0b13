"""A call as it travels to a worker process."""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from runtime.tools._isolated import attribute, function_of, itself
from runtime.tools._tool import Tool


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by name what the worker can import, and by value the rest: closures, and the functions of a script."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Tool):
            return itself, (value.function,)
        if isinstance(value, FunctionType) and value.__module__ != "__main__":
            with suppress(AttributeError, KeyError):
                # After `@tool`, its name in its module belongs to the Tool.
                named = attribute(sys.modules[value.__module__], value.__qualname__)
                if isinstance(named, Tool) and named.function is value:
                    return function_of, (value.__module__, value.__qualname__)
        return super().reducer_override(value)


def pickled(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
