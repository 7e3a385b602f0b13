"""The two small processes that stand between this one and a program, so that nothing of the program outlives us.

    this process
    └─ guard         a shell, which leads the program's process group
       └─ reaper     `_reaper`, in a group of its own
          └─ program

The reaper reads a socket whose other end only we hold. However we die, the kernel closes that end, and the reaper
kills the program and its descendants. They are two so that either may be killed. Some hosts, such as Ray, kill a dying
process's children, which leaves the reaper; and when the reaper ends, for whatever reason, the guard kills the group.
"""

from __future__ import annotations

import ast
import asyncio
import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from actors import _reaper
from actors._virtual import real_work

# A server that embeds Python, such as uWSGI, gives its own program as `sys.executable`.
_PYTHON = (
    shutil.which("python{}.{}".format(*sys.version_info), path=Path(sys.base_exec_prefix, "bin")) or sys.executable
)
_SCRIPT = f"trap '' {' '.join(_reaper.IGNORED)}; \"$@\"; kill -s KILL 0"
_GUARD = ("/bin/sh", "-c", _SCRIPT, "guard", _PYTHON, "-I", "-S", _reaper.__file__)

lifelines: set[Callable[[], None]] = set()
"""A forked copy of this process would hide the end of a reaper's or a program's input, so it calls these at birth."""


def _close_lifelines() -> None:
    while lifelines:
        lifelines.pop()()


os.register_at_fork(after_in_child=_close_lifelines)


class Guard:
    """Starts a program with `streams` as its stdin, stdout and stderr.

    A thread talks to the reaper and reaps the guard, so that neither a cancel nor a closed loop leaves a zombie.
    """

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None,
        cwd: str | os.PathLike[str] | None,
        streams: Sequence[int],
    ) -> None:
        # Not through the shell, which would change the environment and show the arguments once more.
        variables = {os.fsencode(k): os.fsencode(v) for k, v in (os.environ if env is None else env).items()}
        command = marshal.dumps(
            ([os.fsencode(each) for each in argv], variables, None if cwd is None else os.fsencode(cwd))
        )
        self._loop = asyncio.get_running_loop()
        self._start: Any = None
        self._status: int = -signal.SIGKILL  # if the reaper does not live to say
        self._started, self._ended = asyncio.Event(), asyncio.Event()
        self._signalled = False
        self._closing = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                for end in (self._socket, theirs):
                    end.setblocking(True)  # whatever the host's default timeout is
                socket.send_fds(self._socket, [b"\0"], streams)
                null = subprocess.DEVNULL
                self._guard = subprocess.Popen(_GUARD, stdin=theirs.fileno(), stdout=null, stderr=null, process_group=0)
            except BaseException:
                self._socket.close()
                raise
        lifelines.add(self._close)
        self._thread = threading.Thread(
            target=self._follow, args=(command,), name=f"reap-{self._guard.pid}", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            self._finish()
            raise OSError(str(error)) from None

    async def started(self) -> int:
        """The program's pid. Raises what kept it from starting."""
        with real_work():
            await self._started.wait()
        match self._start:
            case int(pid):
                return pid
            case (number, message, name):
                raise OSError(number, message, name and os.fsdecode(name))
            case str(message):
                raise ValueError(message)
        raise OSError(f"{_PYTHON} could not run {_reaper.__file__}, which every program is started by")

    async def wait(self) -> int:
        """The program's exit status, once its descendants have ended too."""
        with real_work() if self._signalled else nullcontext():  # one that is left alone may run for ever
            await self._ended.wait()
        self._thread.join()
        return self._status

    def send_signal(self, number: int) -> None:
        self._signalled = True
        if number == signal.SIGKILL:
            self.kill()
        else:
            with self._closing, suppress(OSError):
                self._socket.send(bytes([number]), socket.MSG_DONTWAIT)

    def kill(self) -> None:
        self._signalled = True
        with self._closing, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _follow(self, command: bytes) -> None:
        try:
            with suppress(OSError), self._socket.makefile("rb") as reports:
                self._socket.sendall(_reaper.SIZE.pack(len(command)) + command)
                self._start = ast.literal_eval(reports.readline().decode() or "None")
                self._announce(self._started)
                self._status = int(reports.readline() or self._status)
                reports.read()
        finally:
            self._finish()
            self._announce(self._started)
            self._announce(self._ended)

    def _finish(self) -> None:
        with self._closing:
            lifelines.discard(self._close)
            self._close()
        self._guard.wait()

    def _close(self) -> None:
        if (descriptor := self._socket.detach()) >= 0:  # `close` would wait for the thread, which a fork lacks
            os.close(descriptor)

    def _announce(self, event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(event.set)
