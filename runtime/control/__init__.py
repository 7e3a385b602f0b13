"""The control API: what an operator can ask of a runtime (`operations`), and the ways to ask it.

Importing this package loads only the standard library, so that `dump` starts fast. The rest loads when it is named.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports
from runtime.control import answers, operations
from runtime.control._client import Client, CommandClient
from runtime.control.operations import Operation, Operations

__all__ = [
    "Client",
    "CommandClient",
    "LocalOperations",
    "OfflineOperations",
    "Operation",
    "Operations",
    "answers",
    "check_amounts",
    "control_spec",
    "exporting_spans",
    "frames_of",
    "operations",
    "through_queue",
    "top_of",
    "tracing",
    "unknown_actor",
    "users_line",
]

_EXPORTS = {
    "_actor": "control_spec",
    "_arguments": "check_amounts unknown_actor",
    "_frames": "frames_of users_line",
    "_local": "LocalOperations",
    "_offline": "OfflineOperations",
    "_top": "top_of",
    "_tracing": "exporting_spans tracing",
    "_why": "through_queue",
}

if TYPE_CHECKING:
    from runtime.control._actor import control_spec
    from runtime.control._arguments import check_amounts, unknown_actor
    from runtime.control._frames import frames_of, users_line
    from runtime.control._local import LocalOperations
    from runtime.control._offline import OfflineOperations
    from runtime.control._top import top_of
    from runtime.control._tracing import exporting_spans, tracing
    from runtime.control._why import through_queue
else:
    __getattr__ = lazy_exports(__name__, _EXPORTS)
