"""Tools for agents: plain functions and MCP servers, from a schema to a result that the model can read."""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports
from runtime.tools._context import DurableContext, ToolContext
from runtime.tools._endpoint import Endpoint
from runtime.tools._importing import SearchPath, import_object
from runtime.tools._result import ToolResult, explain, failure_of, result_of
from runtime.tools._tool import Tool, built_in_tool, tool

if TYPE_CHECKING:
    from runtime.tools._call import Call
    from runtime.tools._functions import (
        Annotations,
        PlainFunction,
        annotations_of,
        outcome_of,
        recording,
        step_function,
    )
    from runtime.tools._mcp.settings import McpSettings
    from runtime.tools._signature import InvalidArguments
    from runtime.tools._toolbox import Toolbox, plain
else:  # a worker process starts faster without them
    _LAZY = {
        "_call": "Call",
        "_functions": "Annotations PlainFunction annotations_of outcome_of recording step_function",
        "_mcp.settings": "McpSettings",
        "_signature": "InvalidArguments",
        "_toolbox": "Toolbox plain",
    }
    __getattr__ = lazy_exports(__name__, _LAZY)

__all__ = [
    "Annotations", "Call", "DurableContext", "Endpoint", "InvalidArguments", "McpSettings", "PlainFunction",
    "SearchPath", "Tool", "ToolContext", "ToolResult", "Toolbox", "annotations_of", "built_in_tool", "explain",
    "failure_of", "import_object", "outcome_of", "plain", "recording", "result_of", "step_function", "tool",
]  # fmt: skip
