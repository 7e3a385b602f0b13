"""A program with its streams, which cannot outlive this process, and whose descendants cannot outlive it."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import IO

from actors._guard import Guard, lifelines
from actors._output import OnDropped, Output, OutputReader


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


class ProcessGroup:
    """A running program, with all that it has started. Made by `open_process`."""

    def __init__(self, command: Command, pid: int, guard: Guard, stderr: OutputReader) -> None:
        self.command = command
        self.pid = pid
        self._guard = guard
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
        return self._stderr.output.tail

    def clear_stderr(self) -> None:
        """Pass on all that it has written to stderr so far, and forget it. For a program that does job after job."""
        self._stderr.catch_up()
        self._stderr.output.clear()

    def send_signal(self, number: int) -> None:
        """Signal the program and every process in its group. Does nothing once it has ended."""
        self._guard.send_signal(number)

    async def wait(self) -> ProcessExited:
        """Wait for the program to end, end all that it has started, and return (not raise) how it ended."""
        status = await self._guard.wait()
        self._stderr.close()
        return ProcessExited(self.command.program, status, self.stderr)

    def _piped(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._pipes is None:
            raise RuntimeError(f"{self.command.program} has no stdin or stdout; give its Command pipes=True")
        return self._pipes


@asynccontextmanager
async def open_process(
    command: Command, *, on_stderr: Callable[[str], None] | None = None, on_dropped: OnDropped | None = None
) -> AsyncIterator[ProcessGroup]:
    """Run `command` for the length of the block, then kill it and its descendants. Raises OSError if it cannot start.

    `on_stderr` is called with each line of its stderr, and a program that writes faster has to wait. With `on_dropped`,
    the lines of a flood are skipped instead, and that is called with how many lines and bytes were.
    """
    if not isinstance(command, Command):
        raise TypeError(f"a program is a Command, such as Command(['sleep', '1']), not a {type(command).__name__}")
    async with AsyncExitStack() as stack:
        # A pipe that a transport has taken is that transport's alone to close: uvloop aborts otherwise.
        untaken: list[IO[bytes]] = []
        stack.callback(lambda: [pipe.close() for pipe in untaken])
        with ExitStack() as theirs:
            streams = [_stream(number, command.pipes or number == 2, untaken, theirs) for number in range(3)]
            if command.pipes:
                lifelines.add(close_stdin := untaken[0].close)
                stack.callback(lifelines.discard, close_stdin)
            stderr = OutputReader(untaken.pop(), Output(on_stderr, on_dropped))
            stack.callback(stderr.close)
            guard = Guard(command.argv, command.env, command.cwd, streams)
            stack.push_async_callback(guard.wait)
            stack.callback(guard.kill)
        process = ProcessGroup(command, await guard.started(), guard, stderr)
        if command.pipes:
            stdout = await _reader(stack, untaken.pop(), command.read_limit)
            process._pipes = stdout, await _writer(stack, untaken.pop())
        yield process


def _stream(number: int, piped: bool, ours: list[IO[bytes]], theirs: ExitStack) -> int:
    """The program's end of its stdin, stdout or stderr. Our end is added to `ours`."""
    if not piped:
        end = os.open(os.devnull, os.O_RDWR)
    elif number == 0:
        end, writable = os.pipe()
        ours.append(os.fdopen(writable, "wb", buffering=0))
    else:
        readable, end = os.pipe()
        ours.append(os.fdopen(readable, "rb", buffering=0))
    theirs.callback(os.close, end)
    return end


async def _reader(stack: AsyncExitStack, pipe: IO[bytes], limit: int) -> asyncio.StreamReader:
    reader = asyncio.StreamReader(limit)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    stack.callback(transport.close)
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
