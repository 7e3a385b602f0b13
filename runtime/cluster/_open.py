"""Opens a cluster. It imports Ray late, so that it can say when Ray is missing."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.cluster._ray import connected_to_ray
from runtime.config import ClusterSettings, Config
from runtime.control import Operations
from runtime.errors import UsageError

if TYPE_CHECKING:
    from runtime.cluster._head import Head


@asynccontextmanager
async def open_cluster(
    config: Config, state_dir: Path, *, model: str | None = None
) -> AsyncIterator[tuple[Head, Operations]]:
    """Start or join Ray, and start the workers. It takes over the process's connection to Ray.

    Raises BeamtreeError if it cannot start, and ActorDied on the way out if the head's root supervisor has died.
    """
    if find_spec("ray") is None:
        raise UsageError("missing_extra", "workers need Ray; run: pip install 'beamtree[cluster]'")
    async with connected_to_ray(config.cluster or ClusterSettings()) as placement:
        from runtime.cluster._head import Head  # imports Ray, which reads its environment then

        head = Head(config, state_dir, model, placement)
        async with head.running() as operations:
            yield head, operations
