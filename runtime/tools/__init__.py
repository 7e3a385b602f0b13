"""Tools for agents: plain functions and MCP servers, from a schema to a result that the model can read."""

from runtime.tools._context import ToolContext
from runtime.tools._importing import SearchPath, import_object
from runtime.tools._mcp.settings import McpSettings
from runtime.tools._result import ToolResult
from runtime.tools._tool import Tool, tool
from runtime.tools._toolbox import Toolbox

__all__ = ["McpSettings", "SearchPath", "Tool", "ToolContext", "ToolResult", "Toolbox", "import_object", "tool"]
