"""The object that `[runtime] deps` names, from the runtime's start to its end."""

from __future__ import annotations

import inspect
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from runtime.errors import BeamtreeError
from runtime.tools import SearchPath, explain, import_object


async def open_deps(factory: str, search_path: SearchPath, stack: AsyncExitStack) -> object:
    """What the factory returns, or its async context manager gives. Raises BeamtreeError: "deps_failed"."""
    function = import_object(factory, search_path)
    try:
        made = function()
        if isinstance(made, AbstractAsyncContextManager):
            return await stack.enter_async_context(made)
        if inspect.isasyncgen(made) or inspect.isgenerator(made):
            raise TypeError("it is a generator; make it async, and decorate it with contextlib.asynccontextmanager")
        return await made if inspect.isawaitable(made) else made
    except Exception as error:
        raise BeamtreeError("deps_failed", f"runtime.deps: {factory} failed: {explain(error)}") from error
