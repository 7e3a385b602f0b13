"""What is learned about a provider holds calls back no longer, and no more widely, than it should."""

import asyncio

import pytest

from runtime.providers import Fault, Quota
from runtime.providers._wires._errors import status_fault
from runtime.testing import ScriptedModel, fault
from tests.providers.support import Timed, Watcher, ask, failure, many, now, state
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time


class Stating(Timed):
    """Its successful responses carry these limits in their headers."""

    def __init__(self, *quotas, **options):
        super().__init__(**options)
        self.quotas = quotas

    async def send(self, model, request, listener):
        reply = await super().send(model, request, listener)
        listener.quotas(self.quotas)
        return reply


class Overloaded(Timed):
    """Its model "large" is down."""

    async def send(self, model, request, listener):
        if model == "large":
            raise Fault("server_error", "overloaded")
        return await super().send(model, request, listener)


async def seconds_for(call):
    began = now()
    await call
    return now() - began


async def test_stray_429s_of_long_ago_do_not_slow_a_burst(start):
    providers = await start(p={"wire": Timed(*[fault("rate_limited", retry_after=1), "ok"] * 6)})
    for _ in range(6):
        await providers.complete("p", ask())
        await asyncio.sleep(30)
    assert state(providers).requests_per_minute < 60
    await asyncio.sleep(60)
    assert await seconds_for(many(providers, 30)) < 0.01
    assert state(providers).requests_per_minute is None


@pytest.mark.parametrize("kind", ["server_error", "rate_limited"])
async def test_a_retry_does_not_wait_for_the_whole_queue_again(start, kind):
    providers = await start(p={"wire": Timed(fault(kind), delay=1), "max_concurrent": 1})
    first, *others = [asyncio.ensure_future(providers.complete("p", ask(), session=str(n))) for n in range(20)]
    await first
    assert sum(call.done() for call in others) <= 2
    await asyncio.gather(*others)


@pytest.mark.parametrize("measure", ["requests", "tokens"])
async def test_a_quota_that_the_headers_say_is_spent_is_a_rate_limit_like_any_other(start, measure):
    for_the_day = Stating(Quota(measure, 2, 0, 86_400))
    providers = await start(p={"wire": for_the_day}, spare={"wire": Timed()})
    await providers.complete("p", ask())
    began, second = now(), await providers.complete(["p", "spare"], ask(), timeout=3600)
    error = await failure(providers.complete("p", ask(), timeout=3600))
    assert (second.model, error.kind, now() - began, len(for_the_day.times)) == ("spare", "rate_limited", 0, 1)


async def test_calls_already_queued_learn_that_the_quota_is_spent(start):
    providers = await start(
        p={"wire": Stating(Quota("requests", 2, 0, 60), delay=1), "max_concurrent": 1}, spare={"wire": Timed()}
    )
    watcher, began = Watcher(), now()
    first, moved = many(providers, 2, observer=watcher), many(providers, 3, ["p", "spare"])
    assert ({reply.model for reply in await moved}, now() - began < 2) == ({"spare"}, True)
    await first
    assert ("rate_limited", "p") in watcher.waits


async def test_failed_requests_do_not_use_up_a_stated_quota(start):
    model = Stating(Quota("tokens", 30_000, 29_990, 1))  # the reset is rounded up, so the refill seems slow
    providers = await start(p={"wire": model})
    await providers.complete("p", ask())
    model.faults = {"server_error": 1}
    asyncio.get_running_loop().call_later(1, model.faults.clear)
    assert await seconds_for(providers.complete("p", ask(max_output_tokens=29_000))) < 5


async def test_a_limit_per_minute_refills_within_a_minute_whatever_its_reset_suggests(start):
    model = Stating(Quota("tokens", 30_000, 29_990, 1))
    providers = await start(p={"wire": model})
    await providers.complete("p", ask())
    model.delay = 100
    await failure(providers.complete("p", ask(max_output_tokens=29_000), timeout=1))
    model.delay = 0
    assert await seconds_for(providers.complete("p", ask(max_output_tokens=29_000))) <= 60


async def test_a_large_request_at_its_models_limit_is_not_starved_by_another_layers_small_ones(start):
    providers = await start(p={"wire": Timed(delay=1000), "models": {"m": {"tokens_per_minute": 6000}}})
    small = many(providers, 200, "p/m", layer=0)
    await asyncio.sleep(1)
    watcher = Watcher()
    large = asyncio.ensure_future(providers.complete("p/m", ask(max_output_tokens=5000), layer=4, observer=watcher))
    await asyncio.sleep(60)
    assert ("model", "p") in watcher.waits
    for call in (small, large):
        call.cancel()
    await asyncio.wait([small, large])


async def test_one_models_outage_leaves_the_providers_other_models_open(start):
    providers = await start(p={"wire": Overloaded()})
    models = ["p/large", "p/small"]
    assert await seconds_for(providers.complete(models, ask())) < 4
    assert state(providers).breaker == "open"
    assert await seconds_for(many(providers, 10, models)) < 0.01
    assert state(providers).faults == {"server_error": 5}
    await asyncio.sleep(60)
    await providers.complete("p/small", ask())
    assert state(providers).breaker == "closed"  # nobody is waiting for the other


async def test_calls_wait_for_a_slow_probe_of_a_server_that_came_up_late(start):
    model = Timed(faults={"unreachable": 1})
    providers = await start(p={"wire": model})
    calls = many(providers, 5)
    await asyncio.sleep(0.5)
    model.faults, model.delay = {}, 20
    assert len(await calls) == 5


@pytest.mark.parametrize(
    ("error", "settings"),
    [(status_fault(503, "", {}, 0), {}), (status_fault(529, "", {}, 0), {}), (fault("unreachable"), {"max_wait": 300})],
)
async def test_an_outage_that_began_before_the_process_is_waited_out(start, error, settings):
    back_at = now() + 240
    providers = await start(p={"wire": ScriptedModel(lambda request: error if now() < back_at else "ok"), **settings})
    assert (await providers.complete("p", ask())).message.text == "ok"


async def test_a_provider_that_has_only_ever_crashed_is_given_up_on_within_a_minute(start):
    providers = await start(p={"wire": ScriptedModel(lambda request: status_fault(500, "", {}, 0))})
    assert await seconds_for(failure(providers.complete("p", ask()))) < 61


@pytest.mark.parametrize("kind", ["bad_key", "bad_request"])
async def test_a_broken_fallback_does_not_fail_a_call_that_the_first_choice_can_serve(start, kind):
    spare = Timed(faults={kind: 1})
    providers = await start(p={"wire": Timed(fault("rate_limited", retry_after=5))}, spare={"wire": spare})
    assert ((await providers.complete(["p", "spare"], ask())).model, len(spare.times)) == ("p", 1)


async def test_when_the_fallback_is_broken_too_both_causes_are_named(start):
    providers = await start(p={"wire": Timed(fault("out_of_money"))}, spare={"wire": Timed(fault("bad_key"))})
    error = await failure(providers.complete(["p", "spare"], ask()))
    assert (error.kind, error.message) == ("bad_key", "p: a scripted out_of_money; then spare: a scripted bad_key")


async def test_a_request_that_is_always_refused_does_not_keep_the_others_out(start):
    def refuse_the_first(request):
        return fault("rate_limited", retry_after=5) if request.messages[0].text == "0" else "ok"

    providers = await start(p={"wire": ScriptedModel(refuse_the_first, delay=0.1), "max_concurrent": 1})
    first, *others = [asyncio.ensure_future(providers.complete("p", ask(str(n)), session=str(n))) for n in range(10)]
    began = now()
    await asyncio.gather(*others)
    assert now() - began < 60
    assert (await failure(first)).kind == "rate_limited"


async def test_a_request_that_always_fails_is_not_every_probe(start):
    def fail_the_first(request):
        return fault("server_error") if request.messages[0].text == "0" else "ok"

    providers = await start(p={"wire": ScriptedModel(fail_the_first, delay=0.1), "max_wait": 600})
    first = asyncio.ensure_future(providers.complete("p", ask("0"), session="0"))
    await until(lambda: any(each.breaker == "open" for each in providers.snapshot()))
    began = now()
    await providers.complete("p", ask(), session="other")
    assert now() - began < 60
    assert (await failure(first)).kind == "server_error"
