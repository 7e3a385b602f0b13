"""Tools for agents: plain functions and MCP servers, from a schema to a result that the model can read."""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports
from runtime.tools._context import ToolContext
from runtime.tools._importing import SearchPath, import_object
from runtime.tools._result import ToolResult
from runtime.tools._tool import Tool, tool

if TYPE_CHECKING:
    from runtime.tools._mcp.settings import McpSettings
    from runtime.tools._toolbox import Toolbox
else:  # a worker process needs neither, and starts faster without
    __getattr__ = lazy_exports(__name__, {"_mcp.settings": "McpSettings", "_toolbox": "Toolbox"})

__all__ = ["McpSettings", "SearchPath", "Tool", "ToolContext", "ToolResult", "Toolbox", "import_object", "tool"]
