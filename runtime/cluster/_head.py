"""The head, as the daemon runs it.

_root
└─ _cluster (one_for_one)   started last, so that workers stop while the journal and the providers still answer
    ├─ _worker/1 ...   each stands for a worker's whole tree
    └─ _keeper         gives its workers the sessions that lost workers and other replicas leave
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from actors import ActorDied, Reason
from runtime._assembly import Parts, Tree
from runtime._descriptors import allow_many_sockets
from runtime._keys import system_key
from runtime._runtime import HostedRuntime
from runtime.cluster._link import LinkClosed
from runtime.cluster._operations import ClusterOperations
from runtime.cluster._pool import WorkerHandle, WorkerPool
from runtime.cluster._process import is_own_node_alive
from runtime.cluster._protocol import ToWorker
from runtime.cluster._proxy import START_SECONDS, proxy_spec
from runtime.cluster._ray import Placement
from runtime.cluster._reassigner import Reassigner
from runtime.cluster._router import Router
from runtime.cluster._setup import Setup
from runtime.config import Config, load_config
from runtime.control import LocalOperations, Operations, exporting_spans
from runtime.errors import BeamtreeError
from supervisors import ChildSpec, Supervisor, start_child

_WAIT_FOR_OTHERS = 15.0  # how long the start waits for more workers, once it has one
_ANSWER_MARGIN = 1.0
_CHECK_RAY_EVERY = 1.0


class Head:
    """The head of a cluster: its own runtime, and the pool of workers. The daemon runs it as it does a Runtime."""

    def __init__(self, config: Config, state_dir: Path, model: str | None, placement: Placement) -> None:
        self._config = config
        self._placement = placement
        parts = Parts(front=self._front, place=self._place)
        self._runtime = HostedRuntime(
            _without_servers(config), parts=parts, state_dir=state_dir, model=model, resume=False
        )
        self._reloading = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Operations]:
        allow_many_sockets()
        with exporting_spans():
            async with self._runtime as runtime:
                self._pool = WorkerPool(runtime.tree, self._setup(self._config))
                self._operations.pool.set_result(self._pool)
                _announce_through(Router(self._pool), runtime.tree)
                if self._config.path:
                    runtime.tree.operations.on_reload = self.reload
                try:
                    await start_child(runtime.tree.root, self._spec())
                    await self._wait_for_workers()
                    await runtime.tree.scheduler.start(runtime.tree.root, runtime.tree.sessions)
                    yield self._operations
                finally:
                    self._pool.tree.sessions.begin_drain()
                    self._pool.close()

    async def wait_stopped(self) -> None:
        """Raises ActorDied if the root supervisor dies, or Ray on this machine: only a new start mends either."""
        stopped = asyncio.ensure_future(self._runtime.wait_stopped())
        try:
            while not stopped.done():
                if not self._pool.ready and not await asyncio.to_thread(is_own_node_alive):
                    raise ActorDied("Ray", Reason.of(BeamtreeError("no_cluster", "its node on this machine is dead")))
                await asyncio.wait([stopped], timeout=_CHECK_RAY_EVERY)
            stopped.result()
        finally:
            stopped.cancel()

    async def reload(self) -> None:
        """A worker that is lost meanwhile, or is still starting, gets the new config when it starts."""
        async with self._reloading:
            path = self._config.path
            config = await asyncio.to_thread(load_config, path) if path else self._config
            await self._runtime.reload(_without_servers(config))
            self._pool.setup = await asyncio.to_thread(self._setup, config)
            await asyncio.gather(*map(self._reload, self._pool.ready.values()))

    async def drain(self, seconds: float | None = None) -> bool:
        if seconds is None:
            seconds = 0 if self._pool.tree.sessions.draining else self._runtime.config.runtime.drain
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        self._pool.tree.sessions.begin_drain()
        finished = all(await asyncio.gather(*(_drain(worker, seconds) for worker in self._pool.ready.values())))
        await self._pool.tree.operations.wait_answered(deadline - loop.time())
        return finished

    def _front(self, local: LocalOperations) -> Operations:
        self._operations = ClusterOperations(local)
        return self._operations

    def _place(self, session: str | None) -> str | None:
        """The config's actors start before there is a pool."""
        return self._pool.replica_for(session) if self._operations.pool.done() else None

    def _setup(self, config: Config) -> Setup:
        in_force = self._runtime.config.model_copy(update={"mcp": config.mcp})
        return Setup.gather(in_force, remote=self._placement.remote)

    def _spec(self) -> ChildSpec[Supervisor]:
        # On a private Ray nobody competes for CPUs, and a replacement need not wait for a paused worker's.
        cpus = int(self._placement.remote)
        children: list[ChildSpec[Any]] = [proxy_spec(self._pool, n + 1, cpus) for n in range(self._placement.workers)]
        children.append(ChildSpec(Reassigner, system_key("keeper"), (self._pool,)))
        return Supervisor.spec(system_key("cluster"), children, max_restarts=20)

    async def _wait_for_workers(self) -> None:
        try:
            async with asyncio.timeout(START_SECONDS):
                await self._pool.wait_started(1)
        except TimeoutError:
            remedy = "each needs a free CPU in Ray; see `ray status`"
            raise BeamtreeError("no_cluster", f"no worker was up in {START_SECONDS:g} s; {remedy}") from None
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_OTHERS):
                await self._pool.wait_started(self._placement.workers)
        self._operations.started = True

    async def _reload(self, worker: WorkerHandle) -> None:
        with suppress(LinkClosed):
            await worker.link.call(ToWorker.reload, self._pool.setup)


def _announce_through(router: Router, tree: Tree) -> None:
    """Subscribers are on the head, and the runs that they wake must wake on workers."""
    directory = tree.sessions.directory
    directory.announcer, directory.announces_all = router.announce, True
    tree.services.bus.on_subscribe = directory.note_subscriber


async def _drain(worker: WorkerHandle, seconds: float) -> bool:
    with suppress(LinkClosed, TimeoutError, BeamtreeError):
        async with asyncio.timeout(seconds + _ANSWER_MARGIN):
            return await worker.link.call(ToWorker.drain, seconds)
    return False


def _without_servers(config: Config) -> Config:
    """The head calls no tools."""
    return config.model_copy(update={"mcp": {}})
