"""Two workers share one real head, over links joined in memory."""

import asyncio
import math
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from runtime import Runtime
from runtime.calls import SPENT, AccountLimit, Claim, Spend
from runtime.cluster._head_service import HeadService
from runtime.cluster._link import Link
from runtime.cluster._pool import WorkerHandle, WorkerPool
from runtime.cluster._protocol import Identity, ToHead
from runtime.cluster._remote import RemoteAdmission, RemoteBudget
from runtime.cluster._router import Router
from runtime.cluster._setup import Setup
from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from runtime.journal import Accept, Finish
from runtime.providers import Denial, Permit, ProviderSettings, Ticket, TicketOutcome
from runtime.sessions import Result
from supervisors import ChildSpec
from tests.cluster.rig import joined


class Worker:
    def __init__(self, service):
        self.service = service
        self.link = Link(SimpleNamespace(waiting=lambda *news: self.admission.tell(*news)))
        self.admission, self.budget = RemoteAdmission(self.link), RemoteBudget(self.link)
        self.told = []

    def ask(self, id, **options):
        return asyncio.ensure_future(self.admission.acquire(Ticket(id, "main", "m", **options), self.told.append))

    def settle(self, id, *outcome):
        self.admission.settle(Ticket(id, "main", "m"), TicketOutcome(*outcome))


@asynccontextmanager
async def two_workers(**limits):
    provider = ProviderSettings(base_url="http://127.0.0.1:1/v1", **limits)
    async with Runtime(providers={"main": provider}) as head, AsyncExitStack() as stack:
        workers = [Worker(HeadService(name, head._tree, lambda runs: None)) for name in ("one", "two")]
        for worker in workers:
            await stack.enter_async_context(joined(worker.service.link, worker.link))
            stack.callback(worker.service.close)
        yield workers


async def test_a_retry_after_that_one_worker_hears_pauses_the_other():
    async with two_workers() as (one, two):
        await one.ask("refused")
        one.settle("refused", "rate_limited", "slow down", 30.0)
        await one.ask("behind the news", patience=0)
        denial = await two.ask("next", patience=1)
    assert (type(denial), denial.kind) == (Denial, "rate_limited")


async def test_failures_on_one_worker_open_the_breaker_for_the_other():
    async with two_workers() as (one, two):
        for n in range(50):
            if isinstance(await one.ask(str(n), patience=0), Denial):
                break
            one.settle(str(n), "server_error", "down")
        denial = await two.ask("next", patience=0)
    assert (type(denial), denial.kind) == (Denial, "circuit_open")


async def test_a_lost_workers_permit_goes_to_the_worker_that_waits():
    async with two_workers(max_concurrent=1) as (one, two):
        await one.ask("first")
        second = two.ask("second")
        while not two.told:
            await asyncio.sleep(0)
        assert (two.told, second.done()) == (["queue"], False)
        one.service.close()
        assert isinstance(await second, Permit)


async def test_a_reservation_granted_as_its_caller_gives_up_comes_back():
    claim, limit = Claim(1, 1, 1), Spend(1, 100, 100)
    async with two_workers() as (one, two):
        abandoned = asyncio.ensure_future(one.budget.reserve(claim, limit))
        while not one.service._reservations:
            await asyncio.sleep(0)
        abandoned.cancel()
        with pytest.raises(asyncio.CancelledError):
            await abandoned
        assert (await two.budget.reserve(claim, limit)).claim == claim


async def test_a_lost_worker_frees_its_share_of_an_accounts_budget_for_a_call_that_waits():
    unlimited, acme = Spend(math.inf, math.inf, math.inf), AccountLimit("acme", Spend(2, math.inf, math.inf))
    claim = Claim(1, 1, 1)
    async with two_workers() as (one, two):
        sent, _ = [await one.budget.reserve(claim, unlimited, acme) for _ in range(2)]
        await sent.charge()
        waiting = [asyncio.ensure_future(each.budget.reserve(claim, unlimited, acme)) for each in (one, two)]
        for each in (one, two):
            await each.link.call(ToHead.heartbeat, 0)
        one.service.close()
        (await waiting[1]).settle(claim.most)
        waiting[0].cancel()
        with pytest.raises(BeamtreeError, match="for account 'acme', with 2 steps spent"):
            await two.budget.reserve(claim, unlimited, acme)


async def test_a_lost_worker_has_spent_all_that_it_may_have_sent_and_nothing_that_only_waited():
    limit = Spend(10, 1000, math.inf)
    async with two_workers() as (one, two):
        _, sent, refused, settled = [await one.budget.reserve(Claim(size, size, size), limit) for size in (1, 2, 4, 8)]
        for each in (sent, refused, settled):
            await each.charge()
        refused.refund()
        settled.settle(Spend(1, 10))
        await one.link.call(ToHead.heartbeat, 0)
        one.service.close()
        assert (await two.budget.reserve(Claim(0, 1000, 1), limit)).claim.output_tokens == 1000 - 4 - 10
        stored = await two.service._services.journal.values("", SPENT)
        assert [float(each) for each in stored.values()] == [2, 14]


@pytest.mark.parametrize("refusal", ["stopped", "draining"])
async def test_a_client_never_hears_that_a_worker_is_stopping_while_the_daemon_goes_on(refusal):
    async def perform(operation):
        if refusals:
            raise BeamtreeError(refusals.pop(), ".")
        return "its result"

    refusals = [refusal]
    async with Runtime(resume=False) as head, joined(link := Link(None), Link(SimpleNamespace(perform=perform))):
        pool = WorkerPool(head._tree, Setup.gather(head._config, remote=False))
        pool.add(WorkerHandle(1, None, link, identity=Identity("its leases", "host", 1)))
        assert await Router(pool).perform(ops.Wait("r")) == "its result"
        refusals.append(refusal)
        pool.tree.sessions.begin_drain()
        with pytest.raises(BeamtreeError) as heard:
            await Router(pool).perform(ops.Wait("r"))
        assert heard.value.kind == refusal


@pytest.mark.ray  # only to import it
async def test_a_follower_hears_an_ending_that_its_worker_committed_and_died_before_telling():
    from runtime.cluster._reassigner import Reassigner

    async with Runtime(resume=False) as head:
        pool = WorkerPool(head._tree, Setup.gather(head._config, remote=False))
        pool.watch((None, "r"), +1)
        result = Result(id="r", session="s", status="completed", output="done").model_dump_json()
        await pool.tree.services.journal.commit(None, Accept("r", "s", "{}"), Finish("r", "completed", result))
        with head.events(run="r") as events:
            await head.start_child(ChildSpec(Reassigner, None, (pool,)))
            dead = SimpleNamespace(kill=lambda: asyncio.sleep(0))
            pool.lost.put_nowait(WorkerHandle(1, dead, Link(None), identity=Identity("its leases", "host", 1)))
            assert [(event.type, event.data["status"]) async for event in events] == [("run_finished", "completed")]
