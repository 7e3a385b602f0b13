"""Turns among accounts, and their own keys."""

import asyncio
import threading
import traceback
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from structlog.testing import capture_logs

from runtime import ProviderSettings, Runtime, UsageError
from runtime.control import operations as ops
from runtime.providers import Fault, Ticket
from runtime.providers._admission._queue import FairQueue
from runtime.testing import ScriptedModel, fault, hang
from tests.providers.canned import error, says
from tests.providers.support import ask, every_api, failure, many, now, state
from tests.providers.test_clouds import keys_seen
from tests.support.agents import task_of
from tests.support.faults import FaultyJournal, runtime_on, storage
from tests.support.waiting import until

CHAT = "openai-chat"
virtual = pytest.mark.virtual_time


def key_for(account):
    return None if account.startswith("guest") else f"secret-of-{account}"


OWN_KEYS = {"account_key_function": key_for}
MIXED = OWN_KEYS | {"api_key_env": "SHARED_KEY", "shared_key_fallback": True}


def call(providers, account, session="", models="p", **options):
    request = ask(f"{account}/{session}")
    return asyncio.ensure_future(providers.complete(models, request, account=account, session=session, **options))


async def warm(providers, *accounts):
    """A look-up runs in a thread, whose time is real."""
    for account in accounts:
        await providers._providers["p"].account_keys.key_of(account)


@virtual
@pytest.mark.parametrize("keys", [{}, OWN_KEYS, MIXED])
async def test_an_account_with_many_sessions_does_not_starve_one_with_a_single_session(start, keys):
    model = ScriptedModel(lambda _: "ok", delay=1)
    providers = await start(p={"wire": model, "max_concurrent": 1, **keys})
    big = "guest" if keys is MIXED else "acme"
    await warm(providers, *((big, "beta") if keys else ()))
    flood = [call(providers, big, str(n // 2)) for n in range(1000 if not keys else 100)]
    await asyncio.sleep(0.5)
    await asyncio.gather(*(call(providers, "beta", "only") for _ in range(3)))
    order = [task_of(each) for each in model.requests]
    assert len(order) <= 9
    assert len(set(its := [each for each in order[1:] if each.startswith(big)])) == len(its)  # its sessions take turns
    for each in flood:
        each.cancel()


def test_each_account_gets_the_same_share_whichever_key_it_uses():
    queue, served = FairQueue(), Counter()
    for n in range(100):
        for account, key in (("guest", ""), ("a", "1"), ("b", "2"), ("c", "3")):
            queue.push(Ticket(f"{account}{n}", "p", "m", account=account, key=key))
    for _ in range(100):
        queue.take(head := queue.heads()[0])
        served[head.account] += 1
    assert max(served.values()) - min(served.values()) <= 2 < len(served)


@given(st.lists(st.tuples(st.sampled_from("pppthrx"), st.sampled_from("ab"), st.sampled_from(["", "k", "l"]))))
def test_no_ticket_is_lost_or_served_twice_however_keys_are_held(moves):
    queue, waiting = FairQueue(), {}
    for n, (move, account, key) in enumerate(moves):
        head = next(iter(queue.heads()), None)
        if move == "p":
            queue.push(waiting.setdefault(str(n), Ticket(str(n), "p", "m", layer=n % 2, account=account, key=key)))
        elif move == "t" and head:
            queue.take(waiting.pop(head.id))
        elif move == "h" and head and head.key:
            queue.hold(head)
        elif move == "r":
            queue.resume(key)
        elif move == "x" and waiting:
            queue.remove(waiting.popitem()[1])
    queue.resume("k")
    queue.resume("l")
    while heads := queue.heads():
        queue.take(waiting.pop(heads[0].id))
    assert (waiting, queue._lanes) == ({}, {})


@virtual
async def test_a_queue_that_one_account_has_filled_has_room_for_another(start):
    providers = await start(p={"wire": ScriptedModel(lambda _: "ok", delay=1), "max_concurrent": 1, "max_queue": 4})
    accounts = ["acme"] * 6 + ["beta"] * 3 + ["c", "d", "e"]
    results = await asyncio.gather(*(call(providers, each) for each in accounts), return_exceptions=True)
    assert [n for n, each in enumerate(results) if getattr(each, "kind", None) == "queue_full"] == [5, 8, 11]


@virtual
@pytest.mark.parametrize(("sick", "well"), [("acme", "beta"), ("acme", "guest"), ("guest", "beta")])
@pytest.mark.parametrize(
    "trouble",
    [fault("rate_limited", retry_after=50), fault("server_error"), fault("bad_key"), fault("out_of_money")],
    ids=lambda each: each.error.kind,
)
async def test_one_keys_trouble_slows_no_other_and_ends_its_own_calls(start, trouble, sick, well):
    model = ScriptedModel(lambda request: trouble if task_of(request).startswith(sick) else "ok")
    providers = await start(
        p={"wire": model, "max_wait": 55, "max_concurrent": 2, **MIXED}, q={"wire": ScriptedModel([])}
    )
    await warm(providers, sick, well)
    failing = asyncio.gather(*(failure(call(providers, sick, str(n))) for n in range(8)))
    await asyncio.sleep(5)
    began = now()
    replies = await many(providers, 20, ["p", "q"], account=well)
    assert ({each.model for each in replies}, now() - began) == ({"p"}, 0)
    if sick != "guest":
        assert (state(providers).breaker, state(providers).paused_for) == ("closed", 0)
        assert state(providers).keys_held == (trouble.error.kind in ("rate_limited", "server_error"))
    assert {each.kind for each in await failing} <= {trouble.error.kind, "circuit_open"}
    assert (state(providers).queued, state(providers).keys_held) == (0, 0)


@virtual
async def test_a_held_key_goes_on_when_its_pause_ends_or_it_is_replaced(start):
    keys = {"acme": "first"}
    model = ScriptedModel([fault("rate_limited", retry_after=20), "ok", fault("rate_limited", retry_after=3000), "ok"])
    providers = await start(p={"wire": model, "account_key_function": keys.get})
    began = now()
    await call(providers, "acme")
    assert 20 <= now() - began < 25
    assert (await failure(call(providers, "acme"))).kind == "rate_limited"
    keys["acme"] = "second"
    await asyncio.sleep(60)
    assert (await call(providers, "acme")).message.text == "ok"


@virtual
async def test_key_limits_hold_for_each_key_and_the_providers_over_all(start):
    limits = {"key_limits": {"requests_per_minute": 6}, "requests_per_minute": 60}
    providers = await start(p={"wire": ScriptedModel(lambda _: "ok"), **OWN_KEYS, **limits})
    await warm(providers, "acme", *"abcdef")
    began = now()
    await many(providers, 4, account="acme")
    assert now() - began == pytest.approx(30, abs=1)
    await asyncio.gather(*(call(providers, each) for each in "abcdef"))
    assert now() - began == pytest.approx(36, abs=1)


@virtual
async def test_only_the_latest_accounts_keys_are_kept(start, monkeypatch):
    monkeypatch.setattr("runtime.providers._account_keys.MOST_ACCOUNTS", 3)
    monkeypatch.setattr("runtime.providers._admission._limiter.MOST_KEYS", 3)
    providers = await start(p={"wire": ScriptedModel(lambda _: "ok", delay=1), "max_concurrent": 5, **OWN_KEYS})
    await asyncio.gather(*(call(providers, str(n)) for n in range(10)))
    queue = providers.admission._queues["p"]
    assert (len(providers._providers["p"].account_keys._keys), len(queue.limiter._account_keys)) == (3, 3)
    assert (queue._by_account, state(providers).in_flight) == ({}, 0)


@every_api
async def test_each_request_has_its_own_accounts_key_and_no_other(start, server, monkeypatch, api):
    monkeypatch.setenv("SHARED_KEY", "secret-shared")
    monkeypatch.setenv("BETA_KEY", "secret-from-env")
    providers = await start(p=server.provider(api, says(api), account_keys_env={"beta": "BETA_KEY"}, **MIXED))
    wanted = {"acme": "secret-of-acme", "beta": "secret-from-env", "guest": "secret-shared", None: "secret-shared"}
    await asyncio.gather(*(call(providers, account, models="p/m") for account in [*wanted] * 3))
    for account, key in wanted.items():
        its = [
            headers for headers, body in zip(server.headers, server.bodies, strict=True) if f"{account}/" in str(body)
        ]
        assert [[x for x in headers.values() if "secret" in x] for headers in its] == [[f"Bearer {key}"]] * 3


async def test_an_account_with_no_key_is_refused_and_never_gets_the_providers(start, server, monkeypatch):
    monkeypatch.setenv("SHARED_KEY", "secret-shared")
    monkeypatch.setenv("OPENAI_API_KEY", "secret-ambient")
    providers = await start(
        p=server.provider(CHAT, api_key_env="SHARED_KEY", **OWN_KEYS),
        q=server.provider(CHAT, **OWN_KEYS),
        r=server.provider(CHAT, account_keys_env={"acme": "UNSET_KEY"}, **MIXED),
        spare={"wire": ScriptedModel(["ok"])},
    )
    for account, model, words in (
        ("guest", "p/m", "account 'guest' has no key for provider 'p'"),
        (None, "q/m", "has only accounts' keys"),
        ("acme", "r/m", "for account 'acme', provider 'r' needs a key, but UNSET_KEY is not set"),
    ):
        refusal = await failure(call(providers, account, models=model))
        assert (refusal.kind, words in refusal.message) == ("missing_key", True)
    assert ((await call(providers, "guest", models=["p/m", "spare"])).model, server.bodies) == ("spare", [])


async def test_a_key_that_is_refused_is_looked_up_again(start, server):
    keys = iter(["first", "second"])

    async def look_up(account):
        return next(keys)

    providers = await start(p=server.provider(CHAT, error(401), says(CHAT), account_key_function=look_up))
    await call(providers, "acme", models="p/m")
    await call(providers, "acme", models="p/m")
    assert keys_seen(server) == ["first", "second", "second"]


@virtual
async def test_a_look_up_that_fails_or_hangs_reveals_nothing_and_leaves_a_known_key_standing(start):
    keys = {"acme": "first"}

    async def look_up(account):
        await asyncio.sleep(3600 * (account == "slow"))
        return keys.get(account) or int("secret-in-an-error")

    providers = await start(p={"wire": ScriptedModel(lambda _: "ok"), "account_key_function": look_up})
    slow = failure(call(providers, "slow"))
    await call(providers, "acme")
    keys.clear()
    refusal = await failure(call(providers, "beta"))
    assert refusal.message.endswith("account_key_function failed with ValueError for 'beta'")
    assert "secret" not in "".join(traceback.format_exception(refusal))
    assert "TimeoutError" in (await slow).message
    await asyncio.sleep(100)
    assert (await call(providers, "acme")).message.text == "ok"


async def test_a_look_up_that_hangs_holds_one_thread_however_often_it_is_needed(start, monkeypatch):
    monkeypatch.setattr("runtime.providers._account_keys.LOOKUP_TIMEOUT", 0.001)
    released, asked = threading.Event(), []
    providers = await start(
        p={"wire": ScriptedModel([]), "account_key_function": lambda account: asked.append(account) or released.wait()}
    )
    try:
        assert {(await failure(call(providers, "acme"))).kind for _ in range(5)} == {"bad_key"}
        await until(lambda: asked)
        assert asked == ["acme"]
    finally:
        released.set()


async def test_a_key_reaches_no_journal_log_dump_event_or_metric(server, tmp_path):
    echo = error(500, "busy, secret-of-acme"), error(401, "secret-of-acme is wrong")
    provider = ProviderSettings(**server.provider(CHAT, *echo, **OWN_KEYS))
    with capture_logs() as logs:
        async with Runtime(state_dir=tmp_path, model="p/m", providers={"p": provider}) as rt:
            result = await rt.run("go", role="writer", account="acme")
            asked = ops.Dump(prompts=True), ops.Events(), ops.Show(result.id), ops.Metrics()
            shown = [await rt._tree.operations.perform(each) for each in asked]
    assert result.error.message.endswith("[key] is wrong; check the key in account_key_function for account 'acme'")
    assert "secret" not in f"{logs}{shown}{provider!r}"
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert "acme" not in shown[-1]["text"]


@virtual
async def test_a_start_without_an_accounts_key_refuses_its_new_runs_and_keeps_its_old_ones(monkeypatch):
    def setup(*script):
        provider = ProviderSettings(wire=ScriptedModel(script), account_keys_env={"acme": "ACME_KEY"})
        return {"model": "p/m", "providers": {"p": provider}}

    monkeypatch.setenv("ACME_KEY", "key")
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **setup(hang())) as rt:
            await rt.submit("go", role="writer", id="r", account="acme")
        monkeypatch.delenv("ACME_KEY")
        async with runtime_on(FaultyJournal(journal), **setup()) as rt:
            for account, words in (("acme", "ACME_KEY is not set"), ("beta", "'beta' has no key")):
                with pytest.raises(UsageError, match=words):
                    await rt.submit("go", role="writer", account=account)
            await asyncio.sleep(10)
        monkeypatch.setenv("ACME_KEY", "key")
        async with runtime_on(FaultyJournal(journal), **setup("ok")) as rt:
            assert (await (await rt.attach("r")).result()).output == "ok"


@virtual
async def test_a_call_that_waits_through_a_reload_uses_the_new_keys(start):
    model = ScriptedModel(lambda _: "ok", delay=10)
    providers = await start(p={"wire": model, "max_concurrent": 1, **OWN_KEYS})
    await warm(providers, "acme")
    first, second = call(providers, "acme"), call(providers, "acme")
    await asyncio.sleep(1)
    await providers.reconfigure({"p": ProviderSettings(wire=model, max_concurrent=1, account_key_function={}.get)})
    assert ((await first).message.text, (await failure(second)).kind) == ("ok", "missing_key")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"account_keys_env": {"acme": "sk-pasted"}}, "not the key itself"),
        ({"account_key_function": "sk-pasted"}, "module:name"),
        ({"shared_key_fallback": True}, "needs `account_keys_env`"),
        (OWN_KEYS | {"shared_key_fallback": True}, "needs a key to fall back to"),
        (OWN_KEYS | {"headers_env": {"API-Key": "KEY"}}, "would go out beside"),
        (OWN_KEYS | {"client": "cloud:client"}, "cannot go with `client`"),
    ],
)
def test_settings_that_could_send_the_wrong_key_are_refused(settings, words):
    with pytest.raises(ValidationError, match=words) as caught:
        ProviderSettings(**settings)
    assert "pasted" not in str(caught.value)


@virtual
@pytest.mark.parametrize("kind", ["server_error", "rate_limited", "out_of_money"])
async def test_a_servers_words_reach_only_the_session_that_it_answered_until_that_is_forgotten(start, kind):
    def refuse(request):
        raise Fault(kind, f"HTTP 599: cannot do {task_of(request)}", retry_after=50 if kind == "rate_limited" else None)

    down = ScriptedModel(lambda _: fault("bad_key"))
    providers = await start(p={"wire": ScriptedModel(refuse), "max_wait": 0.1, "max_attempts": 9}, q={"wire": down})

    async def told(session, text="hello"):
        return (await failure(providers.complete(["p", "q"], ask(text), session=session))).message

    for each in await asyncio.gather(*(told("ann", "a secret") for _ in range(6))):
        assert "a secret" in each
    assert "HTTP 599 for another session" in (other := await told("bob"))
    assert "secret" not in other
    providers.forget("ann")
    assert "secret" not in await told("ann")
