"""`run --chaos`: kills working agents at random, to show that they come back."""

from __future__ import annotations

import asyncio
import random
from collections import Counter

from runtime.control import Operations, answers
from runtime.control import operations as ops

from ._exit import kind_of
from ._terminal import styled, tell

MOST_KILLS = 2  # of one agent: well inside its restart budget, so that the run still completes
_PAUSE = (0.3, 1.5)


class Chaos:
    """The killer of one run's agents. It picks them from the events that it is given."""

    EVENTS = ("model_started", "agent_crashed", "agent_finished")

    def __init__(self) -> None:
        self._working: dict[str, str] = {}  # task -> key; keys are reused, so kills are counted by task
        self._kills: Counter[str] = Counter()
        self._returned: dict[str, str] = {}  # those that are back, and are spared until they have text to lose
        self._has_victim = asyncio.Event()

    def hear(self, event: answers.Event) -> None:
        task, key = event["task"], event["key"]
        if event["type"] not in self.EVENTS or task is None or key is None:
            return
        if event["type"] != "model_started":
            self._working.pop(task, None)
            self._returned.pop(task, None)
        elif self._kills[task] == 0:
            self._expose(task, key)
        elif self._kills[task] < MOST_KILLS:
            self._returned[task] = key

    def hear_text(self, event: answers.Event) -> None:
        if event["type"] == "text" and (task := event["task"]) and (key := self._returned.pop(task, None)):
            self._expose(task, key)

    def _expose(self, task: str, key: str) -> None:
        self._working[task] = key
        self._has_victim.set()

    async def strike(self, runtime: Operations) -> None:
        """Until cancelled. The first kill comes as the first model call begins, so that a short run has one too."""
        while True:
            while not self._working:
                self._has_victim.clear()
                await self._has_victim.wait()
            task = random.choice(list(self._working))
            if await self._kill(runtime, task, self._working.pop(task)):
                await asyncio.sleep(random.uniform(*_PAUSE))

    async def _kill(self, runtime: Operations, task: str, key: str) -> bool:
        try:
            await runtime.perform(ops.Kill(key))
        except Exception as error:
            if kind_of(error) is None:
                raise
            return False  # it finished first
        self._kills[task] += 1
        back = self._working.pop(task, None) or self._returned.pop(task, None)  # its restart may outrun the answer
        if back and self._kills[task] < MOST_KILLS:
            self._returned[task] = back
        tell(styled(f"chaos: killed {key}", "yellow"))
        return True
