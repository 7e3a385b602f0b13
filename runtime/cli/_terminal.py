"""Writing to a terminal or a pipe. Text from users, models and tools goes through `safe`, so it stays text."""

from __future__ import annotations

import asyncio
import json
import os
import re
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

# Control characters, line separators, direction overrides and lone surrogates; not tab or newline.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLORS = {"red": "31", "green": "32", "yellow": "33", "magenta": "35", "cyan": "36"}
_STYLES = re.compile("\x1b\\[[0-9;]*m")
_RESULTS: ContextVar[TextIO] = ContextVar("results")


def safe(text: str) -> str:
    """`text` with whatever a terminal would obey written out as an escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(value: object, limit: int | None = None) -> str:
    text = str(value)
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    return safe(text).replace("\n", " ").replace("\t", " ")


def styled(value: object, color: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    """One safe line, in a style that `write` drops unless it goes to a terminal."""
    codes = ";".join(code for code in (color and _COLORS[color], bold and "1", dim and "2") if code)
    text = one_line(value)
    return f"\x1b[{codes}m{text}\x1b[0m" if codes and text else text


def unstyled(line: str) -> str:
    return _STYLES.sub("", line)


def is_interactive(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


@contextmanager
def results_apart() -> Iterator[None]:
    """Keep stdout for results. Tools run in this process, and what they or their children print goes to stderr."""
    stream: TextIO = sys.stdout
    is_real = sys.stdout is sys.__stdout__
    if is_real:
        descriptor = stream.fileno()
        stream = os.fdopen(os.dup(descriptor), "w", encoding=stream.encoding, errors="backslashreplace")
        os.dup2(sys.stderr.fileno(), descriptor)
    token = _RESULTS.set(stream)
    try:
        yield
    finally:
        _RESULTS.reset(token)
        if is_real:
            with suppress(OSError):  # every write was flushed, so this error has been raised already
                stream.close()


def results() -> TextIO:
    return _RESULTS.get()


def write(stream: TextIO, text: str) -> None:
    """Write text that is already safe."""
    stream.write(text if is_interactive(stream) and not os.environ.get("NO_COLOR") else unstyled(text))
    stream.flush()


def out(*lines: str) -> None:
    write(results(), "".join(f"{line}\n" for line in lines))


def tell(*lines: str) -> None:
    write(sys.stderr, "".join(f"{line}\n" for line in lines))


def note(text: str) -> None:
    tell(one_line(f"beamtree: {text}"))


def tell_in_place(line: str) -> None:
    """A line on a terminal that whatever comes next writes over."""
    write(sys.stderr, f"\x1b[K{line}\r")


def out_text(text: str) -> None:
    """An answer: as the model wrote it for a pipe, made safe for a terminal."""
    stream = results()
    stream.write((safe(text) if stream.isatty() else text) + ("" if text.endswith("\n") else "\n"))
    stream.flush()


def out_json(value: object) -> None:
    results().write(_json_line(value))
    results().flush()


class JsonLines:
    """Results for a reader that may be slow. Waiting for it must not block the loop that the agents work on."""

    def __init__(self) -> None:
        self._unwritten = bytearray()

    def add(self, value: object) -> None:
        self._unwritten += _json_line(value).encode()

    async def flush(self) -> None:
        """If this is cancelled, the next call carries on from the same byte."""
        descriptor = results().fileno()
        while self._unwritten:
            if select.select([], [descriptor], [], 0)[1]:
                del self._unwritten[: os.write(descriptor, self._unwritten[: select.PIPE_BUF])]
            else:
                await asyncio.sleep(0.01)


def _json_line(value: object) -> str:
    """It is safe on a terminal, and decodes to the same value."""
    text = json.dumps(value, ensure_ascii=results().encoding.lower() != "utf-8")
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"
