"""Reaching an actor from a thread other than its event loop's."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine
from math import inf
from time import monotonic
from typing import Any, TypeVar

from actors._exits import NOPROC, ActorDied, CallTimeout
from actors._node import Node

R = TypeVar("R")

_LOOK_EVERY = 0.25  # Seconds. A loop that is frozen or closed wakes nobody.


def send_blocking(node: Node, name: str, send: Callable[[], Coroutine[Any, Any, R]], timeout: float | None) -> R:
    """Run `send` on the node's loop, as the actor whose context this thread has, if any."""
    if node.thread is None or node.loop.is_closed():
        raise ActorDied(name, NOPROC)
    if threading.get_ident() == node.thread:
        raise RuntimeError("this would block the actors' own event loop; here, await `call` or `cast`")
    done, given_up = threading.Event(), threading.Event()

    async def unless_given_up() -> R:
        if given_up.is_set():
            raise asyncio.CancelledError
        return await send()

    deadline = inf if timeout is None else monotonic() + timeout + _LOOK_EVERY
    future = asyncio.run_coroutine_threadsafe(unless_given_up(), node.loop)
    future.add_done_callback(lambda _: done.set())
    try:
        while not done.wait(_LOOK_EVERY) and not node.loop.is_closed():
            if monotonic() > deadline:
                raise CallTimeout(f"timed out waiting for {name}, whose event loop is blocked")
        if future.cancelled() or not future.done():
            raise ActorDied(name, NOPROC)
        return future.result()
    finally:
        given_up.set()
        if not node.loop.is_closed():
            future.cancel()
