"""What a program prints, as lines, at a bounded cost to the event loop however much there is."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable
from time import thread_time
from typing import IO, TypeAlias

OnDropped: TypeAlias = Callable[[int, int], None]
"""Hears how many lines were skipped, and how many bytes, which include the ends of overlong lines."""

_TAIL_LINES = 20
_LINE_BYTES = 2000
_BURST_LINES, _LINES_PER_SECOND = 1000, 100
_REPORT_SECONDS = 5.0
_SHARE_OF_LOOP = 0.1
_SHORTEST_REST = 0.005
_READ_BYTES, _READ_BYTES_LINE_BY_LINE = 2**16, 2**12
_MOST_IN_A_PIPE = 2**20


def rest_after(cpu_seconds: float) -> float:
    """How long a reader must pause after that much work, to keep to its share of the loop."""
    return cpu_seconds * (1 / _SHARE_OF_LOOP - 1)


class Output:
    """Cuts bytes into printable lines, and keeps the last of them.

    With `on_dropped`, `on_line` gets a burst of lines and then a steady rate. The rest are only counted, in bulk.
    """

    def __init__(self, on_line: Callable[[str], None] | None, on_dropped: OnDropped | None) -> None:
        self.line_by_line = bool(on_line and not on_dropped)
        self._on_line = on_line
        self._on_dropped = on_dropped
        self._loop = asyncio.get_running_loop()
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._unfinished = b""
        self._allowance, self._allowed_at = float(_BURST_LINES), self._loop.time()
        self._dropped_lines = self._dropped_bytes = 0
        self._report_due: asyncio.TimerHandle | None = None

    @property
    def tail(self) -> tuple[str, ...]:
        return tuple(filter(None, map(_printable, tuple(self._tail))))

    def feed(self, data: bytes) -> None:
        whole, newline, rest = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = rest[:_LINE_BYTES]
        self._drop(0, len(rest) - len(self._unfinished))
        if not newline:
            return
        last = whole.rstrip().rsplit(b"\n", 2 * _TAIL_LINES)[-2 * _TAIL_LINES :]
        self._tail += (line[:_LINE_BYTES] for line in last if line.strip())
        allowed = len(whole) + 1 if self.line_by_line else self._allowed() if self._on_line else 0
        lines = whole.split(b"\n", allowed)
        if len(lines) > allowed:
            excess = lines.pop()
            self._drop(excess.count(b"\n") + 1, len(excess) + 1)
        self._allowance -= len(lines)
        for line in lines:
            self._drop(0, len(line) - _LINE_BYTES)
            if self._on_line and (text := _printable(line[:_LINE_BYTES])):
                self._on_line(text)

    def flush(self) -> None:
        """End the line that is under way, and say now what was dropped."""
        if self._unfinished:
            self.feed(b"\n")
        self._report()

    def clear(self) -> None:
        """What follows is another job's, whose first lines are not lost to this one's flood."""
        self.flush()
        self._tail.clear()
        self._allowance = max(self._allowance, _LINES_PER_SECOND)

    def _allowed(self) -> int:
        then, self._allowed_at = self._allowed_at, self._loop.time()
        self._allowance = min(self._allowance + (self._allowed_at - then) * _LINES_PER_SECOND, _BURST_LINES)
        return int(self._allowance)

    def _drop(self, lines: int, size: int) -> None:
        if size > 0 and self._on_dropped:
            self._dropped_lines += lines
            self._dropped_bytes += size
            self._report_due = self._report_due or self._loop.call_later(_REPORT_SECONDS, self._report)

    def _report(self) -> None:
        if self._report_due and self._on_dropped:
            self._report_due.cancel()
            dropped = self._dropped_lines, self._dropped_bytes
            self._report_due, self._dropped_lines, self._dropped_bytes = None, 0, 0
            self._on_dropped(*dropped)


def _printable(line: bytes) -> str:
    text = line.decode(errors="replace")
    return (text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)).strip()


class OutputReader:
    """Reads a pipe into an Output, and rests after each read. A program that fills the pipe meanwhile waits."""

    def __init__(self, pipe: IO[bytes], output: Output) -> None:
        self.output = output
        self._pipe = pipe
        self._size = _READ_BYTES_LINE_BY_LINE if output.line_by_line else _READ_BYTES
        self._loop = asyncio.get_running_loop()
        self._resting: asyncio.TimerHandle | None = None
        os.set_blocking(pipe.fileno(), False)
        self._listen()

    def catch_up(self) -> None:
        """Read what is in the pipe now."""
        for _ in range(0 if self._pipe.closed else _MOST_IN_A_PIPE // _READ_BYTES):
            if data := self._pipe.read(_READ_BYTES):
                self.output.feed(data)
            if len(data or b"") < _READ_BYTES:
                return

    def close(self) -> None:
        if not self._pipe.closed:
            self._loop.remove_reader(self._pipe.fileno())
            if self._resting:
                self._resting.cancel()
            with self._pipe:
                self.catch_up()
            self.output.flush()

    def _listen(self) -> None:
        self._loop.add_reader(self._pipe.fileno(), self._read)

    def _read(self) -> None:
        began = thread_time()
        if (data := self._pipe.read(self._size)) == b"":
            self.close()
        elif data:  # else `catch_up` has taken it
            self._loop.remove_reader(self._pipe.fileno())
            try:
                self.output.feed(data)
            finally:
                rest = max(rest_after(thread_time() - began), _SHORTEST_REST)
                self._resting = self._loop.call_later(rest, self._listen)
