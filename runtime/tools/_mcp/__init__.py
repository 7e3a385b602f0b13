"""MCP servers as a source of tools. Only `connection` imports the SDK, and it is itself imported on first use."""
