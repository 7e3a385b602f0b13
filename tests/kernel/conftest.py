import pytest
import structlog

from registry import Key, Registry
from supervisors import TaskSupervisor, supervise


@pytest.fixture
def registry():
    return Registry()


@pytest.fixture
async def root(registry):
    async with supervise(TaskSupervisor.spec(Key("test", "root"), max_restarts=100), registry) as ref:
        yield ref


@pytest.fixture
def reports():
    before = structlog.get_config() if structlog.is_configured() else None
    capture = structlog.testing.LogCapture()
    structlog.reset_defaults()
    structlog.configure(processors=[capture])
    yield capture.entries
    structlog.reset_defaults()
    if before:
        structlog.configure(**before)
