"""Stacks as lines of text, and which of their lines a user wants to see."""

from __future__ import annotations

import asyncio
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import actors

_OUR_FOLDER = Path(actors.__file__).parent.parent
_OURS = tuple(f"{_OUR_FOLDER / package}/" for package in ("actors", "registry", "supervisors", "runtime"))
_STANDARD = sysconfig.get_path("stdlib")
_LOOP_ENTRIES = (asyncio.Handle._run.__code__, asyncio.Runner.run.__code__)  # uvloop has no frame for the first


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def frames_of(thread: int) -> list[Frame]:
    """Outermost first. For an event loop's thread, only those of the callback that it is running."""
    frames = []
    innermost = sys._current_frames().get(thread)
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        if frame.f_code in _LOOP_ENTRIES:
            break
        frames.append(Frame(frame.f_code.co_filename, line, frame.f_code.co_qualname))
    return frames[::-1]


def nearest_to_user(frames: Sequence[Frame]) -> Frame:
    """The line to show is the user's call to requests.get, say, and not the socket read that it came to."""
    return min(reversed(frames), key=lambda frame: _distance_from_user(frame.file))


def below_ours(frames: Sequence[Frame]) -> Sequence[Frame]:
    """From where our code calls the user's or a library's, if it has."""
    return list(dropwhile(lambda frame: _distance_from_user(frame.file) >= 2, frames)) or frames


def users_line(stack: Sequence[str]) -> str | None:
    """The innermost line of a printed stack that is in the user's own code. Headings end in a colon."""
    lines = (line.strip() for line in reversed(stack) if not line.endswith(":"))
    return next((line for line in lines if _distance_from_user(line) == 0), None)


def _distance_from_user(file: str) -> int:
    if file.startswith(_OURS):
        return 2
    if "site-packages" in file or "dist-packages" in file:
        return 1
    return 3 if file.startswith((_STANDARD, "<frozen")) else 0
