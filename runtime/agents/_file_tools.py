"""The tools for the files that a session's agents share."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Annotated

from pydantic import Field, StringConstraints

from runtime._settings import suggest
from runtime.agents._context import AgentContext, AgentToolContext
from runtime.agents._file_use import FileRead, FileRefused, FileWritten
from runtime.agents._session_files import LISTING, MAX_FILES, MAX_PATH_CHARS, version_of
from runtime.errors import UsageError
from runtime.tools import Tool, ToolResult, built_in_tool

_Path = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_PATH_CHARS)]
_PATHS_IN_PROMPT = 50


@built_in_tool(idempotent=True, timeout=None, serial=True)
async def write_file(context: AgentToolContext, path: _Path, content: str) -> str | ToolResult:
    """Create a file that the other agents of this session can read, or replace one that you have read."""

    def write(path: str, text: str | None) -> tuple[str, str]:
        if text != content:
            _check_known(context.caller, path, text, unread_too=True)
        return content, f"Wrote {len(content)} characters to {path}."

    return await _change(context, path, write, whole=True)


@built_in_tool(idempotent=True, timeout=None, serial=True)
async def edit_file(
    context: AgentToolContext, path: _Path, old: Annotated[str, Field(min_length=1)], new: str
) -> str | ToolResult:
    """Replace one passage of a shared file, and leave the rest as it is.

    Args:
        old: The exact text to replace. It must occur just once.
    """

    def edit(path: str, text: str | None) -> tuple[str, str]:
        if text is None:
            raise _refusal(f"there is no file {path!r}; {suggest(path, context.caller.run.store.files.paths())}")
        if (start := text.find(old)) < 0:
            raise _refusal(f"`old` is not in {path}, which may have changed; read it, and copy the passage exactly")
        if text.find(old, start + 1) >= 0:
            raise _refusal(f"`old` is in {path} more than once; include more of the text around it")
        text = text.replace(old, new)
        return text, f"Edited {path}, which now has {len(text)} characters."

    return await _change(context, path, edit)


@built_in_tool(idempotent=True, timeout=None, serial=True)
async def append_file(context: AgentToolContext, path: _Path, content: str) -> str | ToolResult:
    """Add text to the end of a shared file, or create it. Several agents can do this at once.

    Args:
        content: It is added as it is, so end a line with a newline.
    """

    def append(path: str, text: str | None) -> tuple[str, str]:
        text = (text or "") + content
        return text, f"Added {len(content)} characters to {path}, which now has {len(text)}."

    return await _change(context, path, append)


@built_in_tool(idempotent=True, timeout=None, serial=True)
async def delete_file(context: AgentToolContext, path: _Path) -> str | ToolResult:
    """Delete one of this session's shared files."""

    def delete(path: str, text: str | None) -> tuple[None, str]:
        if text is not None:
            _check_known(context.caller, path, text, unread_too=False)
        return None, f"There is now no file {path}."

    return await _change(context, path, delete, whole=True)


@built_in_tool(idempotent=True, timeout=None, serial=True)
async def read_file(context: AgentToolContext, path: _Path) -> str | ToolResult:
    """Read one of this session's shared files."""
    files = context.caller.run.store.files
    text = files.text(path := files.find(path))
    missing = text is None and f"There is no file {path!r}; {suggest(path, files.paths())}"
    await context.caller.commit(FileRead(path=path, version=version_of(text)))
    return ToolResult(missing, is_error=True) if missing else text or ""


@built_in_tool(idempotent=True, timeout=None, serial=True)
async def list_files(context: AgentToolContext) -> dict[str, int]:
    """List this session's shared files, each with its length in characters."""
    files = context.caller.run.store.files
    sizes = files.sizes()
    await context.caller.commit(FileRead(path=LISTING, version=files.version(LISTING)))
    return sizes


FILE_TOOLS: dict[str, Tool] = {
    each.name: each for each in (write_file, read_file, list_files, delete_file, edit_file, append_file)
}


def given_files_prompt(agent: AgentContext) -> str:
    """Names the files that came with the run's task, for an agent that can read them."""
    if not (paths := agent.run.given_files) or not agent.process.can_read_files:
        return ""
    named = json.dumps(paths[:_PATHS_IN_PROMPT], ensure_ascii=False)
    more = ", and more that list_files shows" if len(paths) > _PATHS_IN_PROMPT else ""
    return f"These files came with the task, and read_file reads them: {named}{more}."


async def _change(
    context: AgentToolContext,
    spelling: str,
    change: Callable[[str, str | None], tuple[str | None, str]],
    *,
    whole: bool = False,
) -> str | ToolResult:
    """Give a file the text that `change` makes of its present one, atomically."""
    agent, store = context.caller, context.caller.run.store
    if (use := agent.history.files) and context.call_id in use.results:
        return use.results[context.call_id]
    files, most, path = store.files, agent.limits.file_chars_per_session, spelling
    async with files.changing:
        agent.check_alive()
        try:
            old = files.text(path := files.find(spelling))
            new, result = change(path, old)
            if new is not None and not files.has_room({path: new}, most):
                limits = f"at most {most} characters in {MAX_FILES} files"
                raise _refusal(f"a session's files hold {limits}; delete or shorten one")
        except UsageError as refusal:
            context.use.writes.append(FileRefused(path=path, why=refusal.message.partition(";")[0]))
            return ToolResult.not_run(context.use.call.name, refusal.message)
        before, after = version_of(old), version_of(new)
        known = whole or before in (None, agent.known_files().get(path))
        entry = FileWritten(call_id=context.call_id, result=result, path=path, before=before, after=after, known=known)
        await agent.commit(entry, store.put_file(path, new))
    return result


def _check_known(agent: AgentContext, path: str, text: str | None, *, unread_too: bool) -> None:
    known = agent.known_files()
    if known.get(path) == version_of(text) or not (path in known or unread_too):
        return
    if text is None:
        raise _refusal(f"{path} has been deleted since you last read it; to create it anew, call read_file first")
    why = "has changed since you last read it" if path in known else "exists, and you have not read it"
    remedy = "call read_file, wait for its result, and keep what others wrote; or use append_file or edit_file"
    raise _refusal(f"{path} {why}; {remedy}")


def _refusal(why: str) -> UsageError:
    return UsageError("refused", why)
