"""The program of a worker process: load a call, wait for the word to begin, run it, answer.

Requests are pickles. A reply is a header, plain text and any attachments, and the header repeats its request's random
id. It is no pickle, since the runtime must not run what a worker sends.
"""

from __future__ import annotations

import asyncio
import importlib
import json
import os
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import reduce
from io import BytesIO, FileIO
from typing import Any, NamedTuple

from runtime._attachment import Attachment
from runtime.tools._importing import folder_package
from runtime.tools._invoke import EndingForks, finish, invoke
from runtime.tools._result import ToolResult, explain
from runtime.tools._sources import SnapshotFinder, SourceSnapshot

ID_BYTES = 16
REPLY = struct.Struct("!??IQ")
"""After the id: whether it is an error, whether the worker is quiet, and the sizes of the text and attachments."""
_SIZE = struct.Struct("!Q")


class Imports(NamedTuple):
    """What a worker needs to import as the runtime did."""

    path: list[str]
    folders: list[str]
    snapshot: SourceSnapshot


def request(id: bytes, job: bytes | None = None, imports: Imports | None = None) -> bytes:
    """With a job, it asks the worker to load that. Without, it is the word to begin the one that is loaded."""
    data = pickle.dumps((id, job, imports))
    return _SIZE.pack(len(data)) + data


def _packed(attachment: Attachment) -> bytes:
    """A line of JSON, and then the bytes."""
    return f"{json.dumps([attachment.size, attachment.media_type, attachment.name])}\n".encode() + attachment.data


def attachments_in(packed: bytes) -> tuple[Attachment, ...]:
    stream, attachments = BytesIO(packed), []
    while line := stream.readline():
        size, media_type, name = json.loads(line)
        attachments.append(Attachment(stream.read(size), media_type, name))
    return tuple(attachments)


def itself(value: object) -> object:
    return value


def attribute(module: object, qualified_name: str) -> Any:
    return reduce(getattr, qualified_name.split("."), module)


def function_of(module: str, qualified_name: str) -> Any:
    return attribute(importlib.import_module(module), qualified_name).function


class _Channel:
    """Takes stdin and stdout for itself, so that no `print`, `input` or fork of a tool's can reach the messages."""

    def __init__(self) -> None:
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._descriptors = [self._requests.fileno(), self._replies.fileno()]
        os.register_at_fork(after_in_child=self._disconnect)

    def receive(self) -> tuple[bytes, bytes | None, Imports | None]:
        if not (header := self._requests.read(_SIZE.size)):
            sys.exit()
        message: tuple[bytes, bytes | None, Imports | None] = pickle.loads(self._requests.read(*_SIZE.unpack(header)))
        return message

    def reply(self, id: bytes, result: ToolResult, quiet: bool = False) -> None:
        text, attached = result.text.encode(), b"".join(_packed(each) for each in result.attachments if each.is_loaded)
        self._replies.write(id + REPLY.pack(result.is_error, quiet, len(text), len(attached)) + text + attached)
        self._replies.flush()

    def _disconnect(self) -> None:
        null = os.open(os.devnull, os.O_RDWR)
        while self._descriptors:  # once: a fork's own fork may have other uses for the numbers
            os.dup2(null, self._descriptors.pop(), inheritable=False)
        os.close(null)


def serve() -> None:
    channel, finder = _Channel(), SnapshotFinder()
    with asyncio.Runner() as runner:  # one loop for all calls, since a module's clients are tied to theirs
        while True:
            id, job, imports = channel.receive()
            if job is not None:
                try:
                    with EndingForks():
                        function = _load(job, imports, finder)
                except BaseException as error:
                    return channel.reply(id, ToolResult(explain(error), is_error=True))
                channel.reply(id, ToolResult(""))
            else:
                channel.reply(id, _run(function, runner), _is_quiet(runner.get_loop()))


def _load(job: bytes, imports: Imports | None, finder: SnapshotFinder) -> Callable[[], object]:
    if imports:
        sys.path += [entry for entry in imports.path if entry not in sys.path]
        finder.snapshot = imports.snapshot
        importlib.invalidate_caches()
        for folder in imports.folders:
            folder_package(folder)
    function: Callable[[], object] = pickle.loads(job)
    return function


def _run(function: Callable[[], object], runner: asyncio.Runner) -> ToolResult:
    variables = copy_context()  # what one call sets, the next must not find
    outcome = variables.run(invoke, function)
    result = outcome if isinstance(outcome, ToolResult) else runner.run(finish(outcome), context=variables)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # a tool may have replaced it, with one that buffers
            stream.flush()
    return result


def _is_quiet(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the calls so far have left no thread, task, timer or process that could print during a later one."""
    if threading.active_count() > 1 or asyncio.all_tasks(loop) or sys.platform != "linux":
        return False
    callbacks = (each for queue in ("_ready", "_scheduled") for each in getattr(loop, queue, ()))  # no public view
    if not all(each.cancelled() for each in callbacks):
        return False
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return False
    try:  # our parent adopts the descendants whose own have ended
        with FileIO(f"/proc/{os.getppid()}/task/{os.getppid()}/children") as children:
            return len(children.read(64).split()) == 1
    except OSError:
        return False
