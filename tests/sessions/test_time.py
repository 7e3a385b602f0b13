"""A whole runtime on virtual time, under a wall clock that is stepped."""

import asyncio

import pytest

from runtime import Limits
from runtime._clock import Clock
from runtime.config import Config
from runtime.testing import ScriptedModel, hang
from tests.support.faults import NOON, FaultyJournal, runtime_on, storage, virtual_clock, virtual_runtime

pytestmark = pytest.mark.virtual_time

DAY = 86_400


class Wall:
    def __init__(self):
        self.error = 0
        self._time = virtual_clock().wall

    def __call__(self):
        return self._time() + self.error


@pytest.mark.parametrize("step", [DAY, -DAY, -3600])
async def test_a_days_budget_ends_with_the_day_and_not_with_a_step_of_the_wall_clock(step):
    wall, model = Wall(), ScriptedModel(lambda request: "ok")
    async with virtual_runtime(
        Config(journal={"lease": 3000}), clock=Clock(wall), model=model, limits=Limits(steps_per_day=1)
    ) as rt:
        assert await rt.ask("writer", "go") == "ok"
        wall.error = step
        assert (await rt.run("go", role="writer")).error.kind == "budget_exceeded"
        wall.error = 0
        await asyncio.sleep(DAY / 2 + 1)
        assert await rt.ask("writer", "go") == "ok"


async def test_a_start_under_a_wrong_date_does_not_erase_the_days_spending():
    setup = {"model": ScriptedModel(lambda request: "ok"), "limits": Limits(steps_per_day=1)}
    statuses = []
    async with storage() as journal:
        for start in (NOON, NOON + DAY, NOON):
            async with runtime_on(FaultyJournal(journal), clock=virtual_clock(start), shared=False, **setup) as rt:
                statuses.append((await rt.run("go", role="writer")).status)
    assert statuses == ["completed", "completed", "failed"]


async def test_a_clock_that_goes_back_charges_no_negative_time():
    wall, limits = Wall(), Limits(time_per_session=100)
    async with storage() as journal:
        model = ScriptedModel(["ok", hang()], delay=10)
        async with runtime_on(FaultyJournal(journal), clock=Clock(wall), model=model, limits=limits) as rt:
            run = await rt.submit("go", role="writer", session="s")
            wall.error = -3600
            await run.result()
            await rt.submit("go", role="writer", session="s", id="r")
        async with runtime_on(
            FaultyJournal(journal), clock=Clock(wall), model=ScriptedModel(["ok"]), limits=limits
        ) as rt:
            await (await rt.attach("r")).result()
        assert float(await journal.value("s", "spent/seconds")) == pytest.approx(10, abs=1)


async def test_the_clock_comes_to_agree_with_a_wall_clock_that_was_put_right():
    clock = Clock(wall := Wall())
    wall.error = -60
    readings = [clock.now() + await asyncio.sleep(100, 0) for _ in range(14)]
    assert readings == sorted(readings)
    assert clock.now() == pytest.approx(wall(), abs=0.01)
