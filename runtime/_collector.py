"""Spaces out the garbage collector's runs while a runtime is up.

A run keeps a few hundred objects alive for as long as it waits for its model, and frees them all by reference count.
At Python's default threshold the collector takes them for long-lived, walks the whole heap again and again, and finds
nothing: a third of a fan-out's CPU.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_PYTHONS_DEFAULTS = (700, 2000)
_THRESHOLD = 50_000


@contextmanager
def collecting_less_often() -> Iterator[None]:
    """Does nothing if the host has chosen a threshold of its own."""
    before = gc.get_threshold()[0]
    if before not in _PYTHONS_DEFAULTS:
        yield
        return
    gc.set_threshold(_THRESHOLD)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(before)
