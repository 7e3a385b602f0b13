"""Many calls at once, over real sockets."""

import asyncio

import pytest

from runtime._keys import system_key
from runtime.providers import ProviderSettings
from runtime.testing import crash
from tests.providers.canned import error, says
from tests.providers.support import LOOKUP, Watcher, ask, every_api, now, results_of, state, tool_loop
from tests.support.faultline import answer
from tests.support.waiting import until

STORM = {"latency": 0.1, "rps": 50, "p500": 0.05, "p529": 0.05, "p_reset": 0.03, "p_truncate": 0.02, "p_stall": 0.01}


async def all_right(providers, models, count):
    prompts, ran = [f"task {n}" for n in range(count)], []
    answers = await asyncio.gather(*(tool_loop(providers, models, prompt, ran) for prompt in prompts))
    assert answers == [answer(prompt) for prompt in prompts]
    assert len(ran) == count


@pytest.mark.slow
@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])
async def test_a_storm_is_ridden_out_without_being_told_the_limit(start, faultline, api):
    faultline.control(**STORM, tool_rounds=1, seed=1, record=0)
    await all_right(await start(p=faultline.provider(api, stream_idle="2s")), "p/m", 200)
    stats = faultline.stats()
    assert stats["invalid"] == 0
    assert stats["requests"] <= 560


@every_api
async def test_every_kind_of_fault_is_survived(start, faultline, api, no_backoff):
    faults = dict.fromkeys(["p500", "p529", "p_reset", "p_error", "p_truncate", "p_stall"], 0.04)
    faultline.control(**faults, tool_rounds=1, seed=3)
    await all_right(await start(p=faultline.provider(api, stream_idle=0.3)), "p/m", 30)
    assert faultline.stats()["faults"].keys() == faults.keys()


@pytest.mark.slow
async def test_an_outage_between_a_call_and_its_result_moves_the_work_to_another_protocol(
    start, faultline, second_faultline
):
    for service in (faultline, second_faultline):
        service.control(tool_rounds=1)
    providers = await start(
        p=faultline.provider("openai-chat", max_concurrent=5), spare=second_faultline.provider("anthropic")
    )
    models, prompts = ["p/m", "spare/m"], [f"task {n}" for n in range(25)]
    await providers.complete("spare/m", ask())
    calls = await asyncio.gather(*(providers.complete(models, ask(prompt, tools=(LOOKUP,))) for prompt in prompts))
    faultline.control(outage=True, reset=True)
    began = now()
    replies = await asyncio.gather(
        *(
            providers.complete(models, ask(p, *results_of(c), tools=(LOOKUP,)))
            for p, c in zip(prompts, calls, strict=True)
        )
    )
    assert [(reply.model, reply.message.text) for reply in replies] == [("spare/m", answer(p)) for p in prompts]
    await asyncio.gather(*(providers.complete(models, ask()) for _ in range(25)))
    # Half of the last twenty requests, those in flight at that moment, and at most a probe a second.
    assert faultline.stats()["requests"] <= 10 + 4 + (now() - began)
    faultline.control(outage=False)
    await until(lambda: state(providers).breaker == "half_open")
    assert (await providers.complete(models, ask())).model == "p/m"
    assert (state(providers).breaker, second_faultline.stats()["invalid"]) == ("closed", 0)


@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])
@pytest.mark.slow
async def test_cancelling_500_streams_leaves_none_open_and_no_permit_held(start, faultline, api, monkeypatch):
    # On a loaded machine one turn of the loop can outlast the usual 5 s, and every connection would then time out.
    monkeypatch.setattr("runtime.providers._wires._sdk.CONNECT_TIMEOUT", 90)
    faultline.control(p_stall=1, chunks=4, record=0)
    providers, watchers = await start(p=faultline.provider(api, max_concurrent=500)), [Watcher() for _ in range(520)]
    calls = [asyncio.ensure_future(providers.complete("p/m", ask(), observer=watcher)) for watcher in watchers]
    await until(lambda: sum(bool(watcher.seen) for watcher in watchers) == 500, within=80)
    assert (faultline.stats()["open_streams"], state(providers).queued) == (500, 20)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    assert (state(providers).in_flight, state(providers).queued) == (0, 0)
    await until(lambda: faultline.stats()["open_streams"] == 0)
    assert faultline.stats()["requests"] == 500


async def test_streams_run_on_through_a_dispatchers_crash_and_a_reload(start, faultline, registry):
    faultline.control(chunk_delay=0.005)
    providers, watcher = await start(p=faultline.provider(max_concurrent=2)), Watcher()
    calls = asyncio.gather(*(providers.complete("p/m", ask(), observer=watcher) for _ in range(4)))
    await until(lambda: watcher.seen)
    await crash(registry, system_key("dispatcher-p"))
    await providers.reconfigure({"p": ProviderSettings(**faultline.provider("openai-responses"))})
    assert [reply.message.text for reply in await calls] == [answer("hello")] * 4
    assert faultline.stats()["requests"] == 4
    assert faultline.requests()[-1]["path"] == "/v1/responses"


async def test_a_pause_covers_every_provider_on_that_key(start, server, monkeypatch):
    monkeypatch.setenv("ONE", "first")
    monkeypatch.setenv("OTHER", "second")
    table = server.provider(
        "openai-chat", error(429, headers={"retry-after-ms": "90000"}), max_wait=0, api_key_env="ONE"
    )
    providers = await start(p=table, same=table, other={**table, "api_key_env": "OTHER"})
    await asyncio.gather(providers.complete("p/m", ask()), return_exceptions=True)
    assert [round(state(providers, name).paused_for, -1) for name in ("p", "same", "other")] == [
        90,
        90,
        0,
    ]


async def test_headers_that_say_nothing_is_left_hold_back_that_model_only(start, server):
    spent = {
        f"x-ratelimit-{part}-requests": value for part, value in [("limit", "2"), ("remaining", "0"), ("reset", "6m0s")]
    }
    providers = await start(p=server.provider("openai-chat", says("openai-chat", headers=spent)))
    await providers.complete("p/a", ask())
    held = asyncio.ensure_future(providers.complete("p/a", ask()))
    await providers.complete("p/b", ask())
    assert ([body["model"] for body in server.bodies], state(providers).queued) == (["a", "b"], 1)
    held.cancel()
