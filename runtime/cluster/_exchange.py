"""Carries a link's batches, with one Ray call for a question and its answer.

The head's call takes a batch to the worker, which holds it until it has a batch to send back. The next call brings the
answers. If the head has more to send meanwhile, it makes that call early, and the one that was held comes back empty.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from runtime.cluster._link import Link

_WAIT_FOR_ANSWERS = 0.01  # a commit takes less, and a permit may take any time


async def exchange_batches(link: Link, exchange: Callable[[int, bytes], Awaitable[bytes]]) -> None:
    """The head's side. `exchange` reaches the worker's `WorkerEndpoint`; only its failure ends this."""
    out: list[asyncio.Future[bytes]] = []
    try:
        for number in itertools.count():
            out.append(asyncio.ensure_future(exchange(number, link.take())))
            if len(out) > 1:
                link.deliver(await out.pop(0))
            await asyncio.wait(list[asyncio.Future[Any]]((out[0], link.due)), return_when=asyncio.FIRST_COMPLETED)
            if out[0].done() and (asked := link.deliver(out.pop().result())):
                await asyncio.wait(asked, timeout=_WAIT_FOR_ANSWERS)
    finally:
        for call in out:
            _ = call.cancel() or call.cancelled() or call.exception()  # only the first failure is raised


class WorkerEndpoint:
    """The worker's side of `exchange_batches`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._early: dict[int, bytes] = {}
        self._delivered = 0
        self._superseded: asyncio.Future[None] | None = None

    async def exchange(self, number: int, batch: bytes) -> bytes:
        """Each call comes by a thread of its own, so one may overtake the one before."""
        overtaken = bool(self._early)
        self._early[number] = batch
        while self._delivered in self._early:
            self._link.deliver(self._early.pop(self._delivered))
            self._delivered += 1
        if overtaken:
            return b""
        if self._superseded:
            self._superseded.set_result(None)
        superseded = self._superseded = asyncio.get_running_loop().create_future()
        await asyncio.wait([superseded, self._link.due], return_when=asyncio.FIRST_COMPLETED)
        return b"" if superseded.done() else self._link.take()
