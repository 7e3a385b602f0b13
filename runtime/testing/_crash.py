"""Killing an actor on purpose."""

from __future__ import annotations

import asyncio
from typing import Any

from actors import Ref
from registry import Key, Registry
from runtime.errors import UsageError

_POLL = 0.005


async def crash(registry: Registry, key: Key | str, *, timeout: float = 10.0) -> Ref[Any] | None:
    """Kill the actor at `key`, once there is one. Return its next incarnation, or None if it is not restarted."""
    key = Key.parse(key) if isinstance(key, str) else key
    try:
        async with asyncio.timeout(timeout):
            while (victim := registry.lookup(key)) is None:
                await asyncio.sleep(_POLL)
    except TimeoutError:
        raise UsageError("no_actor", f"no actor took the key {key} within {timeout:g} s; check the key") from None
    victim.kill()
    async with asyncio.timeout(timeout):
        await victim.wait()
        while key in registry and registry.lookup(key) is None:
            await asyncio.sleep(_POLL)
    return registry.lookup(key)
