"""The official SDKs read a recorded reply as they read a server's, wherever the agent runs."""

from pathlib import Path

import pytest

from runtime import Role
from tests.foreign.clients import APIS, converse
from tests.support.deployments import deployed
from tests.support.faultline import answer


async def crashes_after_its_answer(task, ctx):
    api, _, flag = task.partition(" ")
    said = await converse(ctx, api, "hello", stream=True)
    if not Path(flag).exists():
        Path(flag).touch()
        raise RuntimeError("boom")
    return said


@pytest.mark.slow
async def test_a_streamed_answer_is_not_paid_for_again(deployment, faultline, tmp_path):
    faultline.control(tool_rounds=2, chunks=3)
    roles = {api: Role(body=f"{__name__}:crashes_after_its_answer", model=f"{api}/m") for api in APIS}
    async with deployed(providers={api: faultline.provider(api) for api in APIS}, roles=roles) as rt:
        for api in APIS:
            assert (await rt.run(f"{api} {tmp_path / api}", role=api)).output == answer("hello", 3)
    assert (faultline.stats()["requests"], faultline.stats()["invalid"]) == (9, 0)
