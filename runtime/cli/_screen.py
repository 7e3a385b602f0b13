"""Lines that redraw in place on a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ._terminal import styled


@contextmanager
def redrawn(stream: TextIO) -> Iterator[Callable[[Sequence[str]], None]]:
    """Gives a function that replaces the lines shown. What is written meanwhile appears above them."""
    console = Console(file=stream)

    def draw(lines: Sequence[str]) -> None:
        room = max(console.height - 2, 1)
        if len(lines) > room + 1:
            lines = [*lines[:room], styled(f"… and {len(lines) - room:,} more lines", dim=True)]
        live.update(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)

    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield draw
