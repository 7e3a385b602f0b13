"""The seeded scheduler: one event loop for each simulated process, all on one thread and one virtual clock.

A loop runs its callbacks in asyncio's order. The seed decides which loop has the next turn, and how long a turn takes,
so a timer or an answer can arrive between any two turns. A loop that is killed never runs again, not even a `finally`.
"""

import asyncio
import gc
import heapq
import itertools
import os
import random
import sys
import time
from collections import deque
from contextlib import nullcontext

from actors.lowlevel import virtual_clocks

NOON = 1_800_014_400.0  # of a UTC day, and when each simulation begins
_TURN_SECONDS = (1e-6, 1e-5, 5e-5, 3e-4)


class Loop(asyncio.BaseEventLoop):
    """It is its own virtual clock. `skew` is how fast its machine's wall clock is."""

    working = False

    def __init__(self, scheduler, name):
        super().__init__()
        self.name = name
        self.ready = deque()
        self.tasks = {}
        self.skew = 0.0
        self.paused = False
        self.on_turn = None
        self._scheduler = scheduler

    def time(self):
        return self._scheduler.now

    def wall(self):
        return NOON + self._scheduler.now + self.skew

    def real_work(self, *, if_connected):
        return nullcontext()

    def call_soon(self, callback, *args, context=None):
        self.ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._scheduler.timers, (when, next(self._scheduler.numbers), self, timer))
        return timer

    def create_task(self, coro, **options):
        task = _Task(next(self._scheduler.numbers), coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def run_in_executor(self, executor, function, *args):
        async def work():
            await asyncio.sleep(self._scheduler.random.choice(_TURN_SECONDS))
            return function(*args)

        return self.create_task(work())

    def call_exception_handler(self, context):
        if self in self._scheduler.loops:
            self._scheduler.on_error(self, context)

    def __del__(self):
        """It has nothing to close."""


class _Task(asyncio.Task):
    """asyncio keeps tasks in sets, whose order must not depend on addresses."""

    def __init__(self, number, *args, **options):
        self._number = number
        super().__init__(*args, **options)

    def __hash__(self):
        return self._number


class Scheduler:
    def __init__(self, seed, on_error):
        self.random = random.Random(f"scheduler {seed}")
        self.now = 0.0
        self.turns = 0
        self.loops = []
        self.running = None
        self.timers = []
        self.numbers = itertools.count()
        self.on_error = on_error
        self._seed = seed
        self._killed = []  # freeing one would run its `finally` blocks

    def new_loop(self, name):
        self.loops.append(loop := Loop(self, name))
        virtual_clocks[loop] = loop
        return loop

    def kill(self, loop):
        self.loops.remove(loop)
        self._killed.append(loop)

    def run(self, is_done):
        while not is_done():
            while self.timers and self.timers[0][0] <= self.now:
                _, _, loop, timer = heapq.heappop(self.timers)
                loop.ready.append(timer)
            if runnable := [loop for loop in self.loops if loop.ready and not loop.paused]:
                self._take_turn(self.random.choice(runnable))
            else:
                self.now = self.timers[0][0]

    def _take_turn(self, loop):
        self.running = loop
        asyncio._set_running_loop(loop)
        try:
            for _ in range(len(loop.ready)):
                if not (handle := loop.ready.popleft()).cancelled():
                    handle._run()
                    if loop.paused or loop not in self.loops:
                        break
            if loop.on_turn:
                loop.on_turn()
        finally:
            asyncio._set_running_loop(None)
        self.turns += 1
        self.now += self.random.choice(_TURN_SECONDS)

    def install(self):
        """From now on, every clock and every source of randomness follows the seed."""
        time.time = lambda: self.running.wall()
        time.monotonic = lambda: self.now
        time.thread_time = lambda: 0.0
        os.urandom = random._urandom = random.Random(f"entropy {self._seed}").randbytes
        os.getpid = lambda: 1
        os.uname = lambda: os.uname_result(("Linux", "simulated", "", "", ""))
        random.seed(self._seed)
        sys.set_asyncgen_hooks(None, lambda generator: self.running.create_task(generator.aclose()))
        gc.disable()  # a collection would run the `finally` blocks of killed processes
