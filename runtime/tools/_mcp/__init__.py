"""MCP servers as a source of tools. The SDK comes in only through `connection`, which is imported on first use."""
