"""Keeps imported code out of garbage collections.

A full collection stops every agent while it walks the heap, and most of that heap is the SDKs' classes, which never
die. They are imported at their first use, so one `gc.freeze()` at the start would miss them. A freeze also takes in
the work under way, whose reference cycles are then never freed; only a large import brings one on, so that is bounded.
"""

from __future__ import annotations

import asyncio
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LOOK_EVERY = 0.5
_LARGE_IMPORT = 100  # modules


@contextmanager
def imports_frozen() -> Iterator[None]:
    """It affects the whole process, so it is for the daemon and commands, never for an embedded runtime."""
    gc.freeze()
    watching = asyncio.create_task(_freeze_after_imports(len(sys.modules)))
    try:
        yield
    finally:
        watching.cancel()
        gc.unfreeze()


async def _freeze_after_imports(frozen: int) -> None:
    seen = frozen
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        before, seen = seen, len(sys.modules)
        if seen == before and seen - frozen >= _LARGE_IMPORT:
            gc.freeze()
            frozen = seen
