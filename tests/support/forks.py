"""Python programs that start in milliseconds, as forks of a process that has done their imports.

    with python("-m", "runtime", "serve", imports=WITH_OPENAI, cwd=folder) as process:
        process.kill()

Importing beamtree and an SDK takes two seconds of CPU, which is most of what a test's daemon ever uses. A fork is a
real child of this process, with its own streams, folder and environment, and it ends as any interpreter does. It shows
nothing about what is imported, or when: for that, give `imports=None`.
"""

from __future__ import annotations

import asyncio
import ctypes
import json
import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

Imports = tuple[str, ...]

_BEAMTREE: Imports = ("runtime._runtime", "runtime.cli", "runtime.daemon", "runtime.testing")
WITH_OPENAI: Imports = (*_BEAMTREE, "structlog", "aiohttp.web", "httpx2", "httpcore2", "openai")
WITH_BOTH_SDKS: Imports = (*WITH_OPENAI, "anthropic")

_ROOT = str(Path(__file__).parents[2])
_SERVE = f"import sys; sys.path.insert(0, {_ROOT!r}); from tests.support._fork_server import main; main()"
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "SSL_", "TZ")
_OPTIONS = {"cwd", "env", "pass_fds", "stdin", "stdout", "stderr", "text"}
_PR_SET_CHILD_SUBREAPER = 36


def python(*arguments: object, imports: Imports | None = WITH_OPENAI, **options: Any) -> subprocess.Popen[Any]:
    """As `Popen([sys.executable, *arguments], **options)`, which it is outside `forking` or with a rare option."""
    command = [sys.executable, *map(str, arguments)]
    is_plain = command[1] in ("-c", "-m") or not command[1].startswith("-")
    if _servers and imports is not None and is_plain and options.keys() <= _OPTIONS:
        server = _servers.get(imports, options.get("env") or os.environ)
        # A loop that waited for the imports might lose its runtimes' leases.
        if server.is_ready(wait=asyncio._get_running_loop() is None):
            return _Fork(command, server, **options)
    return subprocess.Popen(command, **options)


def run_python(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs `python` to its end, and captures its output as text."""
    with python(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            output = process.communicate()
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


@contextmanager
def forking() -> Iterator[None]:
    """For the test session, on Linux. Benchmarks stay outside, since they measure whole processes."""
    global _servers
    with _Servers() as servers:
        _servers = servers if sys.platform == "linux" else None
        try:
            yield
        finally:
            _servers = None


class _Server:
    """Our end of a `_fork_server`."""

    _one_at_a_time = threading.Lock()

    def __init__(self, imports: Imports, environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), *imports],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self._ready = False

    def is_ready(self, *, wait: bool) -> bool:
        """Whether it has done its imports."""
        with self._one_at_a_time, selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            if not self._ready and selector.select(None if wait else 0):
                self._ready = bool(self._receive())
            return self._ready

    def fork(self, request: dict[str, object], descriptors: dict[int, int]) -> int:
        """`descriptors` maps the fork's numbers to ours. Returns its process id."""
        message = json.dumps(request | {"numbers": list(descriptors)}).encode()
        with self._one_at_a_time, _adopting_orphans():
            socket.send_fds(self._socket, [message], list(descriptors.values()))
            return int(self._receive())

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()

    def _receive(self) -> bytes:
        if answer := self._socket.recv(64):
            return answer
        raise RuntimeError("the fork server has ended; its stderr says why")


class _Servers(ExitStack):
    """One for each set of imports and of the variables that are read before a program's first line."""

    def __init__(self) -> None:
        super().__init__()
        self._started: dict[object, _Server] = {}

    def get(self, imports: Imports, environment: Mapping[str, str]) -> _Server:
        fixed = {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}
        if (key := (imports, frozenset(fixed.items()))) not in self._started:
            self._started[key] = server = _Server(imports, fixed)
            self.callback(server.close)
        return self._started[key]


_servers: _Servers | None = None


class _Fork(subprocess.Popen):
    """Popen makes the pipes, and signals and waits for the process. Only its start is replaced."""

    def __init__(self, command: list[str], server: _Server, **options: Any) -> None:
        self._server = server
        super().__init__(command, **options)

    def _execute_child(self, command, _program, _preexec, _close, passed, cwd, env, _info, _flags, _shell, *rest):
        stdin, _, _, stdout, _, stderr = pipes = rest[:6]
        streams = {number: number if given == -1 else given for number, given in enumerate((stdin, stdout, stderr))}
        environment = {name: os.fspath(value) for name, value in (os.environ if env is None else env).items()}
        request = {"arguments": command[1:], "cwd": str(Path(cwd or ".").absolute()), "env": environment}
        self.pid = self._server.fork(request, streams | {each: each for each in passed})
        self._child_created = True
        self._close_pipe_fds(*pipes)


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """A fork's own parent ends at once, and that makes it our child."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
