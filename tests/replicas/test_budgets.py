"""The day's budgets and the accounts' hold across replicas."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest

from runtime import Limits, ProviderSettings, Role
from runtime.journal import MarkSent, Reserve, day_prefix
from runtime.model import Message, Reply, Usage
from runtime.testing import ScriptedModel, fault, hang
from tests.replicas.rig import fleet_in_memory, name_of
from tests.replicas.shop import now
from tests.support.agents import Gate, task_of
from tests.support.faults import NOON
from tests.support.waiting import until

HALF_A_DAY = 43_200
ONE_AT_A_TIME = {"limits": Limits(tokens_per_day=10_000), "roles": {"w": Role(max_output_tokens=6000)}}


async def outcomes(runs):
    return Counter(each.error.kind if each.error else each.status for each in await asyncio.gather(*runs))


async def steps(rt):
    return [(each.account, each.steps) for each in await rt.spending()]


def through(model, **settings):
    return {"model": "p/m", "providers": {"p": ProviderSettings(wire=model, **settings)}}


def agents_in(rt, status):
    return sum(rt.registry.snapshot(key).status == status for key in rt.registry.select(role="w"))


def pause(rt):
    """The others hear nothing of it until the result is called, as if its process were stopped."""
    journal, resumed = rt.tree.services.journal, asyncio.Event()
    renew, heartbeat = journal.renew, journal.heartbeat

    async def late(call, *args):
        await resumed.wait()
        return await call(*args)

    journal.renew, journal.heartbeat = lambda *args: late(renew, *args), lambda *args: late(heartbeat, *args)
    return resumed.set


@pytest.mark.parametrize("whose", ["runtime", "account", "both"])
async def test_of_many_calls_at_once_through_three_replicas_exactly_the_limit_run(fleet, whose):
    model, ten = ScriptedModel(lambda _: "ok", delay=0.01), Limits(steps_per_day=10)
    replicas = [await fleet.start(model=model, limits=Limits() if whose == "account" else ten) for _ in range(3)]

    def options(n):
        return {} if whose == "runtime" else {"account": "acme" if whose == "account" else str(n % 4), "limits": ten}

    runs = (replicas[n % 3].run("go", role="writer", **options(n)) for n in range(45))
    assert await outcomes(runs) == {"completed": 10, "budget_exceeded": 35}
    assert len(model.requests) == 10
    assert sum(count for _, count in await steps(replicas[0])) == (0 if whose == "runtime" else 10)


async def test_a_call_that_waits_for_another_replicas_is_woken_and_replicas_take_turns(fleet):
    gate = Gate()

    async def respond(request):
        await gate()
        return "ok"

    model = ScriptedModel(respond)
    a, b = [await fleet.start(model=model, **ONE_AT_A_TIME) for _ in range(2)]
    runs = [await a.submit("busy", role="w") for _ in range(10)]
    await gate.reached()
    await until(lambda: agents_in(a, "budget") == 9)
    cancelled, quiet = [await b.submit(task, role="w") for task in ("cancelled", "quiet")]
    await until(lambda: agents_in(b, "budget") == 2)
    await cancelled.cancel()
    began = now()
    gate.open()
    assert await outcomes(each.result() for each in (*runs, quiet)) == {"completed": 11}
    assert [task_of(each) for each in model.requests].index("quiet") <= 5
    assert now() - began < fleet.lease / 15  # no heartbeat was needed


async def test_a_dead_replicas_reservations_come_back_but_for_the_calls_that_it_had_sent(virtual_fleet):
    options = {"role": "w", "account": "acme", "limits": Limits(steps_per_day=5)}
    lost, model = ScriptedModel(lambda _: hang()), ScriptedModel(lambda _: "ok")
    a, b = [await virtual_fleet.start(**through(x, max_concurrent=2), roles={"w": Role()}) for x in (lost, model)]
    ids = [(await a.submit("go", **options)).id for _ in range(7)]
    await asyncio.sleep(1)
    ids.append((await b.submit("go", **options)).id)
    await virtual_fleet.kill(a)
    await asyncio.sleep(virtual_fleet.lease / 2)
    assert (await steps(b), model.requests) == ([("acme", len(lost.requests))], [])
    await asyncio.sleep(virtual_fleet.lease)
    assert (await steps(b), len(lost.requests) + len(model.requests)) == ([("acme", 5)], 5)
    assert (await outcomes([(await b.attach(id)).result() for id in ids]))["completed"] == len(model.requests) > 0


async def test_a_replica_that_comes_back_sends_nothing_on_a_reservation_that_went_to_another(virtual_fleet):
    options = {"role": "writer", "account": "acme", "limits": Limits(steps_per_day=1)}
    early, model = ScriptedModel([fault("rate_limited", retry_after=40), "too many"]), ScriptedModel(["ok"])
    a = await virtual_fleet.start(**through(early))
    b = await virtual_fleet.start(model=model, resume=False)  # so the run stays with the one that is paused
    first = await a.submit("go", **options)
    await asyncio.sleep(1)
    resume = pause(a)
    assert (await b.run("go", **options)).output == "ok"
    resume()
    assert (await first.result()).error.kind == "budget_exceeded"
    assert (len(early.requests), await steps(a)) == (1, [("acme", 1)])


async def test_a_paused_replicas_request_keeps_its_whole_share_until_it_settles(virtual_fleet):
    options, gate = {"role": "w", "account": "acme"}, Gate()

    async def respond(request):
        await gate()
        return "ok"

    a = await virtual_fleet.start(model=ScriptedModel(respond), **ONE_AT_A_TIME)
    b = await virtual_fleet.start(model=ScriptedModel(["ok"]), resume=False, **ONE_AT_A_TIME)
    first = await a.submit("go", **options)
    await gate.reached()
    resume = pause(a)
    assert (await b.run("go", **options)).error.kind == "budget_exceeded"
    resume()
    gate.open()
    results = [await first.result(), await b.run("go", **options)]
    assert [(each.steps, each.tokens) for each in await b.spending()] == [(2, sum(x.usage.tokens for x in results))]


async def test_the_day_ends_by_the_journals_clock_and_a_call_counts_for_the_day_on_which_it_is_sent():
    options = {"role": "writer", "account": "acme", "limits": Limits(steps_per_day=2)}
    model, late = ScriptedModel(lambda _: "ok"), ScriptedModel([fault("rate_limited", retry_after=30), "ok"])
    async with fleet_in_memory(NOON + HALF_A_DAY - 20) as fleet:
        fast, slow = [await fleet.start(model=model, skew=skew) for skew in (600, -600)]
        waiting = await (await fleet.start(**through(late))).submit("go", **options)
        await asyncio.sleep(1)
        assert (await fast.run("go", **options)).output == "ok"
        held_up = [await each.submit("go", **options) for each in (fast, slow)]
        await asyncio.sleep(15)
        assert len(model.requests) == 1
        ended = await outcomes(each.result() for each in (waiting, *held_up))
        assert ended == {"completed": 2, "budget_exceeded": 1}
        assert await steps(fast) == [("acme", 2), ("acme", 1)]


@pytest.mark.parametrize("account", [None, "acme"])
async def test_runs_on_several_replicas_share_the_days_time_through_a_death(virtual_fleet, account):
    model, limits = ScriptedModel(lambda _: hang()), Limits(time_per_day=240)
    a, b = [await virtual_fleet.start(model=model, limits=Limits() if account else limits) for _ in range(2)]
    options = {"account": account, "limits": limits} if account else {}
    ids = [(await rt.submit("go", role="writer", **options)).id for rt in (a, b, a, b)]
    await asyncio.sleep(5)
    await virtual_fleet.kill(a)
    results = [await (await b.attach(id)).result() for id in ids]
    assert all(each.error.message.endswith("limits.time_per_day") for each in results)
    counters = await b.tree.services.journal.values("", "spent")
    time = {name.rpartition("/")[2]: float(amount) for name, amount in counters.items()}
    assert (time["seconds"], time["seconds_held"]) == (pytest.approx(240, abs=1), pytest.approx(0, abs=1e-6))


async def test_a_run_that_passes_midnight_holds_its_time_of_the_new_day():
    options = {"role": "writer", "account": "acme", "limits": Limits(time_per_day=100)}
    async with fleet_in_memory(NOON + HALF_A_DAY - 75) as fleet:
        a = await fleet.start(model=ScriptedModel(["ok"], delay=85))
        b = await fleet.start(model=ScriptedModel(lambda _: hang()))
        long = await a.submit("go", **options)
        await asyncio.sleep(76)
        await outcomes([long.result(), *(b.run("go", **options) for _ in range(6))])
        assert (await b.spending())[0].seconds <= 100.1


async def test_a_request_that_is_made_again_is_granted_once_and_a_lost_one_fails_alone(fleet):
    rt = await fleet.start(model=ScriptedModel([]))
    journal, request = rt.tree.services.journal, Reserve("a", name_of(rt), (1, 5, 0.5), {None: (2, 100, 100)})
    verdicts = [await journal.reserve(each) for each in (request, request, replace(request, id="b"))]
    assert [each.full for each in verdicts] == [None] * 3
    assert (await journal.reserve(replace(request, id="c"))).taken == (2, 10, 1)
    today, past = verdicts[0].budgets, (day_prefix(0),)
    marks = (journal.commit(None, MarkSent(*each, sent=True)) for each in [("a", today), ("c", today), ("b", past)])
    answers = await asyncio.gather(*marks, return_exceptions=True)
    assert [each and each.kind for each in answers] == [None, "reservation_lost", "reservation_lost"]


@pytest.mark.parametrize("seed", range(6))
async def test_no_kill_or_pause_takes_a_budget_past_its_limit_or_leaves_a_call_waiting(virtual_fleet, seed):
    await kill_and_pause(virtual_fleet, random.Random(seed))


async def kill_and_pause(fleet, chance):
    """The model bills each request that it takes whether or not its replica hears the answer."""
    billed, calls, ids, daily = Counter(), Counter(), [], Limits(steps_per_day=9, tokens_per_day=4000)

    async def respond(request):
        if chance.random() < 0.2:
            return fault("rate_limited", retry_after=chance.choice([1, 20]))
        usage = Usage(input_tokens=10, output_tokens=chance.choice([50, request.max_output_tokens]))
        reply = Reply(message=Message(role="assistant", text="ok"), stop="end", usage=usage, model="m")
        billed[task_of(request)] += reply.usage.tokens
        calls[task_of(request)] += 1
        await asyncio.sleep(chance.choice([0, 2, 30]))
        return reply

    def start():
        setup = through(ScriptedModel(respond), max_concurrent=3) | {"roles": {"w": Role(max_output_tokens=700)}}
        return fleet.start(**setup, limits=Limits(tokens_per_day=10_000), skew=chance.uniform(-3, 3))

    replicas = [await start() for _ in range(3)]
    for _ in range(8):
        for _ in range(5):
            account = chance.choice(["", "acme", "beta"])
            options = {"account": account, "limits": daily} if account else {}
            ids.append((await chance.choice(replicas).submit(account or "nobody", role="w", **options)).id)
        victim, doom = chance.choice(replicas), chance.random()
        if doom < 0.5:  # at one of its next writes
            journal = victim.tree.services.journal
            journal.at = journal.commits + chance.randint(1, 12)
            await asyncio.sleep(chance.uniform(0, 3))
            await fleet.kill(victim)
            replicas[replicas.index(victim)] = await start()
        elif doom < 0.8:
            resume = pause(victim)
            await asyncio.sleep(chance.uniform(5, 30))
            resume()
            await asyncio.sleep(1)
    async with asyncio.timeout(1000):
        ended = await outcomes([(await replicas[0].attach(id)).result() for id in ids])
    assert ended.keys() == {"completed", "budget_exceeded"}
    assert 2000 < billed.total() <= 10_000
    for each in await replicas[0].spending():
        assert calls[each.account] <= each.steps <= 9
        assert billed[each.account] <= each.tokens <= 4000
