"""Tools for agents: plain functions and MCP servers, from a schema to a result that the model can read."""

from runtime.tools._context import ToolContext
from runtime.tools._importing import import_object
from runtime.tools._mcp.settings import McpSettings
from runtime.tools._result import ToolResult
from runtime.tools._tool import Tool, tool

__all__ = ["McpSettings", "Tool", "ToolContext", "ToolResult", "import_object", "tool"]
