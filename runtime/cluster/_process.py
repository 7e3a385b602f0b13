"""A worker's process: the Ray actor, and the head's handle on it."""

from __future__ import annotations

import asyncio
import os
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import RayError

from runtime._serving import outcome_of
from runtime.cluster._exchange import WorkerEndpoint
from runtime.cluster._link import CALL_FAILED, LinkClosed
from runtime.cluster._worker import Worker
from runtime.control import Operation

A = TypeVar("A")

STOP_SECONDS = 5.0  # besides a drain
_TICK = 0.25


class BeamtreeWorker:
    """The Ray actor. Its methods run on Ray's threads, so `query` answers while the runtime's loop is blocked."""

    def __init__(self) -> None:
        self._worker = Worker()
        self._endpoint = WorkerEndpoint(self._worker.link)
        self._loop = asyncio.new_event_loop()
        self._heard = threading.Event()
        threading.Thread(target=self._loop.run_forever, name="beamtree", daemon=True).start()
        threading.Thread(target=self._end_without_head, name="beamtree-deadman", daemon=True).start()

    def hello(self) -> None:
        pass

    def exchange(self, number: int, batch: bytes) -> bytes:
        self._heard.set()
        return asyncio.run_coroutine_threadsafe(self._endpoint.exchange(number, batch), self._loop).result()

    def stop(self) -> None:
        asyncio.run_coroutine_threadsafe(self._worker.stop(), self._loop).result()

    def query(self, operation: Operation[Any]) -> object:
        return asyncio.run(outcome_of(lambda: self._worker.perform(operation), CALL_FAILED))  # Ray logs what is raised

    def _end_without_head(self) -> None:
        """Ray ends a worker whose head is gone, unless the raylet that would do so has died, or cannot hear of it."""
        silence = 0.0
        while (config := self._worker.config) is None or silence < 2 * config.journal.lease:
            time.sleep(_TICK)
            if self._worker.contact.orphaned:
                os._exit(1)
            silence = 0 if config is None or self._heard.is_set() else silence + _TICK
            self._heard.clear()
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(self._worker.stop_without_head(), self._loop).result(STOP_SECONDS)
        os._exit(1)


class WorkerProcess:
    """The head's handle on a Ray actor, which ends with the head. A call that finds it dead raises LinkClosed."""

    def __init__(self, *, cpus: int) -> None:
        options = {"num_cpus": cpus, "scheduling_strategy": "SPREAD", "enable_task_events": False}
        threads = {"max_concurrency": 4, "concurrency_groups": {"queries": 4}}
        self._actor: Any = cast("Any", ray.remote)(**options, **threads)(BeamtreeWorker).remote()

    async def wait_placed(self) -> None:
        await _answer(self._actor.hello.remote)

    async def exchange(self, number: int, batch: bytes) -> bytes:
        return cast("bytes", await _answer(self._actor.exchange.remote, number, batch))

    async def query(self, operation: Operation[A]) -> A:
        """For the operations that only read. From any thread."""
        outcome = await _answer(self._actor.query.options(concurrency_group="queries").remote, operation)
        if isinstance(outcome, Exception):
            raise outcome
        return cast("A", outcome)

    async def stop(self, within: float) -> None:
        """Let it drain and stop, if it can."""
        with suppress(LinkClosed, TimeoutError):
            async with asyncio.timeout(within):
                await _answer(self._actor.stop.remote)

    async def kill(self) -> None:
        """It needs nothing of the worker's loop, so it ends one that is blocked."""
        await asyncio.to_thread(ray.kill, self._actor)


def is_own_node_alive() -> bool:
    """Once Ray has marked it dead, this process can never start a worker again. It blocks."""
    own = ray.get_runtime_context().get_node_id()
    return any(node["Alive"] and node["NodeID"] == own for node in cast("Any", ray.nodes)())


async def _answer(method: Callable[..., Any], *args: object) -> object:
    try:
        return await method(*args)
    except RayError as error:
        raise LinkClosed(textwrap.shorten(str(error), 350)) from None
