"""Files that a session's agents share. They are values in the journal: a path never touches the disk."""

from __future__ import annotations

import json
from typing import Annotated

from pydantic import StringConstraints

from runtime._settings import suggest
from runtime.agents._context import AgentToolContext
from runtime.tools import Tool, ToolResult, tool

_PREFIX = "file/"
_MAX_FILES = 1000

_Path = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


@tool(idempotent=True, timeout=None, serial=True)
async def write_file(context: AgentToolContext, path: _Path, content: str) -> str | ToolResult:
    """Create or replace a file that the other agents of this session can read."""
    store, most = context.caller.run.store, context.caller.limits.file_chars_per_session
    others = [len(json.loads(value)) for name, value in store.named(_PREFIX).items() if name != path]
    if len(others) >= _MAX_FILES or sum(others) + len(content) > most:
        why = f"a session's files hold at most {most} characters in {_MAX_FILES} files; delete or shorten one"
        return ToolResult.not_run("write_file", why)
    await store.commit(store.put(_PREFIX + path, json.dumps(content)))
    return f"Wrote {len(content)} characters to {path}."


@tool(idempotent=True, timeout=None, serial=True)
async def read_file(context: AgentToolContext, path: _Path) -> str | ToolResult:
    """Read one of this session's shared files."""
    files = context.caller.run.store.named(_PREFIX)
    if path not in files:
        return ToolResult(f"There is no file {path!r}; {suggest(path, files)}", is_error=True)
    return str(json.loads(files[path]))


@tool(idempotent=True, timeout=None, serial=True)
async def list_files(context: AgentToolContext) -> dict[str, int]:
    """List this session's shared files, each with its length in characters."""
    return {path: len(json.loads(value)) for path, value in sorted(context.caller.run.store.named(_PREFIX).items())}


@tool(idempotent=True, timeout=None, serial=True)
async def delete_file(context: AgentToolContext, path: _Path) -> str:
    """Delete one of this session's shared files."""
    store = context.caller.run.store
    await store.commit(store.put(_PREFIX + path, None))
    return f"There is now no file {path}."


FILE_TOOLS: dict[str, Tool] = {each.name: each for each in (write_file, read_file, list_files, delete_file)}
