import asyncio

import pytest

from runtime.cli._chaos import Chaos


class Target:
    """Each kill is followed by a restart, and a new call to the model."""

    def __init__(self, chaos):
        self.chaos, self.kills = chaos, 0

    async def perform(self, kill):
        self.kills += 1
        self.chaos.hear(event("agent_crashed"))
        self.chaos.hear(event("model_started"))


def event(type):
    return {"type": type, "task": "t", "key": "s/critic/0"}


@pytest.mark.virtual_time
async def test_the_second_kill_waits_for_text_to_lose_and_there_is_no_third():
    chaos = Chaos()
    target = Target(chaos)
    striking = asyncio.create_task(chaos.strike(target))
    chaos.hear(event("model_started"))
    kills = []
    for _ in range(3):
        await asyncio.sleep(60)
        kills.append(target.kills)
        chaos.hear_text(event("text"))
    striking.cancel()
    assert kills == [1, 2, 2]
