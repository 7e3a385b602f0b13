"""The control API: what an operator can ask of a runtime (`operations`), and the ways to ask it.

Importing this package loads only the standard library, so that `dump` starts fast. The rest loads when it is named.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from runtime.control import answers, operations
from runtime.control._client import Client
from runtime.control.operations import Operation, Operations

__all__ = [
    "Client",
    "LocalOperations",
    "OfflineOperations",
    "Operation",
    "Operations",
    "answers",
    "control_spec",
    "exporting_spans",
    "operations",
    "tracing",
]

_LAZY = {
    "LocalOperations": "_local",
    "OfflineOperations": "_offline",
    "control_spec": "_actor",
    "exporting_spans": "_tracing",
    "tracing": "_tracing",
}

if TYPE_CHECKING:
    from runtime.control._actor import control_spec
    from runtime.control._local import LocalOperations
    from runtime.control._offline import OfflineOperations
    from runtime.control._tracing import exporting_spans, tracing
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
