"""Keeps the garbage collector from looking for garbage where there is none.

A run keeps a few hundred objects alive for as long as it waits for its model, and frees them all by reference count.
At Python's default threshold the collector takes them for long-lived, walks the whole heap again and again, and finds
nothing: a third of a fan-out's CPU. Nor does it find any among the classes that an import makes.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_PYTHONS_DEFAULTS = (700, 2000)
_THRESHOLD = 50_000
_FEW = 1000
_FROZEN_BY_PYTHON = 1000  # 3.12 freezes a few hundred objects by itself; any `gc.freeze()` takes in several thousand


@contextmanager
def collecting_less_often() -> Iterator[None]:
    """For as long as a runtime is up. Does nothing if the host has chosen a threshold of its own."""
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


@contextmanager
def making_long_lived() -> Iterator[None]:
    """For a large import: nothing is collected meanwhile, and what it made goes straight to the oldest generation."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    before = gc.get_count()[0]
    try:
        yield
    finally:
        # What the host has frozen must stay so. Counting it walks it all, which is not worth it for a few objects.
        if gc.get_count()[0] - before > _FEW and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()
        gc.enable()
