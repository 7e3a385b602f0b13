"""A program in a process group of its own, which cannot outlive this process.

The group's leader is a guard: a shell that reads a pipe whose other end only we hold. However we die, the kernel
closes that end, and the guard kills the group. The guard starts first, so the program is never unguarded, and is
reaped last, so the group's id cannot pass to a stranger while we may still signal it.
"""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import IO

_GUARD = ("/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2 TSTP TTIN TTOU; echo; read _; kill -s KILL 0")
_STDERR_LINES = 20
_STDERR_LINE_BYTES = 2000
_LAST_WORDS_SECONDS = 0.25

# A forked copy of this process would hide the end of a guard's or a program's input, so it closes those at birth.
_lifelines: set[IO[bytes]] = set()


def _close_lifelines() -> None:
    while _lifelines:
        _lifelines.pop().close()


os.register_at_fork(after_in_child=_close_lifelines)


@dataclass(frozen=True, slots=True)
class Command:
    """A program and its arguments, which no shell interprets. `env` replaces the environment if given.

    With `pipes`, its stdin and stdout are streams; without, both are the null device. `read_limit` bounds a line
    of its stdout, in bytes.
    """

    argv: Sequence[str | os.PathLike[str]]
    env: Mapping[str, str] | None = field(default=None, repr=False)
    cwd: str | os.PathLike[str] | None = None
    pipes: bool = False
    read_limit: int = 2**20

    def __post_init__(self) -> None:
        if isinstance(self.argv, str) or not self.argv:
            raise ValueError(f"argv must list a program and its arguments, such as ['sleep', '1'], not {self.argv!r}")

    @property
    def program(self) -> str:
        return os.fspath(self.argv[0])


class ProcessExited(Exception):
    """A program ended. `status` is its exit status, or minus the signal that killed it; `stderr` is its last lines."""

    def __init__(self, program: str, status: int, stderr: Sequence[str]) -> None:
        super().__init__(program, status, stderr)
        self.program = program
        self.status = status
        self.stderr = tuple(stderr)

    def __str__(self) -> str:
        how = f"exited with status {self.status}" if self.status >= 0 else f"was killed by {_name(-self.status)}"
        return f"{self.program} {how}" + (f": {' | '.join(self.stderr)}" if self.stderr else "")


def _name(signal_number: int) -> str:
    try:
        return signal.Signals(signal_number).name
    except ValueError:
        return f"signal {signal_number}"


class _StderrTail(asyncio.Protocol):
    """Drains stderr, so that the program never blocks on it, and keeps a bounded tail."""

    def __init__(self, on_line: Callable[[str], None] | None) -> None:
        self.lines: deque[str] = deque(maxlen=_STDERR_LINES)
        self.closed = asyncio.Event()
        self._on_line = on_line
        self._unfinished = b""

    def data_received(self, data: bytes) -> None:
        *lines, self._unfinished = (line[:_STDERR_LINE_BYTES] for line in (self._unfinished + data).split(b"\n"))
        for line in lines:
            self._keep(line)

    def connection_lost(self, exc: Exception | None) -> None:
        self._keep(self._unfinished)
        self.closed.set()

    def _keep(self, raw: bytes) -> None:
        if line := "".join(c if c.isprintable() else " " for c in raw.decode(errors="replace")).strip():
            self.lines.append(line)
            if self._on_line:
                self._on_line(line)


class _Child:
    """A Popen that can be awaited. asyncio's own subprocesses cannot join a process group under uvloop."""

    def __init__(self, popen: subprocess.Popen[bytes]) -> None:
        self.popen = popen
        self._reaped = asyncio.Event()
        self._reaper: threading.Thread | None = None

    async def wait(self) -> int:
        if self._reaper is None:
            loop = asyncio.get_running_loop()
            self._reaper = threading.Thread(target=self._reap, args=(loop,), name=f"reap-{self.popen.pid}", daemon=True)
            self._reaper.start()
        await self._reaped.wait()
        self._reaper.join()
        return self.popen.returncode

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self.popen.wait()
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(self._reaped.set)


class ProcessGroup:
    """A running program, with all that it has started. Made by `open_process`."""

    def __init__(self, command: Command, group: int, child: _Child, stderr: _StderrTail) -> None:
        self.command = command
        self.pid = child.popen.pid
        self._group: int | None = group
        self._child = child
        self._stderr = stderr
        self._pipes: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    @property
    def stdin(self) -> asyncio.StreamWriter:
        return self._piped()[1]

    @property
    def stdout(self) -> asyncio.StreamReader:
        return self._piped()[0]

    @property
    def stderr(self) -> tuple[str, ...]:
        """The last lines of its stderr."""
        return tuple(self._stderr.lines)

    def send_signal(self, number: int) -> None:
        """Signal every process in the group. Does nothing once the group has ended."""
        if self._group is not None:
            _signal_group(self._group, number)

    async def wait(self) -> ProcessExited:
        """Wait for the program to end, end the rest of its group, and return (not raise) how it ended."""
        status = await self._child.wait()
        self._kill()
        with suppress(TimeoutError):  # A process that has left the group may hold stderr open for ever.
            async with asyncio.timeout(_LAST_WORDS_SECONDS):
                await self._stderr.closed.wait()
        return ProcessExited(self.command.program, status, self.stderr)

    def _piped(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._pipes is None:
            raise RuntimeError(f"{self.command.program} has no stdin or stdout; give its Command pipes=True")
        return self._pipes

    def _kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._group = None
        self._child.popen.kill()  # It may have left the group.


@asynccontextmanager
async def open_process(
    command: Command, *, on_stderr: Callable[[str], None] | None = None
) -> AsyncIterator[ProcessGroup]:
    """Run `command` for the length of the block, then kill its group. Raises OSError if it cannot start.

    `on_stderr` is called with each line of its stderr.
    """
    if not isinstance(command, Command):
        raise TypeError(f"a program is a Command, such as Command(['sleep', '1']), not a {type(command).__name__}")
    async with AsyncExitStack() as stack:
        group = await _start_guard(stack)
        stdio = subprocess.PIPE if command.pipes else subprocess.DEVNULL
        popen = subprocess.Popen(
            command.argv,
            env=command.env,
            cwd=command.cwd,
            stdin=stdio,
            stdout=stdio,
            stderr=subprocess.PIPE,
            bufsize=0,
            process_group=group,
        )
        if popen.stdin:
            _lifelines.add(popen.stdin)
            stack.callback(_lifelines.discard, popen.stdin)
        child, stderr = _Child(popen), _StderrTail(on_stderr)
        process = ProcessGroup(command, group, child, stderr)
        stack.push_async_callback(child.wait)
        stack.callback(process._kill)
        # A pipe that a transport has taken is that transport's alone to close: uvloop aborts otherwise.
        untaken = [pipe for pipe in (popen.stdin, popen.stdout, popen.stderr) if pipe]
        stack.callback(lambda: [pipe.close() for pipe in untaken])
        await _read(stack, untaken.pop(), stderr)
        if command.pipes:
            stdout = await _reader(stack, untaken.pop(), command.read_limit)
            process._pipes = stdout, await _writer(stack, untaken.pop())
        yield process


async def _start_guard(stack: AsyncExitStack) -> int:
    guard = subprocess.Popen(
        _GUARD, env={}, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
    )
    assert guard.stdin
    assert guard.stdout
    _lifelines.add(guard.stdin)
    stack.push_async_callback(_Child(guard).wait)
    stack.callback(guard.stdin.close)
    stack.callback(_lifelines.discard, guard.stdin)
    stack.callback(_signal_group, guard.pid, signal.SIGKILL)
    deaf_to_signals = await _reader(stack, guard.stdout, limit=1)
    await deaf_to_signals.read(1)
    return guard.pid


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
        os.killpg(group, number)


async def _read(stack: AsyncExitStack, pipe: IO[bytes], protocol: asyncio.Protocol) -> None:
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    stack.callback(transport.close)


async def _reader(stack: AsyncExitStack, pipe: IO[bytes], limit: int) -> asyncio.StreamReader:
    reader = asyncio.StreamReader(limit)
    await _read(stack, pipe, asyncio.StreamReaderProtocol(reader))
    return reader


async def _writer(stack: AsyncExitStack, pipe: IO[bytes]) -> asyncio.StreamWriter:
    loop = asyncio.get_running_loop()
    protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
    transport, _ = await loop.connect_write_pipe(lambda: protocol, pipe)

    @stack.callback
    def discard_unwritten() -> None:
        if not transport.is_closing() or transport.get_write_buffer_size():
            transport.abort()

    return asyncio.StreamWriter(transport, protocol, None, loop)
