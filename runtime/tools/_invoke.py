"""Calls the user's function, wherever that happens, and turns every way it can end into a result."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn, TypeAlias

from actors.lowlevel import log
from runtime.tools._result import ToolResult, failure_of, result_of

Unfinished: TypeAlias = Awaitable[object] | AsyncIterator[object]

_MAX_ITEMS = 100_000
_FRAMES_LOGGED = 10


def invoke(function: Callable[[], object]) -> ToolResult | Unfinished:
    """What an async function returns, even from behind a plain wrapper, is left for `finish`."""
    try:
        with EndingForks():
            value = function()
            return value if inspect.isawaitable(value) or isinstance(value, AsyncIterator) else _result(value)
    except BaseException as error:  # SystemExit, as from argparse, must not end the worker
        return _failed(error)


async def finish(work: Unfinished) -> ToolResult:
    try:
        with EndingForks():
            value = await work if inspect.isawaitable(work) else work
            return _result(await _collect(value) if isinstance(value, AsyncIterator) else value)
    except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        return _failed(error)


class EndingForks:
    """A child that is forked in the block ends with it. It would otherwise carry on as a second worker or runtime."""

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if os.getpid() != self._pid:
            _end_fork(error)


def _end_fork(error: BaseException | None) -> NoReturn:
    """As the interpreter would, but without the exit handlers, which are the parent's."""
    code = error.code if isinstance(error, SystemExit) else error and "".join(traceback.format_exception(error))
    with suppress(BaseException):
        if not isinstance(code, int | None):
            sys.stderr.write(f"{code}\n")
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _failed(error: BaseException) -> ToolResult:
    """The model gets the message, and the log gets the place: the message may hold the user's data."""
    frames = traceback.walk_tb(error.__traceback__)
    stack = [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames]
    log(logging.INFO, "tool.raised", error=type(error).__name__, stack=stack[1:][-_FRAMES_LOGGED:])
    return failure_of(error)


def _result(value: object) -> ToolResult:
    return result_of(_bounded(list(islice(value, _MAX_ITEMS + 1))) if isinstance(value, Iterator) else value)


async def _collect(source: AsyncIterator[object]) -> list[object]:
    items = []
    async for item in source:
        items.append(item)
        if len(items) > _MAX_ITEMS:
            break
    return _bounded(items)


def _bounded(items: list[Any]) -> list[Any]:
    return items if len(items) <= _MAX_ITEMS else [*items[:_MAX_ITEMS], f"[cut after {_MAX_ITEMS:,} items]"]
