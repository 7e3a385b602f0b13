"""Lines from standard input. A person at a terminal gets a prompt, line editing and history."""

from __future__ import annotations

import asyncio
import sys
import termios
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from ._terminal import is_interactive, safe, write

_PROMPT = "> "


class Prompt:
    """A reader of lines that does not block the event loop."""

    def __init__(self) -> None:
        self._readline = _line_editor()
        self._reading: asyncio.Task[str | None] | None = None

    async def read(self) -> str | None:
        """None at the end of the input. Bytes that are not UTF-8 come as lone surrogates.

        A thread cannot be made to stop reading, so if this is cancelled, the next call gets the line.
        """
        if self._reading is None:
            self._reading = asyncio.create_task(self._read())
        elif not self._reading.done():
            self.show()
        line = await asyncio.shield(self._reading)
        self._reading = None
        return line

    async def _read(self) -> str | None:
        if self._readline is None:
            self.show()
            return await _in_thread(_plain_line)
        modes = termios.tcgetattr(sys.stdin)
        try:
            return await _in_thread(_edited_line)
        except asyncio.CancelledError:
            with suppress(termios.error):  # readline would leave the terminal without echo
                termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
            raise

    def show(self) -> None:
        """With whatever has been typed so far."""
        if sys.stdin.isatty():
            write(sys.stderr, _PROMPT + (safe(self._readline.get_line_buffer()) if self._readline else ""))


def _line_editor() -> ModuleType | None:
    """It draws on descriptor 1, which `results_apart` has pointed at stderr."""
    if is_interactive(sys.stdin) and is_interactive(sys.stderr):
        with suppress(ImportError):
            import readline

            sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
            return readline
    return None


def _edited_line() -> str | None:
    with suppress(EOFError, OSError):
        return input(_PROMPT)
    return None


def _plain_line() -> str | None:
    with suppress(OSError), open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline().decode(errors="surrogateescape") or None
    return None


async def _in_thread(read: Callable[[], str | None]) -> str | None:
    """In a thread that cannot hold up the exit, while the loop serves whoever else uses this runtime."""
    loop = asyncio.get_running_loop()
    lines: asyncio.Queue[str | None] = asyncio.Queue()

    def deliver() -> None:
        line = read()
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lines.put_nowait, line)

    threading.Thread(target=deliver, daemon=True).start()
    return await lines.get()
