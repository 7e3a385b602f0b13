"""A simulated process, which embeds the real Runtime."""

import asyncio
from contextvars import Context

from actors import ActorDied
from runtime import BeamtreeError, Runtime
from runtime._runtime import tree_of

from .application import Account, config_of


class ConnectionLost(Exception):
    """The process ended before it answered a client."""


class Process:
    """`traps` has, for a point such as "write", how many more to pass and then what to do."""

    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.loop = world.scheduler.new_loop(name)
        self.loop.process = self
        self.loop.on_turn = lambda: self.reach("turn")
        self.rt = None
        self.alive = True
        self.is_cut_off = self.is_silenced = self.was_attacked = False
        self.traps = {}
        self.ended = asyncio.Event()
        self._stop = asyncio.Event()
        self._requests = {}
        self.loop.create_task(self._live(), context=Context())

    async def _live(self):
        try:
            async with Runtime(config_of(self.world), actors={"account": Account}, deps=self) as self.rt:
                self.world.note("started")
                self.world.processes_changed()
                root = asyncio.ensure_future(tree_of(self.rt).root.wait())
                await asyncio.wait([root, asyncio.ensure_future(self._stop.wait())], return_when="FIRST_COMPLETED")
                if not root.done():
                    await self.rt.drain()
        except (ActorDied, BeamtreeError) as error:
            cannot_open = self.rt is None and getattr(error, "kind", None) == "storage_unavailable"
            self.world.note(f"exits with {error!r}")
            await asyncio.sleep(cannot_open * 2)  # systemd's pause
            self.world.require(cannot_open or self.was_attacked, "isolation", f"{self.name} died of {error!r}")
        except Exception as error:
            self.world.fail("isolation", f"{self.name} died of {error!r}", error)
        self._end()

    @property
    def is_held(self):
        return self.loop.paused or self.is_silenced or self.is_cut_off

    def stop(self):
        """As SIGTERM."""
        self._stop.set()

    def kill(self, where):
        """As kill -9."""
        if self.alive:
            self.world.fault("death", f"{self.name} is killed {where}")
            self._end()

    def _end(self):
        self.alive = False
        self.world.scheduler.kill(self.loop)
        for answer in self._requests:
            self._answer(answer, None, ConnectionLost(self.name))
        self.ended.set()

    def reach(self, point):
        """Returns whether a trap was sprung."""
        if (trap := self.traps.get(point)) is None:
            return False
        trap[0] -= 1
        if trap[0] > 0:
            return False
        del self.traps[point]
        trap[1]()
        return True

    async def reach_storage(self):
        self.reach("batch")
        await asyncio.sleep(self.world.latency())
        while self.is_silenced:
            await asyncio.sleep(0.5)

    async def request(self, action):
        """From a client's loop: `action(rt)` runs in this process."""

        async def serve():
            await asyncio.sleep(self.world.latency())
            if not self.rt.registry.select():  # it is about to exit
                await asyncio.Future()
            try:
                outcome = await action(self.rt), None
            except Exception as error:
                outcome = None, error
            self.reach("answer")
            if self.alive:
                self._answer(answer, *outcome)

        answer = asyncio.get_running_loop().create_future()
        self._requests[answer] = None
        task = self.loop.create_task(serve(), context=Context())
        try:
            return await answer
        finally:
            del self._requests[answer]
            self.loop.call_soon(task.cancel)

    def _answer(self, answer, value, error):
        if not answer.done():
            answer.set_exception(error) if error else answer.set_result(value)
