"""Broken streams and error statuses: which are retried, what they are called, and what they may not reveal."""

import socket
import traceback

import pytest
from pydantic import ValidationError
from structlog.testing import capture_logs

from runtime.errors import BeamtreeError, UsageError
from runtime.providers import ProviderSettings
from runtime.providers._endpoint import ProviderEndpoint
from tests.providers.canned import Canned, delta, error, message, response, says, sse, text_block
from tests.providers.support import APIS, Watcher, ask, every_api, state

CHAT, RESPONSES, MESSAGES = APIS
KEY = "correct-horse-battery-staple"


def half(api, then="", **options):
    """A stream that has said "half", but not that it is complete."""
    events = says(api, "half").body.split("\n\n")
    kept = next(n for n, event in enumerate(events) if "half" in event) + 1
    return Canned("\n\n".join(events[:kept]) + "\n\n" + then, **options)


async def failure(providers, models="p/m"):
    with pytest.raises(BeamtreeError) as caught:
        await providers.complete(models, ask())
    return caught.value


@every_api
async def test_every_broken_stream_is_retried_and_the_observer_told_to_forget_it(start, server, api, no_backoff):
    broken = [
        half(api),
        half(api, 'data: {"type": "cut in mid-ev'),
        half(api, "data: {not json}\n\n"),
        half(api, "data: [1]\n\n"),
        half(api, 'data: {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}\n\n'),
        half(api, "data: [DONE]\n\n"),
        half(api, ending="drop"),
        half(api, ending="hang"),
        Canned("<html>Sign in to the Wi-Fi</html>"),
    ]
    script = [each for canned in broken for each in (canned, says(api, "whole"))]
    providers, watcher = await start(p=server.provider(api, *script, stream_idle=0.3)), Watcher()
    for _ in broken:
        watcher.seen = ""
        assert (await providers.complete("p/m", ask(), observer=watcher)).message.text == watcher.seen == "whole"
    assert set(watcher.resets) == {"broken_stream", "stalled"}
    assert state(providers).faults == {"broken_stream": 8, "stalled": 1}
    assert len(server.bodies) == len(script)


@pytest.mark.parametrize(
    ("api", "canned", "kind", "words"),
    [
        (RESPONSES, sse({"type": "error", "code": "server_error", "message": "flat"}), "broken_stream", "flat"),
        (
            RESPONSES,
            response(end="failed", error={"code": "rate_limit_exceeded", "message": "slow"}),
            "rate_limited",
            "slow",
        ),
        (RESPONSES, response(end="failed", error={"code": "context_length_exceeded"}), "context_overflow", "stream"),
        (RESPONSES, response(text="It is", status="cancelled"), "broken_stream", "stream"),
        (MESSAGES, message(text_block(0, "x"), stop=None), "broken_stream", "final event"),
        (MESSAGES, message(stop="model_context_window_exceeded"), "context_overflow", "context window"),
        (CHAT, sse(delta("error", content="x")), "broken_stream", "gave up"),
        (CHAT, Canned("<!doctype html>"), "broken_stream", "HTML page"),
        (CHAT, Canned('{"choices": []}'), "broken_stream", "must support streaming"),
        (CHAT, error(200, "no funds", code=402), "out_of_money", "no funds"),
        (CHAT, Canned("<html>Bad gateway</html>", 502), "server_error", "HTTP 502: an HTML page"),
        (CHAT, Canned(ending="hang"), "stalled", "raise first_byte"),
        (CHAT, sse(delta("function_call_filter: MALFORMED_FUNCTION_CALL", content="I will")), "bad_reply", "tool call"),
        (CHAT, error(400, "Failed to call a function", code="tool_use_failed"), "bad_reply", "Failed to call"),
        (CHAT, error(400, "Provider returned error", metadata={"raw": "no such tool"}), "bad_request", "no such tool"),
        (CHAT, error(408), "bad_reply", "HTTP 408"),
        (MESSAGES, error(529, "Overloaded", {"request-id": "req_7"}), "server_error", "req_7"),
        (MESSAGES, error(429, details={"error_code": "ramp_limit_exceeded"}), "rate_limited", "HTTP 429"),
    ],
)
async def test_a_fault_has_a_kind_and_names_its_cause(start, server, api, canned, kind, words):
    first_byte = 0.2 if kind == "stalled" else 30
    fault = await failure(
        await start(p=server.provider(api, canned, max_attempts=1, max_wait=0, first_byte=first_byte))
    )
    assert fault.kind == kind
    assert words in fault.message


@pytest.mark.parametrize(
    ("api", "canned", "kind"),
    [
        (CHAT, error(429, type="insufficient_quota"), "out_of_money"),
        (CHAT, error(429, type="billing_not_active"), "out_of_money"),
        (CHAT, error(429, code="credit_balance_exhausted"), "out_of_money"),
        (RESPONSES, error(429, code="project_spend_limit_exceeded"), "out_of_money"),
        (MESSAGES, error(402), "out_of_money"),
        (MESSAGES, error(429, details={"error_code": "enforced_spend_limit_reached"}), "out_of_money"),
        (CHAT, error(401), "bad_key"),
        (MESSAGES, error(403), "bad_key"),
        (CHAT, error(400), "bad_request"),
        (MESSAGES, error(404), "bad_request"),
        (CHAT, error(400, code="context_length_exceeded"), "context_overflow"),
        (CHAT, error(400, type="exceed_context_size_error"), "context_overflow"),
        (CHAT, error(429, "Request too large for m on tokens per min"), "context_overflow"),
        (MESSAGES, error(400, "prompt is too long: 9 tokens > 8 maximum"), "context_overflow"),
        (MESSAGES, error(400, "You have reached your specified API usage limits."), "out_of_money"),
        (RESPONSES, response(end="failed", error={"code": "misalignment_policy_violation"}), "bad_request"),
        (CHAT, error(400, "This model's maximum prompt length is 8 but the request contains 9"), "context_overflow"),
        (CHAT, error(400, "Please reduce the length of the messages or completion"), "context_overflow"),
        (CHAT, error(400, "Provider returned error", metadata={"raw": "prompt is too long"}), "context_overflow"),
        (MESSAGES, error(413), "context_overflow"),
        (CHAT, error(500, headers={"x-should-retry": "false"}), "server_error"),
    ],
)
async def test_what_another_try_cannot_mend_is_not_retried_by_us_or_the_sdk(start, server, api, canned, kind):
    assert (await failure(await start(p=server.provider(api, canned)))).kind == kind
    assert len(server.bodies) == 1


@every_api
@pytest.mark.parametrize("ending", ["drop", "hang"])
async def test_a_complete_reply_stands_whatever_the_connection_does_next(start, server, api, ending, monkeypatch):
    monkeypatch.setattr("runtime.providers._wires._http._LINGER", 0.1)
    reply = await (await start(p=server.provider(api, says(api, ending=ending)))).complete("p/m", ask())
    assert (reply.message.text, len(server.bodies)) == ("hi", 1)


@pytest.mark.parametrize("api", [CHAT, MESSAGES])
async def test_a_refused_connection_is_named_with_its_remedy(start, api):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # bound, but not listening
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        fault = await failure(await start(p={"api": api, "base_url": f"http://{address}/{KEY}", "max_wait": 0.1}))
    assert fault.kind == "unreachable"
    assert fault.message == (
        f"p/m: {address}: no connection (connection refused); check base_url, and that the server is running"
    )


async def test_a_host_name_that_does_not_resolve_is_unreachable(start, monkeypatch):
    def no_such_name(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr("socket.getaddrinfo", no_such_name)
    fault = await failure(await start(p={"base_url": "http://localhost:9/v1", "max_wait": 0}))
    assert (fault.kind, "Name or service not known" in fault.message) == ("unreachable", True)


async def test_a_client_that_cannot_be_built_is_a_typed_error(start, monkeypatch):
    def no_certificates(**options):
        raise FileNotFoundError

    monkeypatch.setattr("openai.DefaultAioHttpClient", no_certificates)
    assert "SSL_CERT" in (await failure(await start(p={"base_url": "http://127.0.0.1:9/v1"}))).message


async def test_an_endless_stream_is_cut_off_and_not_retried(start, server, monkeypatch):
    monkeypatch.setattr("runtime.providers._wires._sse.MAX_STREAM_BYTES", 1 << 20)
    fault = await failure(await start(p=server.provider(CHAT, Canned("data: " + "x" * (2 << 20), ending="hang"))))
    assert (fault.kind, "passed 1 MB" in fault.message, len(server.bodies)) == ("bad_reply", True, 1)


async def test_half_a_character_does_not_spoil_the_reply(start, server):
    reply = await (await start(p=server.provider(CHAT, says(CHAT, "a \ud83d b")))).complete("p/m", ask())
    assert '"a ? b"' in reply.model_dump_json()


@every_api
async def test_a_key_that_the_server_echoes_appears_nowhere(start, server, api, monkeypatch):
    monkeypatch.setenv("LLM_KEY", f" {KEY}\r\n")
    echo = f"Wrong key:\n\x1b[31m{KEY}, or sk-abcd****wxyz" + "." * 335 + KEY
    responses = error(401, echo), sse({"type": "error", "error": {"message": echo}})
    providers = await start(p=server.provider(api, *responses, api_key_env="LLM_KEY", max_attempts=1))
    with capture_logs() as logs:
        faults = [await failure(providers) for _ in responses]
    everything = repr([logs, providers.snapshot(), [traceback.format_exception(fault) for fault in faults]])
    assert KEY in server.headers[0]["authorization"]
    assert not any(secret in everything for secret in (KEY[:7], "sk-abcd"))
    assert faults[0].message.endswith("check the key in LLM_KEY")
    assert all(fault.message.isprintable() for fault in faults)
    assert "Wrong key" in state(providers).last_error


def test_a_key_is_hidden_in_a_url_too():
    assert ProviderEndpoint("http://localhost", "a/b+c==").redact("at ?key=a%2Fb%2Bc%3D%3D") == "at ?key=[key]"


@every_api
@pytest.mark.parametrize("named", [True, False])
async def test_the_vendors_credentials_go_to_no_other_provider(start, server, api, named, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
        for vendor in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{vendor}_{name}", "vendors")
            monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "X-Gateway-Key: vendors\nAuthorization: Bearer vendors")
    monkeypatch.setenv("LLM_KEY", KEY)
    providers = await start(p=server.provider(api, says(api), api_key_env="LLM_KEY" if named else None))
    await providers.complete("p/m", ask())
    sent = " ".join(server.headers[0].values())
    assert "vendors" not in sent
    assert (KEY in sent) == named


@pytest.mark.parametrize(("vendor", "api"), [("openai", RESPONSES), ("anthropic", MESSAGES)])
async def test_a_built_in_provider_uses_its_sdks_variables(start, server, vendor, api, monkeypatch):
    providers = await start()
    with pytest.raises(UsageError, match=f"{vendor.upper()}_API_KEY is not set"):
        providers.check(f"{vendor}/m")
    monkeypatch.setenv(f"{vendor.upper()}_API_KEY", KEY)
    monkeypatch.setenv(
        f"{vendor.upper()}_BASE_URL", server.provider(api, says(CHAT if vendor == "openai" else api))["base_url"]
    )
    assert (await providers.complete(f"{vendor}/m", ask())).model == f"{vendor}/m"
    assert KEY in server.headers[0]["authorization"]


async def test_ollama_is_found_through_its_own_variable_and_never_a_proxy(start, faultline, server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{faultline.port}")
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    await (await start()).complete("ollama/org/qwen:7b", ask(), timeout=5)
    assert [each["body"]["model"] for each in faultline.requests()] == ["org/qwen:7b"]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"api_key_env": f"sk-{KEY}"}, "not the key itself"),
        ({"base_url": f"localhost:8000/{KEY}"}, "http:// or https://"),
        ({"base_url": "http://host:port"}, "http:// or https://"),
        ({"base_url": f"http://me:{KEY}@host"}, "no password"),
        ({"base_url": "http://a..b"}, "http:// or https://"),
        ({"stream_idle": "0s"}, "greater than 0"),
        ({"max_concurrent": 0}, "greater than or equal to 1"),
    ],
)
def test_bad_settings_are_refused_without_being_echoed(settings, remedy):
    with pytest.raises(ValidationError, match=remedy) as caught:
        ProviderSettings(**settings)
    assert KEY not in str(caught.value)
