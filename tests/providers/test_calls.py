"""Retries, limits, the circuit and fallbacks as a caller meets them, on virtual time."""

import asyncio
from itertools import pairwise

import pytest

from runtime._keys import system_key
from runtime.errors import UsageError
from runtime.providers import Denial, Permit, Providers, ProviderSettings, Ticket, TicketOutcome
from runtime.testing import ScriptedModel, crash, fault, hang
from supervisors import Supervisor, supervise
from tests.providers.support import Timed, Watcher, ask, failure, many, now, state
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

DOWN = {"server_error": 1}
DISPATCHER = system_key("dispatcher-p")


async def test_retries_back_off_with_jitter_up_to_the_cap_on_attempts(start):
    model = Timed(faults={"broken_stream": 1})
    error = await failure((await start(p={"wire": model, "max_attempts": 4})).complete("p", ask()))
    waits = [later - earlier for earlier, later in pairwise(model.times)]
    assert (error.kind, len(waits)) == ("broken_stream", 3)
    assert all(0.125 * 2**n <= wait <= 0.251 * 2**n for n, wait in enumerate(waits))


async def test_a_backoff_holds_no_permit(start):
    model = Timed(fault())
    await many(await start(p={"wire": model, "max_concurrent": 1}), 2)
    assert [request.messages[0].text for request in model.requests] == ["0", "1", "0"]


@pytest.mark.parametrize(
    ("script", "kind", "seconds"),
    [
        ([hang()], "timed_out", 20),
        ([fault()] * 99, "circuit_open", 20),
        ([fault("rate_limited", retry_after=21)], "rate_limited", 0),  # there is no point in waiting
    ],
)
async def test_the_deadline_ends_a_call_and_the_kind_says_what_held_it(start, script, kind, seconds):
    providers, began = await start(p={"wire": Timed(*script), "max_attempts": 99}), now()
    assert (await failure(providers.complete("p", ask(), timeout=20))).kind == kind
    assert now() - began == pytest.approx(seconds, abs=0.01)
    assert (state(providers).in_flight, state(providers).queued) == (0, 0)


async def test_silence_is_timed_out_by_default(start):
    model, watcher = Timed(hang(), hang(after="half")), Watcher()
    await (await start(p={"wire": model})).complete("p", ask(), observer=watcher)
    assert [round(later - earlier) for earlier, later in pairwise(model.times)] == [300, 120]
    assert (watcher.seen, watcher.resets) == ("ok", ["stalled"])
    assert [what for what, _ in watcher.waits] == ["model", "backoff", "model", "backoff", "model"]


async def test_a_slow_observer_is_not_taken_for_a_silent_server(start):
    class Slow(Watcher):
        async def text(self, chunk):
            await asyncio.sleep(10)

    model = Timed("one two three")
    await (await start(p={"wire": model, "stream_idle": 1, "first_byte": 1})).complete("p", ask(), observer=Slow())
    assert len(model.times) == 1


async def test_concurrency_is_capped_per_provider_and_per_model(start):
    model = Timed(delay=1)
    providers = await start(p={"wire": model, "max_concurrent": 5, "models": {"slow": {"max_concurrent": 1}}})
    began, slow = now(), many(providers, 10, "p/slow")
    await many(providers, 8, "p/fast")
    assert now() - began == pytest.approx(2)  # the model at its limit held up no other
    await slow
    assert (model.peak, now() - began) == (5, pytest.approx(10))


@pytest.mark.parametrize(
    "limits",
    [
        {"requests_per_minute": 600},
        {"models": {"m": {"requests_per_minute": 600}}},
        {"key_limits": {"requests_per_minute": 600}},
    ],
)
async def test_a_configured_request_rate_is_kept_and_used(start, limits):
    model = Timed()
    await many(await start(p={"wire": model, **limits}), 105, "p/m")
    assert model.times[-1] - model.times[0] == pytest.approx(10, abs=0.05)


async def test_tokens_are_reserved_beforehand_and_the_unused_given_back(start):
    model = Timed(delay=1)
    providers, began = await start(p={"wire": model, "tokens_per_minute": 3100}), now()
    await asyncio.gather(*(providers.complete("p", ask(max_output_tokens=1000)) for _ in range(6)))
    assert (model.peak, now() - began) == (3, pytest.approx(2))
    await providers.complete("p", ask("x" * 24_800))  # twice the limit: it goes, and leaves a debt of a minute
    await providers.complete("p", ask(max_output_tokens=1))
    assert model.times[-1] - model.times[-2] == pytest.approx(60, abs=2)


async def test_a_retry_after_pauses_everyone_and_they_resume_one_by_one(start):
    model, watcher = Timed(fault("rate_limited", retry_after=30)), Watcher()
    providers = await start(p={"wire": model})
    first = asyncio.ensure_future(providers.complete("p", ask()))
    await asyncio.sleep(1)
    assert state(providers).paused_for == pytest.approx(29)
    await asyncio.gather(first, many(providers, 10, observer=watcher))
    refused, *resumed = model.times
    assert resumed[0] - refused == pytest.approx(30, abs=0.01)
    assert min(later - earlier for earlier, later in pairwise(resumed)) > 0.03
    assert watcher.waits[0] == ("rate_limited", "p")


@pytest.mark.parametrize("retry_after", [None, 0, 5])
async def test_endless_429s_are_given_up_on_after_max_wait(start, retry_after):
    model = ScriptedModel(lambda request: fault("rate_limited", retry_after=retry_after))
    providers, began = await start(p={"wire": model, "max_wait": "2m"}), now()
    assert (await failure(providers.complete("p", ask()))).kind == "rate_limited"
    assert 90 <= now() - began <= 125
    assert len(model.requests) < 100


async def test_a_full_queue_refuses_at_once(start):
    providers = await start(p={"wire": Timed(delay=1), "max_concurrent": 1, "max_queue": 2})
    accepted = many(providers, 3)
    await asyncio.sleep(0.1)
    assert (await failure(providers.complete("p", ask()))).kind == "queue_full"
    assert (state(providers).in_flight, state(providers).queued) == (1, 2)
    await accepted


async def test_a_new_session_and_a_higher_layer_do_not_wait_behind_a_backlog(start):
    model = Timed(delay=1)
    providers = await start(p={"wire": model, "max_concurrent": 1})
    backlog = many(providers, 20, session="busy")
    await asyncio.sleep(0.5)
    await asyncio.gather(
        providers.complete("p", ask("new"), session="new"), providers.complete("p", ask("boss"), layer=4), backlog
    )
    assert [request.messages[0].text for request in model.requests[:5]] == ["0", "boss", "1", "new", "2"]


@pytest.mark.slow
async def test_ten_thousand_waiting_calls_are_all_served(start):
    providers = await start(p={"wire": ScriptedModel(lambda request: "", delay=1), "max_concurrent": 2000})
    assert len(await many(providers, 10_000)) == state(providers).requests == 10_000


async def test_a_passing_outage_loses_no_call_and_only_probes_go_meanwhile(start):
    model = Timed(delay=0.1)
    providers = await start(p={"wire": model, "max_concurrent": 4})
    await providers.complete("p", ask())
    model.faults = DOWN
    calls = many(providers, 3)
    await asyncio.sleep(5)
    model.peak, before = 0, len(model.times)
    await asyncio.sleep(300)
    assert (state(providers).breaker != "closed", model.peak) == (True, 1)
    assert 25 < len(model.times) - before < 35
    model.faults = {}
    await calls
    assert state(providers).breaker == "closed"


async def test_with_max_wait_zero_a_call_fails_at_once_on_an_open_circuit(start):
    model = Timed(faults=DOWN)
    providers = await start(p={"wire": model, "max_wait": 0})
    assert (await failure(providers.complete("p", ask()))).kind == "circuit_open"
    began, error = now(), await failure(providers.complete("p", ask()))
    assert (error.kind, now() - began, len(model.times)) == ("circuit_open", 0, 5)
    assert "a scripted server_error" in error.message


@pytest.mark.parametrize("kind", ["bad_request", "bad_key", "context_overflow", "out_of_money"])
async def test_a_4xx_never_opens_the_circuit(start, kind):
    providers = await start(p={"wire": Timed(faults={kind: 1})})
    assert {(await failure(providers.complete("p", ask()))).kind for _ in range(20)} == {kind}
    assert (state(providers).breaker, state(providers).requests) == ("closed", 20)


@pytest.mark.parametrize(("cancelled", "seconds"), [(True, 1), (False, 30)])
async def test_a_cancelled_or_hung_probe_frees_its_place(start, cancelled, seconds):
    model = Timed(*[fault()] * 5, hang())
    providers = await start(p={"wire": model})
    probe = asyncio.ensure_future(providers.complete("p", ask(), timeout=100))
    await until(lambda: len(model.times) == 6)
    if cancelled:
        asyncio.get_running_loop().call_at(model.times[5] + 1, probe.cancel)
    await providers.complete("p", ask())
    assert model.times[6] - model.times[5] == pytest.approx(seconds, abs=0.01)
    await asyncio.gather(probe, return_exceptions=True)


@pytest.mark.parametrize("connecting", [0, 5])
async def test_an_endpoint_that_never_answered_fails_every_call_within_seconds(start, connecting):
    providers, began = (
        await start(p={"wire": Timed(faults={"unreachable": 1}, delay=connecting), "max_concurrent": 8}),
        now(),
    )
    errors = await asyncio.gather(*(failure(providers.complete("p", ask())) for _ in range(100)))
    assert {error.kind for error in errors} == {"unreachable"}
    assert 4 < now() - began < 7


async def test_an_endpoint_that_worked_is_waited_for(start):
    model = Timed()
    providers = await start(p={"wire": model})
    await providers.complete("p", ask())
    model.faults = {"unreachable": 1}
    asyncio.get_running_loop().call_later(240, model.faults.clear)
    assert (await providers.complete("p", ask())).message.text == "ok"


@pytest.mark.parametrize("kind", ["server_error", "unreachable", "rate_limited", "out_of_money"])
async def test_work_moves_to_the_fallback_and_comes_back(start, kind):
    first = Timed(faults={kind: 1})
    providers = await start(p={"wire": first}, spare={"wire": Timed()})
    assert (await providers.complete(["p/a", "spare/b"], ask())).model == "spare/b"
    assert (asked := len(first.times)) == (5 if kind == "server_error" else 1)
    assert {reply.model for reply in await many(providers, 10, ["p/a", "spare/b"])} == {"spare/b"}
    assert len(first.times) == asked
    first.faults = {}
    await asyncio.sleep(31)
    assert (await providers.complete(["p/a", "spare/b"], ask())).model == "p/a"


async def test_a_bad_request_is_not_taken_to_the_fallback(start):
    spare = Timed()
    providers = await start(p={"wire": Timed(fault("bad_request"))}, spare={"wire": spare})
    assert (await failure(providers.complete(["p", "spare"], ask()))).kind == "bad_request"
    assert not spare.requests


@pytest.mark.parametrize("recovers", ["p", "spare", None])
async def test_with_every_provider_down_a_call_takes_the_first_to_recover(start, recovers):
    models = {"p": Timed(), "spare": Timed()}
    providers = await start(**{name: {"wire": model} for name, model in models.items()})
    for name, model in models.items():
        await providers.complete(name, ask())
        model.faults = dict(DOWN)
    began, call = now(), providers.complete(["p", "spare"], ask())
    if recovers:
        asyncio.get_running_loop().call_later(100, models[recovers].faults.clear)
        assert ((await call).model, now() - began < 130) == (recovers, True)
    else:
        error = await failure(call)
        assert (error.kind, error.message.count("circuit is open"), 600 < now() - began < 650) == (
            "circuit_open",
            2,
            True,
        )


async def test_killing_the_dispatcher_loses_no_call_and_breaks_no_limit(start, registry):
    model = Timed(delay=1)
    providers = await start(p={"wire": model, "max_concurrent": 3})
    calls = many(providers, 30)
    for _ in range(12):
        await asyncio.sleep(0.7)
        assert await crash(registry, DISPATCHER)
    await calls
    assert (len(model.times), model.peak, registry.snapshot(DISPATCHER).restarts) == (30, 3, 12)


async def test_another_process_is_admitted_with_no_key_here_and_shares_the_limits(start):
    providers, waits = await start(p={"wire": Timed(), "max_concurrent": 1}), []
    assert await providers.admit(Ticket("1", "anthropic", "m"), waits.append) == Permit()
    assert isinstance(await providers.admit(Ticket("2", "nobody", "m"), waits.append), Denial)
    await providers.admit(theirs := Ticket("3", "p", "m"), waits.append)
    asyncio.get_running_loop().call_later(7, providers.admission.settle, theirs, TicketOutcome("ok"))
    began = now()
    await providers.complete("p", ask())
    assert now() - began == pytest.approx(7)


async def test_a_burst_is_let_out_a_few_a_turn_so_that_its_first_429_stops_the_rest(start):
    model = Timed(fault("rate_limited", retry_after=5))
    await many(await start(p={"wire": model}), 200)
    assert sum(time < model.times[0] + 5 for time in model.times) <= 12


async def test_a_level_that_the_server_has_kept_up_with_is_let_out_at_once(start):
    model = Timed(delay=3)
    providers = await start(p={"wire": model})
    await many(providers, 100)
    await asyncio.sleep(3)
    again = many(providers, 150)
    await asyncio.sleep(0)
    assert 90 < model.in_flight <= 100
    await again


async def test_an_observers_exception_ends_its_own_call_only(start, registry):
    class Broken(Watcher):
        def waiting(self, what, provider):
            if what == "rate_limited":
                raise ZeroDivisionError

    providers = await start(p={"wire": Timed(fault("rate_limited", retry_after=5), delay=1), "max_concurrent": 1})
    calls = providers.complete("p", ask()), providers.complete("p", ask(), observer=Broken())
    reply, error = await asyncio.gather(*calls, return_exceptions=True)
    assert (reply.stop, type(error), registry.snapshot(DISPATCHER).restarts) == ("end", ZeroDivisionError, 0)


async def test_a_reload_applies_to_waiting_calls_and_lets_streams_finish(start):
    old, new = Timed(delay=10), Timed(delay=1)
    providers = await start(p={"wire": old, "max_concurrent": 1}, gone={"wire": old})
    calls, leaving = many(providers, 5), many(providers, 1, "gone")
    await asyncio.sleep(1)
    await providers.reconfigure(
        {"p": ProviderSettings(wire=new, max_concurrent=5), "added": ProviderSettings(wire=new)}
    )
    await asyncio.gather(calls, leaving)
    assert (len(old.times), new.peak) == (2, 4)
    assert [each.name for each in providers.snapshot()] == ["p", "added"]
    with pytest.raises(UsageError, match="known provider"):
        providers.check("gone/m")


async def test_calls_that_wait_when_the_tree_stops_are_told(registry):
    providers = Providers({"p": ProviderSettings(wire=Timed(delay=1), max_concurrent=1)}, registry)
    async with supervise(Supervisor.spec(None, [providers.child_spec()]), registry):
        calls = asyncio.gather(*(providers.complete("p", ask()) for _ in range(2)), return_exceptions=True)
        await asyncio.sleep(0.1)
    _, waiting = await calls
    assert waiting.kind == (await failure(providers.complete("p", ask()))).kind == "not_running"


@pytest.mark.parametrize("how", ["stop", "kill", "crash"])
async def test_a_restart_of_the_providers_supervisor_costs_no_call_its_place(start, registry, how):
    model, key = Timed(delay=1), system_key("providers")
    providers = await start(p={"wire": model, "max_concurrent": 1})
    calls = many(providers, 5)
    await asyncio.sleep(1.5)
    before = registry.lookup(key)
    if how == "kill":
        before.kill()
    ending = asyncio.ensure_future(crash(registry, key) if how == "crash" else before.stop())
    late = []
    for _ in range(20):  # one for each turn of the loop in which the supervisor may be down
        late.append(asyncio.ensure_future(providers.complete("p", ask("late"))))
        await asyncio.sleep(0)
    await asyncio.gather(calls, ending, *late)
    assert [request.messages[0].text for request in model.requests] == [*"01234", *["late"] * 20]
    assert (model.peak, registry.lookup(key) is before) == (1, False)


async def test_a_removed_provider_serves_the_work_under_way_and_then_holds_nothing(start, registry):
    old = Timed(delay=1)
    providers = await start(p={"wire": old, "max_concurrent": 1})
    calls = many(providers, 3)
    await asyncio.sleep(0.5)
    await providers.reconfigure({"new": ProviderSettings(wire=Timed())})
    assert state(providers).queued == 2
    await calls
    assert DISPATCHER not in registry
    providers.check("p", under_way=True)
    await many(providers, 2)  # the next steps of runs that began before
    assert (len(old.times), old.peak, DISPATCHER in registry) == (5, 1, False)
    assert [each.name for each in providers.snapshot()] == ["new"]
    await providers.reconfigure({"p": ProviderSettings(wire=old)})
    providers.check("p")
    assert [each.name for each in providers.snapshot()] == ["p"]


async def test_a_pause_is_explained_by_the_refusal_that_caused_it(start):
    async def respond(request):
        slow = request.messages[0].text == "0"
        await asyncio.sleep(2 if slow else 1)
        return fault("bad_request") if slow else fault("rate_limited", retry_after=60)

    providers = await start(p={"wire": ScriptedModel(respond)})
    await asyncio.gather(*(failure(providers.complete("p", ask(n), timeout=5)) for n in "01"))
    error = await failure(providers.complete("p", ask(), timeout=5))
    assert (error.kind, "(a scripted rate_limited)" in error.message) == ("rate_limited", True)


@pytest.mark.parametrize(
    ("models", "words"),
    [
        ("mian/m", "did you mean 'main'"),
        ("gpt", "choose from"),
        ("main", "main/MODEL"),
        ([], "no model"),
        (["main/m", "keyed/m"], "LLM_KEY is not set"),
    ],
)
async def test_a_mistake_in_the_model_list_is_named_before_any_request(start, models, words, monkeypatch):
    monkeypatch.delenv("LLM_KEY", raising=False)
    unused = {"base_url": "http://127.0.0.1:9/v1"}
    providers = await start(main=unused, keyed={**unused, "api_key_env": "LLM_KEY"})
    with pytest.raises(UsageError, match=words):
        providers.check(models)
