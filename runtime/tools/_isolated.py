"""The program of a worker process: load a call, wait for the word to begin, run it, answer."""

from __future__ import annotations

import asyncio
import importlib
import os
import pickle
import struct
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from runtime.tools._importing import folder_package
from runtime.tools._invoke import finish, invoke
from runtime.tools._result import ToolResult, explain

HEADER = struct.Struct("!Q")
GO = "go"


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data


def itself(value: object) -> object:
    return value


def attribute(module: object, qualified_name: str) -> Any:
    return reduce(getattr, qualified_name.split("."), module)


def function_of(module: str, qualified_name: str) -> Any:
    return attribute(importlib.import_module(module), qualified_name).function


class _Channel:
    """Takes stdin and stdout for itself, so that a tool's `print` or `input` cannot garble the messages."""

    def __init__(self) -> None:
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def receive(self) -> Any:
        if not (header := self._requests.read(HEADER.size)):
            sys.exit()
        return pickle.loads(self._requests.read(*HEADER.unpack(header)))

    def send(self, message: object) -> None:
        self._replies.write(frame(message))
        self._replies.flush()


def serve() -> None:
    channel = _Channel()
    with asyncio.Runner() as runner:  # one loop for all calls, since a module's clients are tied to theirs
        request = channel.receive()
        while True:
            try:
                function = _load(*request)
            except BaseException as error:
                return channel.send(explain(error))
            channel.send(None)
            if (request := channel.receive()) != GO:
                continue  # that call was withdrawn, and this is the next
            outcome = invoke(function)
            result = outcome if isinstance(outcome, ToolResult) else runner.run(finish(outcome))
            channel.send((result.text, result.is_error))
            request = channel.receive()


def _load(import_path: list[str], folders: list[str], job: bytes) -> Callable[[], object]:
    sys.path += [entry for entry in import_path if entry not in sys.path]
    importlib.invalidate_caches()
    for folder in folders:
        folder_package(folder)
    function: Callable[[], object] = pickle.loads(job)
    return function
