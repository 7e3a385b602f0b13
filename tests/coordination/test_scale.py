import cProfile

import pytest

from runtime import Role, Runtime, Team
from runtime.testing import ScriptedModel


async def calls_for(size, **settings):
    """Function calls stand in for time, since their number does not depend on the machine's load."""
    roles = {"worker": Role(), "boss": Role(level=20)}
    async with Runtime(model=ScriptedModel(lambda request: "yes"), roles=roles) as rt:
        await rt.run("warm up", team=Team(roles=["worker"]))
        with cProfile.Profile() as profile:
            result = await rt.run("t", team=Team(roles=["boss"] + ["worker"] * (size - 1), **settings))
    assert [member.output for member in result.members] == ["yes"] * size
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["quorum", "all"])
async def test_a_fan_out_of_a_thousand_takes_work_linear_in_its_size(policy):
    small, large = [
        await calls_for(size, policy=policy, quorum=size if policy == "quorum" else None) for size in (100, 1000)
    ]
    assert large < 12 * small
