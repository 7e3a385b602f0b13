import asyncio

import pytest

from runtime import Runtime
from runtime.cluster._pool import WorkerPool
from runtime.errors import BeamtreeError


@pytest.mark.parametrize(("kind", "tries"), [("worker_lost", 3), ("bad_config", 1)])
async def test_a_worker_lost_as_it_starts_gets_more_tries_and_one_that_refuses_to_gets_none(kind, tries):
    async with Runtime(resume=False) as head:
        pool = WorkerPool(head._tree, None)
    starting = asyncio.create_task(pool.wait_started(1))
    for _ in range(tries):
        await asyncio.sleep(0)
        assert not starting.done()
        pool.fail(1, BeamtreeError(kind, "no luck"))
    with pytest.raises(BeamtreeError, match="no luck"):
        await starting
