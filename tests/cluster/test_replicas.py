"""A real head's runtime and real workers as replicas on its SQLite, over links joined in memory."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from registry import Key
from runtime import BeamtreeError, Role
from runtime._assembly import Parts
from runtime._runtime import HostedRuntime
from runtime.cluster._exchange import WorkerEndpoint, exchange_batches
from runtime.cluster._head_service import HeadService
from runtime.cluster._pool import WorkerHandle, WorkerPool
from runtime.cluster._protocol import ToWorker
from runtime.cluster._router import Router
from runtime.cluster._setup import Setup
from runtime.cluster._worker import Worker
from runtime.config import Config
from runtime.control import operations as ops
from runtime.journal import Mail, Watch
from runtime.workflows import Context
from supervisors import ChildSpec
from tests.support.waiting import until


async def echo(task: str, ctx: Context) -> str:
    return await ctx.receive("word")


async def tell(task: str, ctx: Context) -> str:
    await ctx.send(task, "by mail", topic="word")
    return "told"


class Cluster:
    def __init__(self, stack):
        self._stack = stack
        self.workers, self.written = {}, []

    async def start(self, lease):
        roles = {name: Role(body=f"{__name__}:{name}") for name in ("echo", "tell")}
        parts = Parts(place=lambda session: self.pool.replica_for(session))
        head = HostedRuntime(Config(journal={"lease": lease}), parts=parts, roles=roles, resume=False)
        self.head = await self._stack.enter_async_context(head)
        self.pool = WorkerPool(head.tree, Setup.gather(head.config, remote=False))
        self.perform, self.journal = Router(self.pool).perform, head.tree.services.journal
        run = self.journal._store.run

        def noting(batch):
            self.written += [type(write) for each in batch.operations for write in getattr(each, "writes", ())]
            return run(batch)

        self.journal._store.run = noting

    async def add_worker(self):
        worker, service = Worker(), HeadService("worker", self.head.tree, lambda runs: None)
        endpoint = WorkerEndpoint(worker.link)
        self._stack.callback(service.close)
        self._stack.callback(asyncio.create_task(exchange_batches(service.link, endpoint.exchange)).cancel)
        identity = await service.link.call(ToWorker.start, self.pool.setup, self.pool.replicas.own.name)
        self._stack.push_async_callback(worker.stop)
        self.pool.add(peer := WorkerHandle(len(self.workers), None, service.link, service.runs, identity))
        self.workers[peer] = worker
        views = [self.pool.replicas, *(each._tree.services.replicas for each in self.workers.values())]
        await until(
            lambda: all(sum(x.resumes for x in (y.own, *y.others.values())) == len(self.workers) for y in views)
        )
        return peer


@asynccontextmanager
async def cluster_of(workers, lease=600):
    async with AsyncExitStack() as stack:
        await (cluster := Cluster(stack)).start(lease)
        for _ in range(workers):
            await cluster.add_worker()
        yield cluster


async def test_a_head_takes_no_session_even_with_no_worker_to_give_it_to():
    async with cluster_of(0) as cluster:
        with pytest.raises(BeamtreeError, match="no worker is up"):
            await cluster.head.submit("x", role="echo", session="s")
        suppressed = asyncio.ensure_future(cluster.head.tree.sessions.commands.suppress("s", "echo", "a freeze"))
        peer = await cluster.add_worker()
        await suppressed
        assert (await cluster.journal.owner("s"), cluster.head.tree.sessions.directory.sessions) == (peer.owner, {})


async def test_a_head_with_no_worker_passes_work_to_a_plain_runtime():
    async with cluster_of(0) as cluster, HostedRuntime(cluster.head.config, parts=Parts(cluster.journal)) as plain:
        await until(cluster.pool.replicas.successor)
        await cluster.perform(ops.Submit("x", role="echo", id="r", session="s"))
        waiting = asyncio.ensure_future(cluster.perform(ops.Wait("r")))
        await cluster.head.send("r", "hello", topic="word")
        assert (await waiting)["output"] == "hello"
        assert await cluster.journal.owner("s") == plain.tree.services.replicas.own.name


async def test_a_head_needs_no_mail_or_watch_for_its_own_workers_and_they_reach_each_other_by_mail():
    async with cluster_of(2) as cluster:
        for id in ("a", "b"):
            await cluster.perform(ops.Submit("x", role="echo", id=id, session=id))
        with cluster.head.tree.services.bus.progress.following("a", lambda change: None):
            waiting = asyncio.ensure_future(cluster.head.tree.sessions.wait("a"))
            await cluster.head.send("a", "over the link", topic="word")
            assert (await waiting).output == "over the link"
        assert {Mail, Watch}.isdisjoint(cluster.written)

        [other] = [peer for peer in cluster.workers if peer is not cluster.pool.runs.where("b")]
        await other.link.call(ToWorker.perform, ops.Submit("b", role="tell"))
        assert ((await cluster.perform(ops.Wait("b")))["output"], Mail in cluster.written) == ("by mail", True)


async def test_one_worker_hands_over_to_another_but_none_does_when_all_drain():
    async with cluster_of(3) as cluster:
        await cluster.perform(ops.Submit("x", role="echo", id="r", session="s"))
        cluster.pool.remove(first := cluster.pool.runs.where("r"))
        await cluster.workers[first].stop()
        await until(partial(cluster.pool.runs.where, "r"))
        second = cluster.pool.runs.where("r")

        assert await second.link.call(ToWorker.drain, 5)
        assert "r" in second.runs
        cluster.head.tree.sessions.begin_drain()
        for refused in (ops.Submit("x", role="echo"), ops.Submit("x", role="echo", session="s")):
            with pytest.raises(BeamtreeError, match="stopping"):
                await cluster.perform(refused)


async def test_a_worker_that_does_not_hear_from_its_head_lets_its_leases_and_its_row_run_out():
    """The journal stays within its reach, as PostgreSQL would."""
    async with cluster_of(1, lease=0.5) as cluster:
        [(peer, worker)] = cluster.workers.items()
        await cluster.perform(ops.Submit("x", role="echo", id="r", session="s"))
        await until(lambda: worker._tree.services.registry.lookup(Key("s", "echo")))
        confirm, worker.contact.confirm = worker.contact.confirm, lambda until: None
        await until(lambda: not cluster.pool.is_listed(peer))
        while await cluster.journal.owner("s"):
            await asyncio.sleep(0.02)
        worker.contact.confirm = confirm
        await until(lambda: cluster.pool.is_listed(peer))


@pytest.mark.ray  # only to import it
async def test_a_worker_that_reaches_its_head_but_not_the_journal_is_given_up(monkeypatch):
    from runtime.cluster import _proxy

    worker = Worker()
    process = SimpleNamespace(wait_placed=partial(asyncio.sleep, 0), exchange=WorkerEndpoint(worker.link).exchange)
    monkeypatch.setattr(_proxy, "WorkerProcess", lambda cpus: process)
    async with cluster_of(0, lease=1) as cluster:
        member = await cluster.head.start_child(
            ChildSpec(_proxy.WorkerProxy, None, (cluster.pool, 1, 0), restart="temporary")
        )
        [peer] = (await until(lambda: cluster.pool.ready)).values()
        await until(lambda: peer.was_listed)
        monkeypatch.setattr(worker._tree.services.replicas, "renew", asyncio.Event().wait)
        assert "cannot reach the journal" in str(await member.wait())
        assert cluster.pool.ready == {}
        worker._running.cancel()
        worker._heartbeats.cancel()
