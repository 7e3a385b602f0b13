"""The way from the control API's thread to the runtime's loop, under a flood."""

import asyncio
import gc

from registry import Registry
from runtime.control import _main_loop
from runtime.control._watchdog import Watchdog
from runtime.errors import BeamtreeError
from tests.support.agents import Gate
from tests.support.waiting import until


class CountingWatchdog(Watchdog):
    looks = 0

    def frozen(self):
        self.looks += 1
        return super().frozen()


async def test_operations_that_only_wait_add_no_work_however_many_they_are(monkeypatch):
    monkeypatch.setattr(_main_loop, "_CHECK_EVERY", 0.05)
    loop, gate = _main_loop.MainLoop(Registry()), Gate()
    watchdog = loop.watchdog = CountingWatchdog(Registry())

    async def flood():
        return await asyncio.gather(*(loop.run(gate) for _ in range(1000)))

    answers = asyncio.create_task(asyncio.to_thread(asyncio.run, flood()))
    await gate.reached(1000)
    earlier = watchdog.looks
    await until(lambda: watchdog.looks > earlier + 1)
    gate.open()
    assert await answers == [None] * 1000
    assert watchdog.looks - earlier < 500


async def test_a_refusal_is_freed_without_the_garbage_collector():
    loop = _main_loop.MainLoop(Registry())

    async def refuse():
        raise BeamtreeError("busy", "left for the collector")

    async def ask():
        try:
            await loop.run(refuse)
        except BeamtreeError as error:
            return error.kind

    gc.disable()
    try:
        assert await asyncio.to_thread(asyncio.run, ask()) == "busy"
        assert not [each for each in gc.get_objects() if type(each) is BeamtreeError and "collector" in each.message]
    finally:
        gc.enable()
