"""The life of a process, in order. Plain integers, because every message compares them."""

from typing import Final

STARTING: Final[int] = 0  # In `init`.
RUNNING: Final[int] = 1
STOPPING: Final[int] = 2  # In `terminate`.
CLOSED: Final[int] = 3  # Dead from here on. Its task may still be inside a cancelled handler.
CLEANING: Final[int] = 4
