"""The day's budgets and the accounts' hold across replicas."""

import asyncio
from collections import Counter

import pytest

from runtime import Limits
from runtime.testing import ScriptedModel


async def outcomes(runs):
    return Counter(each.error.kind if each.error else each.status for each in await asyncio.gather(*runs))


@pytest.mark.parametrize("whose", ["runtime", "account", "both"])
async def test_of_many_calls_at_once_through_three_replicas_exactly_the_limit_run(fleet, whose):
    model, ten = ScriptedModel(lambda _: "ok", delay=0.01), Limits(steps_per_day=10)
    replicas = [await fleet.start(model=model, limits=Limits() if whose == "account" else ten) for _ in range(3)]

    def options(n):
        return {} if whose == "runtime" else {"account": "acme" if whose == "account" else str(n % 4), "limits": ten}

    runs = (replicas[n % 3].run("go", role="writer", **options(n)) for n in range(45))
    assert await outcomes(runs) == {"completed": 10, "budget_exceeded": 35}
    assert len(model.requests) == 10
    assert sum(each.steps for each in await replicas[0].spending()) == (0 if whose == "runtime" else 10)
