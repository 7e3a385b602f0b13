"""A burst of new sessions waits in line, where a run is small, but only while starting it would gain nothing."""

import asyncio

import pytest

from runtime import ProviderSettings, Runtime
from runtime.providers._admission import _adaptive_rate, _dispatcher
from runtime.testing import ScriptedModel

pytestmark = pytest.mark.virtual_time

BURST = 140


async def slow(request):
    await asyncio.sleep(5)
    return "Done."


async def started_at_first(**limits):
    """How many of the burst's agents have started after half a second. All of them then complete."""
    provider = ProviderSettings(wire=ScriptedModel(slow), **limits)
    async with Runtime(model="p/m", providers={"p": provider}) as rt:
        results = asyncio.gather(*(rt.run("go") for _ in range(BURST)))
        await asyncio.sleep(0.5)
        started = len(rt.registry.select(role="_state"))
        assert {each.status for each in await results} == {"completed"}
        return started


async def test_a_burst_waits_in_line_while_its_first_calls_are_paced(monkeypatch):
    monkeypatch.setattr(_dispatcher, "AdaptiveRate", lambda gentle: _adaptive_rate.AdaptiveRate())  # as for a server
    assert await started_at_first() == 2 * 64  # the second batch has waited as long as any does


@pytest.mark.parametrize("limit", [{"max_concurrent": 10}, {"requests_per_minute": 1200}])
async def test_a_limit_keeps_no_session_in_line_since_only_the_providers_queue_is_fair(limit):
    assert await started_at_first(**limit) == BURST


async def test_the_releases_of_sessions_that_have_closed_keep_no_others_in_line():
    async def quick(request):
        await asyncio.sleep(0.005)
        return "Done."

    async with Runtime(model=ScriptedModel(quick)) as rt, asyncio.timeout(1):
        results = await asyncio.gather(*(rt.run("go") for _ in range(BURST)))
        assert {each.status for each in results} == {"completed"}
