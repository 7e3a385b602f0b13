"""A head in this process and two workers on Ray, behind the methods of `Runtime`.

A new process takes seconds, so that of a worker which stopped in good order serves the next one.
"""

import asyncio
import os
import pickle
from contextlib import AsyncExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import cloudpickle
import ray

from runtime import Runtime, Team
from runtime.cluster import _process, _proxy
from runtime.cluster._exchange import WorkerEndpoint
from runtime.cluster._head import Head
from runtime.cluster._ray import Placement
from runtime.cluster._setup import Setup
from runtime.cluster._worker import Worker
from runtime.control import operations as ops
from runtime.sessions import Ending, Report, Result
from tests.support.agents import Gate
from tests.support.media import uploads
from tests.support.ray import ENVIRONMENT, ray_cluster
from tests.support.remote_wire import served


class ReusableWorker(_process.BeamtreeWorker):
    def renew(self):
        async def end_all_tasks():
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        asyncio.run_coroutine_threadsafe(end_all_tasks(), self._loop).result()
        self._worker = Worker()
        self._endpoint = WorkerEndpoint(self._worker.link)


class ReusedProcess(_process.WorkerProcess):
    idle = []  # noqa: RUF012

    def __init__(self, *, cpus):
        self._stopped = False
        if self.idle:
            self._actor = self.idle.pop()
        else:
            super().__init__(cpus=cpus)

    async def wait_placed(self):
        await self._actor.renew.remote()

    async def stop(self, within):
        async with asyncio.timeout(within):
            await self._actor.stop.remote()
        self._stopped = True

    async def kill(self):
        if not self._stopped:
            await super().kill()

    def give_back(self):
        if self._stopped:
            self.idle.append(self._actor)


@contextmanager
def reusing_workers():
    """Starts Ray and connects to it."""
    paths = os.pathsep.join([str(Path(__file__).parents[2]), ENVIRONMENT["PYTHONPATH"]])
    variables = ENVIRONMENT | {"PYTHONPATH": paths, "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, variables),
        ray_cluster() as cluster,
        patch.object(_process, "BeamtreeWorker", ReusableWorker),
    ):
        cluster.first.wait_up()
        ray.init(cluster.address, _node_ip_address="127.0.0.2", log_to_driver=False)
        try:
            yield
        finally:
            ray.shutdown()


def _by_value(setup, protocol):
    """The roles of a config file name their code, but those of a test may hold lambdas."""
    return _load_setup, (cloudpickle.dumps([getattr(setup, each.name) for each in fields(setup)]),)


def _load_setup(data):
    return Setup(*pickle.loads(data))


class _RemoteGate:
    """A tool that is a `Gate` waits in the test's process."""

    def __init__(self, wire):
        self._wire = wire

    async def __call__(self):
        await self._wire.send(None, None, None)


class OnWorkers(Runtime):
    """Its `registry` is the head's."""

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            providers = {
                name: each.model_copy(update={"wire": each.wire and await stack.enter_async_context(served(each.wire))})
                for name, each in self._config.providers.items()
            }
            config = self._config.model_copy(update={"providers": providers})

            tools = (each for role in config.roles.values() for each in role.tools or ())
            for gate in {each.function for each in tools if isinstance(getattr(each, "function", None), Gate)}:
                gate.remote = await stack.enter_async_context(
                    served(SimpleNamespace(send=lambda *_, gate=gate: gate()))
                )
            stack.enter_context(patch.object(Gate, "__reduce_ex__", lambda gate, _: (_RemoteGate, (gate.remote,))))

            def new_process(cpus):
                processes.append(ReusedProcess(cpus=cpus))
                return processes[-1]

            processes = []
            stack.callback(lambda: [each.give_back() for each in processes])
            stack.enter_context(patch.object(Setup, "__reduce_ex__", _by_value))
            stack.enter_context(patch.object(_proxy, "WorkerProcess", new_process))
            self._head = Head(config, config.runtime.state_dir, None, Placement(2, remote=False))
            operations = await stack.enter_async_context(self._head.running())
            stack.push_async_callback(self._head.drain, 0)
            tree = self._head._runtime.tree
            self.registry, self._bus = tree.services.registry, tree.services.bus
            self._running = replace(tree, sessions=_Sessions(operations, self._head), operations=operations)
            self._stack = stack.pop_all()
        return self

    async def drain(self, seconds=None):
        return await self._head.drain(seconds)


class _Sessions:
    """What `Runtime` and `Run` ask of `Sessions`, as operations."""

    def __init__(self, operations, head):
        self._perform = operations.perform
        self._head = head
        self._pool = pool = head._pool
        self.commands = self.messages = self
        self.check_session_owner = pool.tree.sessions.check_session_owner
        self.shared_state = pool.tree.sessions.shared_state
        self.finished_event, self.spending = pool.tree.sessions.finished_event, pool.tree.sessions.spending
        self.result = pool.tree.sessions.result
        self.directory = SimpleNamespace(ending=lambda id: Ending(), session=lambda name: None)
        self.directory.environment = pool.tree.services

    async def submit(self, request, output):
        assert output is None, "no operation takes an output model"
        if not self._pool.watched:
            self._pool.watch((None, None), +1)  # for `Run.events`, which reads the head's bus
        given = request.model_dump(exclude_unset=True, exclude={"team"}) | {"team": request.team}
        given["history"] = [(each.role, each.text, uploads(each.attachments)) for each in request.history]
        given["attachments"] = uploads(request.attachments)
        if isinstance(request.team, Team):  # an operation names its team
            config, given["team"] = self._head._config, "inline"
            self._head._config = config.model_copy(update={"teams": {**config.teams, "inline": request.team}})
            await self._head.reload()
        return Result.model_validate(await self._perform(ops.Submit(**given))), Ending()

    async def wait(self, id):
        return Result.model_validate(await self._perform(ops.Wait(id)))

    async def cancel(self, id):
        return Result.model_validate(await self._perform(ops.Cancel(id)))

    async def report(self, id):
        return Report.model_validate(await self._perform(ops.Show(id)))

    async def steer(self, id, text, attachments):
        await self._perform(ops.Steer(id, text, uploads(attachments)))

    async def send(self, to, text, id, timeout, *, topic, attachments):
        await self._perform(ops.Send(text, run=to, id=id, topic=topic, attachments=uploads(attachments)))

    async def decide(self, id, approved, call_id=None, reason="", *, arguments=None):
        await self._perform(ops.Approve(id, call_id, arguments) if approved else ops.Deny(id, call_id, reason))

    async def suppress(self, session, target, reason, turns):
        await self._perform(ops.Suppress(session, target, reason, turns))

    async def release(self, session, target):
        await self._perform(ops.Release(session, target))
