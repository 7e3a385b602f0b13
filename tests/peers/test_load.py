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


def roles(service):
    return {name: Role(**program.role(service.url)) for name, program in PROGRAMS.items()}


async def test_the_programs_get_200_of_200_right_in_the_storm(service, faultline, pytestconfig):
    """They share the orders and the storm. With --in-full, each has 200."""
    faultline.control(**STORM, tool_rounds=1, chunks=5, seed=1, record=0)
    share = 200 if pytestconfig.getoption("in_full") else 50
    orders = {name: [f"{name} {n}" for n in range(share)] for name in PROGRAMS}
    providers = {api: ProviderSettings(**faultline.provider(api, stream_idle="2s")) for api in APIS}
    async with Runtime(providers=providers, roles=roles(service), limits=Limits(steps_per_agent=2 * share)) as rt:
        crashes = rt.events(["agent_crashed"])
        answers = await asyncio.gather(*(rt.ask(name, "\n".join(its)) for name, its in orders.items()))
    assert [each.data["reason"] async for each in crashes] == []
    assert [each.split("\n") for each in answers] == [[answer(x, 5) for x in its] for its in orders.values()]
    assert list(service.passed.values()) == [1] * share * len(PROGRAMS)
    stats = faultline.stats()
    assert (stats["invalid"], len(stats["faults"])) == (0, 5)


async def test_twenty_at_once_cannot_pass_a_shared_budget(service, pytestconfig):
    """All leave their first tool together, and race for what is left. Unless --in-full, most are in JavaScript."""
    names = [*PROGRAMS] * 5 if pytestconfig.getoption("in_full") else [*PROGRAMS, *["javascript"] * 16]
    service.barriers["charge"] = threading.Barrier(len(names))
    prices = {"m": {"input_price": 1000.0, "output_price": 1000.0, "max_output_tokens": 50}}  # 0.001 for a token
    providers = {api: ProviderSettings(**service.provider(api), models=prices) for api in APIS}
    async with Runtime(providers=providers, roles=roles(service), limits=Limits(cost_per_day=5.0)) as rt:
        crashes = rt.events(["agent_crashed"])
        results = await asyncio.gather(*(rt.run(f"order {n}", role=name) for n, name in enumerate(names)))
    assert 4000 < service.tokens <= 5000
    assert sum(each.usage.cost for each in results) == pytest.approx(service.tokens / 1000)
    assert {each.error.kind for each in results if each.error} == {"budget_exceeded"}
    assert [each.data["reason"] async for each in crashes] == []
    assert set(service.passed.values()) == {1}
