"""A real worker whose answers from the head arrive late, as they do after a pause."""

import asyncio
import pickle
from contextlib import asynccontextmanager

import pytest

from runtime import Role, Runtime
from runtime.cluster._exchange import WorkerEndpoint, exchange_batches
from runtime.cluster._head_service import HeadService
from runtime.cluster._protocol import ToWorker
from runtime.cluster._setup import Setup
from runtime.cluster._worker import Worker
from runtime.config import Config
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import Gate
from tests.support.remote_wire import served
from tests.support.waiting import until

LEASE = 0.25
PAID = []


async def pay() -> str:
    PAID.append("once")
    return "paid"


@asynccontextmanager
async def delaying(model, question):
    """The worker, and the gate before the batch that answers the first of its calls to hold `question`."""
    worker, pause, asked = Worker(), Gate(), []
    endpoint = WorkerEndpoint(worker.link)

    async def exchange(number, batch):
        if asked and not pause.arrivals and any(each[1:3] == (asked[0], "") for each in unpacked(batch)):
            await pause()
        reply = await endpoint.exchange(number, batch)
        asked.extend(each[1] for each in unpacked(reply) if question in repr(each))
        return reply

    setup = {"roles": {"clerk": Role(tools=[f"{__name__}:pay"])}, "resume": False}
    async with served(model) as wire, Runtime(Config(journal={"lease": LEASE}), model=wire, **setup) as head:
        service = HeadService("worker-1", head._tree, lambda runs: None)
        carrier = asyncio.create_task(exchange_batches(service.link, exchange))
        await service.link.call(ToWorker.start, Setup.gather(head._config, remote=False), "its head")
        try:
            yield worker, pause
        finally:
            pause.open()
            await worker.stop()
            carrier.cancel()
            service.close()


def unpacked(batch):
    return pickle.loads(batch) if batch else []


@pytest.mark.parametrize(("question", "begun"), [("'acquire'", (0, 0)), ("intended", (1, 0))], ids=["model", "tool"])
async def test_a_late_permit_or_commit_begins_nothing_until_the_head_has_been_heard_from_again(question, begun):
    PAID.clear()
    model = ScriptedModel([tool_call("pay"), "done"])
    async with delaying(model, question) as (worker, pause):
        await worker.perform(ops.Submit("go", role="clerk", id="r"))
        await pause.reached()
        await asyncio.sleep(LEASE)
        confirm, worker.contact.confirm = worker.contact.confirm, lambda until: None  # the head has given it up
        pause.open()
        await until(lambda: worker.contact._confirmed._waiters or (len(model.requests), len(PAID)) != begun)
        assert (len(model.requests), len(PAID)) == begun

        worker.contact.confirm = confirm  # or it was only slow
        assert ((await worker.perform(ops.Wait("r")))["output"], PAID) == ("done", ["once"])
