"""Notices: wake-ups that reach a replica when their transaction commits. They are not stored, and may be missed."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from runtime.journal._database import Database
from runtime.journal._records import MISSED
from runtime.journal._writes import Notify

NoticeHandler = Callable[[str], None]
"""Gets a JSON list of notices, each a list of its topic and its arguments."""
Listen = Callable[[str, NoticeHandler], Awaitable[None]]

_MOST_BYTES = 7900  # PostgreSQL takes under 8,000
MAY_HAVE_MISSED = json.dumps([[MISSED]])


def channels_of(replica: str) -> tuple[str, str]:
    return _channel(None), _channel(replica)


def _channel(replica: str | None) -> str:
    return "beamtree" if replica is None else f"beamtree_{hashlib.sha256(replica.encode()).hexdigest()[:32]}"


def notify(db: Database, notices: Sequence[Notify]) -> None:
    packed: defaultdict[str | None, list[str]] = defaultdict(list)
    for to, text in dict.fromkeys((each.to, json.dumps([each.topic, *each.args])) for each in notices):
        payloads, text = packed[to], text if len(text) < _MOST_BYTES else json.dumps([MISSED])
        if payloads and len(payloads[-1]) + len(text) < _MOST_BYTES:
            payloads[-1] += f",{text}"
        else:
            payloads.append(text)
    if packed:
        db.notify([(_channel(to), f"[{each}]") for to, payloads in packed.items() for each in payloads])
