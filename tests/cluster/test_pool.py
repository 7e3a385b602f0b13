import asyncio
from types import SimpleNamespace

import pytest

from runtime.cluster._pool import Pool
from runtime.errors import BeamtreeError
from runtime.events import EventBus


@pytest.mark.parametrize(("kind", "tries"), [("worker_lost", 3), ("bad_config", 1)])
async def test_a_worker_lost_as_it_starts_gets_more_tries_and_one_that_refuses_to_gets_none(kind, tries):
    pool = Pool(SimpleNamespace(services=SimpleNamespace(bus=EventBus())), None)
    starting = asyncio.create_task(pool.wait_started(1))
    for _ in range(tries):
        await asyncio.sleep(0)
        assert not starting.done()
        pool.fail(1, BeamtreeError(kind, "no luck"))
    with pytest.raises(BeamtreeError, match="no luck"):
        await starting
