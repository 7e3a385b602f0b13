"""Providers' limits are divided among replicas, and a pause holds in all of them."""

import asyncio
import json
from functools import partial

import pytest

from runtime import BeamtreeError
from runtime.cli._dump import _provider_row
from runtime.config import Config
from runtime.control import operations as ops
from runtime.journal import MISSED
from runtime.providers import ProviderSettings, Share
from runtime.testing import ScriptedModel, fault
from tests.replicas.rig import replicas_of
from tests.replicas.shop import now
from tests.support.agents import task_of
from tests.support.waiting import until

KEYS = {"acme": "sk-acme-secret", "globex": "sk-globex-secret"}


class Server:
    """A task that is a number is refused once, with that Retry-After."""

    def __init__(self):
        self.arrivals = []
        self.refused = set()

    def respond(self, request):
        self.arrivals.append(now())
        if (task := task_of(request)).isdigit() and task not in self.refused:
            self.refused.add(task)
            return fault("rate_limited", retry_after=float(task))
        return "ok"

    def options(self, names=("p",), **settings):
        providers = {name: ProviderSettings(wire=ScriptedModel(self.respond), **settings) for name in names}
        return {"providers": providers, "model": f"{names[0]}/m"}

    async def take_load(self, replicas, seconds=60, task="hi", **options):
        """How many requests arrive in that time, from replicas that always have one more."""

        async def ask(rt):
            while True:
                await rt.complete(task, **options)

        before, tasks = len(self.arrivals), [asyncio.create_task(ask(rt)) for rt in replicas]
        await asyncio.sleep(seconds)
        for each in tasks:
            each.cancel()
        await asyncio.wait(tasks)
        return len(self.arrivals) - before


@pytest.fixture
def server():
    return Server()


def row_of(rt, name="p"):
    return next(each for each in rt.tree.services.providers.snapshot() if each.name == name)


async def refusal(rt, task="hi", **options):
    with pytest.raises(BeamtreeError) as caught:
        await rt.complete(task, **options)
    assert caught.value.kind == "rate_limited"
    return caught.value.message


def record_notices(rt):
    notices, heard = replicas_of(rt).notices, []
    for topic in ("pauses", "pauses_wanted"):
        notices.listen(topic, lambda *args: heard.append(args))
    return heard


async def test_a_retry_after_pauses_that_key_in_the_others_and_in_one_that_starts_later(fleet, server):
    options = server.options(("p", "spare"), max_wait=0)
    a, b = await fleet.start(**options), await fleet.start(skew=5000, **options)
    await refusal(a, "600")
    await until(lambda: row_of(b).paused_for)
    assert "another replica" in await refusal(b)
    await fleet.stop(a)
    late = await fleet.start(skew=-5000, **options)
    await refusal(late)
    assert all(570 < row_of(rt).paused_for <= 600 for rt in (b, late))
    assert len(server.arrivals) == 1
    await late.complete("hi", model="spare/m")


async def test_calls_wait_out_anothers_pause_which_is_told_once(virtual_fleet, server):
    a, b, c = [await virtual_fleet.start(**server.options()) for _ in range(3)]
    heard, first = record_notices(c), asyncio.create_task(a.complete("100"))
    await asyncio.sleep(0.01)
    await asyncio.gather(first, b.complete("hi"), c.complete("hi"))
    assert [round(at - server.arrivals[0]) for at in server.arrivals] == [0, 100, 100, 100]
    await asyncio.sleep(60)
    assert len(heard) == 1


async def test_a_run_that_a_new_replica_resumes_makes_no_call_during_a_pause(virtual_fleet, server):
    options = server.options()
    bystander = await virtual_fleet.start(resume=False, **options)
    old = await virtual_fleet.start(**options)
    waiting = asyncio.create_task(bystander.complete("100"))
    await asyncio.sleep(1)
    run = await old.submit("hi", role="researcher")
    await virtual_fleet.kill(old)
    await asyncio.sleep(30)
    notices = replicas_of(bystander).notices
    notices.send_or_drop = partial(asyncio.get_running_loop().call_later, 0.5, notices.send_or_drop)  # it is slow
    new = await virtual_fleet.start(**options)
    assert (await (await new.attach(run.id)).result()).output == "ok"
    await waiting
    assert [round(at - server.arrivals[0]) for at in server.arrivals] == [0, 100, 100]


async def test_an_accounts_pause_holds_only_for_its_key_which_no_notice_or_row_has(virtual_fleet, server):
    options = server.options(max_wait=0, account_key_function=KEYS.get)
    a, b = await virtual_fleet.start(**options), await virtual_fleet.start(**options)
    heard = record_notices(b)
    await refusal(a, "600", account="acme")
    await until(lambda: heard)
    await refusal(b, account="acme")
    await b.complete("hi", account="globex")
    assert not row_of(b).paused_for
    assert "secret" not in json.dumps(heard) + replicas_of(a).own.model_dump_json()


async def test_a_pause_is_found_after_a_missed_notice_and_kept_for_a_provider_that_comes_later(virtual_fleet, server):
    a = await virtual_fleet.start(**server.options(max_wait=0))
    b = await virtual_fleet.start()
    listeners = replicas_of(b).notices._listeners
    deaf = listeners.pop("pauses")
    await refusal(a, "600")
    await asyncio.sleep(100)
    listeners["pauses"] = deaf
    replicas_of(b).notices.hear(json.dumps([[MISSED]]))
    await asyncio.sleep(100)
    await b.reload(Config(providers=server.options()["providers"]))
    assert round(row_of(b).paused_for) == 400


@pytest.mark.parametrize(
    "limit",
    [
        {"requests_per_minute": 30},
        {"key_limits": {"requests_per_minute": 30}},
        {"models": {"m": {"requests_per_minute": 30}}},
    ],
)
async def test_a_rate_holds_over_all_replicas_and_shares_grow_back(virtual_fleet, server, limit):
    a, b, c = [await virtual_fleet.start(**server.options(**limit)) for _ in range(3)]
    await virtual_fleet.start(**server.options(("unrelated",)))
    assert 30 <= await server.take_load([a, b, c]) <= 33
    await virtual_fleet.stop(c)
    assert 28 <= await server.take_load([a, b]) <= 32
    await virtual_fleet.kill(b)
    await asyncio.sleep(virtual_fleet.lease + 1)
    assert 30 <= await server.take_load([a]) <= 31


async def test_a_request_above_its_share_of_the_tokens_still_goes_and_the_rate_holds(virtual_fleet, server):
    replicas = [await virtual_fleet.start(**server.options(tokens_per_minute=1000)) for _ in range(3)]
    each = (await replicas[0].complete(task := "word " * 600)).usage.tokens
    assert 1000 / 3 < each < 1000
    assert 9000 <= each * await server.take_load(replicas, 10 * 60, task) <= 10_000 + 3 * each


async def test_a_temporary_or_draining_replica_has_a_share_only_while_it_makes_calls(virtual_fleet, server):
    options = server.options(requests_per_minute=30)
    a, draining = await virtual_fleet.start(**options), await virtual_fleet.start(**options)
    temporary = await virtual_fleet.start(resume=False, **options)
    await draining.drain()
    await asyncio.sleep(1)
    assert row_of(a).requests_per_minute == 30
    assert 29 <= await server.take_load([a, draining, temporary]) <= 33
    assert row_of(a).requests_per_minute == 10
    await asyncio.sleep(11)
    assert row_of(a).requests_per_minute == 30


async def test_dump_shows_the_share(fleet, server):
    options = server.options(requests_per_minute=1, tokens_per_minute=9000, max_concurrent=8)
    replicas = [await fleet.start(**options) for _ in range(3)]
    await until(lambda: all(row_of(rt).shared_among == 3 for rt in replicas))
    rows = [(await rt.tree.operations.perform(ops.Dump()))["providers"][0] for rt in replicas]
    assert sorted(row["concurrency"] for row in rows) == [2, 3, 3]
    line = " ".join(_provider_row(rows[0]))
    assert "0.33 requests/min, 3,000 tokens/min" in line
    assert "shared by 3 replicas" in line


def test_places_add_up_to_the_limit_unless_that_would_leave_one_with_none():
    for among in range(1, 8):
        for places in range(1, 20):
            shares = [Share(among, rank).of_places(places) for rank in range(among)]
            assert (sum(shares), min(shares) >= 1) == (max(places, among), True)
