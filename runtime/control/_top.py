"""The actors that use the most CPU, have the fullest mailboxes, or have restarted most."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections.abc import Iterable

from registry import Registry
from runtime.control.answers import Actor

TOP = 20
MEASURE_FOR = 1.0

Shares = dict[str, tuple[float, float]]


async def measure_shares(registry: Registry) -> Shares:
    """For each actor that runs in the next second: the share of it spent computing, and holding the loop."""
    began = time.monotonic()
    with registry.measure() as usage:
        await asyncio.sleep(MEASURE_FOR)
    elapsed = time.monotonic() - began

    def share(seconds: float) -> float:
        return min(1.0, round(seconds / elapsed, 5))

    return {str(key): (share(used.cpu), share(used.held)) for key, used in usage.items()}


def add_shares(rows: Iterable[Actor], shares: Shares) -> None:
    for row in rows:
        row["cpu"], row["held"] = shares.get(row["key"], (0.0, 0.0))
        if row["status"] == "blocking":  # a step is measured when it ends, and this one has not
            row["held"] = 1.0


def top_of(rows: Iterable[Actor], by: str) -> list[Actor]:
    """CPU is ranked by the time for which an actor had the loop, since a blocked handler holds up the others too."""

    def amount(row: Actor) -> float:
        return row.get("held", 0.0) if by == "cpu" else row["mailbox"] if by == "mailbox" else row["restarts"]

    return heapq.nlargest(TOP, filter(amount, rows), key=amount)
