"""Unmodified programs, with their own retries off, in a provider storm and under a shared budget."""

import asyncio
import threading

import pytest

from runtime import Limits, Role, Runtime
from runtime.providers import ProviderSettings
from tests.peers.support import APIS, PROGRAMS, Service
from tests.providers.test_storms import STORM
from tests.support.faultline import answer

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]


@pytest.fixture
def service():
    with Service() as service:
        yield service


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_gets_200_of_200_right_in_the_storm(name, service, faultline):
    faultline.control(**STORM, tool_rounds=1, chunks=5, seed=1, record=0)
    api, orders = PROGRAMS[name].api, [f"order {n}" for n in range(200)]
    providers = {api: ProviderSettings(**faultline.provider(api, stream_idle="2s"))}
    roles = {name: Role(**PROGRAMS[name].role(service.url))}
    async with Runtime(providers=providers, roles=roles, limits=Limits(steps_per_agent=400)) as rt:
        crashes = rt.events(["agent_crashed"])
        result = await rt.run("\n".join(orders), role=name)
    assert (result.error, [each async for each in crashes]) == (None, [])
    assert result.output.split("\n") == [answer(order, 5) for order in orders]
    assert list(service.passed.values()) == [1] * 200
    stats = faultline.stats()
    assert (stats["invalid"], len(stats["faults"])) == (0, 5)


async def test_twenty_at_once_cannot_pass_a_shared_budget(service, pytestconfig):
    """All leave their first tool together, and race for what is left. Unless --in-full, most are in JavaScript."""
    names = [*PROGRAMS] * 5 if pytestconfig.getoption("in_full") else [*PROGRAMS, *["javascript"] * 16]
    service.barriers["charge"] = threading.Barrier(len(names))
    prices = {"m": {"input_price": 1000.0, "output_price": 1000.0, "max_output_tokens": 50}}  # 0.001 for a token
    providers = {api: ProviderSettings(**service.provider(api), models=prices) for api in APIS}
    roles = {name: Role(**program.role(service.url)) for name, program in PROGRAMS.items()}
    async with Runtime(providers=providers, roles=roles, limits=Limits(cost_per_day=5.0)) as rt:
        crashes = rt.events(["agent_crashed"])
        results = await asyncio.gather(*(rt.run(f"order {n}", role=name) for n, name in enumerate(names)))
    assert 4000 < service.tokens <= 5000
    assert sum(each.usage.cost for each in results) == pytest.approx(service.tokens / 1000)
    assert {each.error.kind for each in results if each.error} == {"budget_exceeded"}
    assert [each async for each in crashes] == []
    assert set(service.passed.values()) == {1}
