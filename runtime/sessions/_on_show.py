"""`dump` sees only the suppressions of a session that is awake. So a named one stays awake for a day after its last
use while any stands, and a mark in the journal wakes it again after a restart."""

from __future__ import annotations

import time

from runtime.agents import SessionStore
from runtime.journal import Journal, Put

ON_SHOW = 86_400.0
_PREFIX = "suppressing/"


def mark(store: SessionStore) -> list[Put]:
    return [Put("", _PREFIX + store.name, str(time.time()))] if store.suppressions else []


async def marked_sessions(journal: Journal) -> list[str]:
    """Those that were marked within a day. Older marks are removed."""
    marks, oldest = await journal.values("", _PREFIX), time.time() - ON_SHOW
    if stale := [Put("", name, None) for name, at in marks.items() if float(at) < oldest]:
        await journal.commit(None, *stale)
    return [name.removeprefix(_PREFIX) for name, at in marks.items() if float(at) >= oldest]
