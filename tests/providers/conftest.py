from contextlib import AsyncExitStack

import pytest

from registry import Registry
from runtime.providers import Providers, ProviderSettings
from supervisors import Backoff, Supervisor, supervise
from tests.providers.canned import CannedServer


@pytest.fixture
def registry():
    return Registry()


@pytest.fixture
async def start(registry):
    """`await start(name={...settings})` gives running Providers, which stop with the test."""
    async with AsyncExitStack() as stack:

        async def start(**tables):
            providers = Providers({name: ProviderSettings(**table) for name, table in tables.items()}, registry)
            await stack.enter_async_context(supervise(Supervisor.spec(None, [providers.child_spec()]), registry))
            return providers

        yield start


@pytest.fixture
async def server():
    async with CannedServer() as canned:
        yield canned


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("runtime.providers._call.BACKOFF", Backoff(0.001, 8.0, jitter=0.5))
