"""Gateways and clouds: queries, headers, keys that expire, private certificates, and the SDKs' own cloud clients."""

import asyncio
import base64
import json
import ssl
import struct
import subprocess
import traceback
import zlib
from itertools import count
from urllib.parse import parse_qsl

import pytest
from pydantic import ValidationError

from runtime import Runtime
from runtime._keys import system_key
from runtime.config import load_config
from runtime.errors import UsageError
from runtime.providers import ProviderSettings
from tests.providers.canned import Canned, CannedServer, error, says
from tests.providers.support import APIS, ask, every_api, failure, many

CHAT, RESPONSES, MESSAGES = APIS
KEY = "correct-horse-battery-staple"
PATHS = {CHAT: "/chat/completions", RESPONSES: "/responses", MESSAGES: "/v1/messages"}


def a_key():
    return KEY


def keys_seen(server):
    return [headers["authorization"].removeprefix("Bearer ") for headers in server.headers]


@every_api
async def test_a_query_and_headers_reach_the_server_and_no_message(start, server, monkeypatch, api):
    monkeypatch.setenv("GATEWAY_KEY", KEY)
    settings = server.provider(api, says(api), error(401, f"{KEY}, signed a/long+signature"))
    settings["base_url"] += "/base/?api-version=2024-10-21&sig=a%2Flong%2Bsignature"
    providers = await start(p=settings | {"headers": {"X-Team": "blue"}, "headers_env": {"api-key": "GATEWAY_KEY"}})
    await providers.complete("p/m", ask())
    path, _, query = server.paths[0].partition("?")
    assert (path, parse_qsl(query)) == (
        f"/base{PATHS[api]}",
        [("api-version", "2024-10-21"), ("sig", "a/long+signature")],
    )
    assert [server.headers[0].get(name) for name in ("x-team", "api-key", "authorization")] == ["blue", KEY, None]
    refusal = await failure(providers.complete("p/m", ask()))
    assert refusal.message.endswith("[key], signed [key]; check the key in headers_env")


@every_api
async def test_a_header_may_replace_the_authorization_and_follows_no_redirect(start, server, api):
    async with CannedServer() as elsewhere:
        moved = Canned(status=307, headers={"location": elsewhere.url})
        providers = await start(p=server.provider(api, moved, headers={"authorization": "Basic abc"}))
        assert "HTTP 307" in (await failure(providers.complete("p/m", ask()))).message
    assert (server.headers[0].getall("authorization"), elsewhere.bodies) == (["Basic abc"], [])


@every_api
async def test_a_key_in_a_file_is_read_again_once_it_is_refused(start, server, tmp_path, api):
    (file := tmp_path / "token").write_text("first\n")
    script = says(api), error(401), says(api), error(401, "first and second have expired")
    providers = await start(p=server.provider(api, *script, api_key_file=file))
    await providers.complete("p/m", ask())
    file.write_text("second\n")
    await providers.complete("p/m", ask())
    refusal = await failure(providers.complete("p/m", ask()))
    assert keys_seen(server) == ["first", "first", "second", "second"]
    assert refusal.message.endswith("[key] and [key] have expired; check the key in api_key_file")


async def test_requests_that_are_refused_together_share_one_new_key(start, server):
    numbers, refused = count(1), asyncio.Event()

    async def token():
        if (number := next(numbers)) > 1:
            await refused.wait()
        return f"token-{number}"

    def answer(request):
        if len(server.bodies) == 5:
            refused.set()
        return error(401) if request.headers["authorization"].endswith("-1") else says(CHAT)

    await many(await start(p=server.provider(CHAT, answer, api_key_function=token)), 5, "p/m")
    assert keys_seen(server) == ["token-1"] * 5 + ["token-2"] * 5


async def test_a_key_that_is_always_refused_fails_at_once(start, server):
    numbers = count(1)
    providers = await start(p=server.provider(CHAT, error(401), api_key_function=lambda: f"token-{next(numbers)}"))
    assert (await failure(providers.complete("p/m", ask()))).kind == "bad_key"
    assert keys_seen(server) == ["token-1", "token-2"]


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda: int(KEY), "raised ValueError"), (lambda: None, "holds no key"), (lambda: f"{KEY}\nX: y", "characters")],
)
async def test_a_key_function_that_fails_is_named_and_reveals_nothing(start, server, function, words):
    refusal = await failure((await start(p=server.provider(CHAT, api_key_function=function))).complete("p/m", ask()))
    assert (refusal.kind, words in refusal.message, server.bodies) == ("bad_key", True, [])
    assert KEY not in "".join(traceback.format_exception(refusal))


async def test_a_config_names_a_key_function_or_a_file_beside_it(start, server, tmp_path):
    (tmp_path / "beamtree.toml").write_text('[providers.p]\napi_key_file = "token"')
    assert load_config(tmp_path / "beamtree.toml").providers["p"].api_key_file == tmp_path / "token"
    named = server.provider(CHAT, says(CHAT), api_key_function=f"{__name__}:a_key")
    providers = await start(p=named, q=server.provider(CHAT, api_key_file=tmp_path / "token"))
    await providers.complete("p/m", ask())
    assert keys_seen(server) == [KEY]
    with pytest.raises(UsageError, match="api_key_file cannot be read"):
        providers.check("q/m")


async def test_a_key_function_beside_the_config_is_used_even_if_its_modules_name_is_taken(server, tmp_path):
    (tmp_path / "secrets.py").write_text(f"def fetch():\n    return {KEY!r}")
    server.provider(CHAT, says(CHAT))
    table = f'[providers.p]\nbase_url = "{server.url}"\napi_key_function = "secrets:fetch"'
    (file := tmp_path / "beamtree.toml").write_text(f'[runtime]\nmodel = "p/m"\n{table}')
    async with Runtime(config=file) as rt:
        await rt.complete("hello")
    assert keys_seen(server) == [KEY]


async def test_anthropics_auth_token_serves_when_there_is_no_key(start, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.provider(MESSAGES, says(MESSAGES))["base_url"])
    await (await start()).complete("anthropic/m", ask())
    assert keys_seen(server) == [KEY]


async def test_a_local_server_without_tls_needs_no_certificate_file(start, server, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "gone.pem"))
    providers = await start(p=server.provider(CHAT, says(CHAT)))
    assert (await providers.complete("p/m", ask())).message.text == "hi"


@pytest.mark.parametrize("api", [CHAT, MESSAGES])
async def test_a_private_certificate_is_trusted_on_loopback_too(start, tmp_path, monkeypatch, api):
    pem, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", pem, "-keyout", key], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem, key)
    async with CannedServer(context) as server:
        settings = server.provider(api, says(api), max_wait=0, max_attempts=1)
        providers = await start(before=settings, after=settings)
        assert "certificate" in (await failure(providers.complete("before/m", ask()))).message
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        for _ in range(2):  # the second is a repeat
            assert (await providers.complete("after/m", ask())).message.text == "hi"


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"headers": {"X: y": "z"}}, "names of headers"),
        ({"headers": {"X": f"{KEY}\r\nY: z"}}, "one line"),
        ({"headers_env": {"X": KEY}}, "not the key itself"),
        ({"api_key_function": KEY}, "module:name"),
        ({"api_key_env": "A", "api_key_file": "b"}, "keep one"),
        ({"client": "a:b", "headers": {"X": KEY}}, "give it to the client"),
    ],
)
def test_bad_settings_are_refused_without_being_echoed(settings, remedy):
    with pytest.raises(ValidationError, match=remedy) as caught:
        ProviderSettings(**settings)
    assert KEY not in str(caught.value)


async def test_a_stream_outlives_the_providers_supervisor(start, server, registry):
    async def restart_then_answer(request):
        await registry.lookup(system_key("providers")).stop()
        return says(CHAT)

    providers = await start(p=server.provider(CHAT, restart_then_answer, says(CHAT), max_attempts=1))
    assert [(await providers.complete("p/m", ask())).message.text for _ in range(2)] == ["hi", "hi"]


# Each client has dummy credentials and a loopback address, so that none looks for real ones.


async def test_azures_client_addresses_a_deployment_and_stays_its_owners(start, server):
    from openai import AsyncAzureOpenAI

    server.provider(CHAT, error(500), says(CHAT), error(401, KEY))
    async with AsyncAzureOpenAI(azure_endpoint=server.url, api_version="2024-10-21", api_key=KEY) as client:
        providers = await start(p={"client": client})
        assert (await providers.complete("p/mine", ask(max_output_tokens=9))).message.text == "hi"
        assert KEY not in (await failure(providers.complete("p/mine", ask()))).message
        assert providers.snapshot()[0].faults == {"server_error": 1, "bad_key": 1}  # so the SDK made no retry
        await providers.reconfigure({})
        assert not client.is_closed()
    assert server.paths[1] == "/openai/deployments/mine/chat/completions?api-version=2024-10-21"
    assert (server.headers[1]["api-key"], server.bodies[1]["max_completion_tokens"]) == (KEY, 9)


async def test_vertexs_client_is_made_by_a_function_and_closed_by_us(start, server):
    from anthropic import AsyncAnthropicVertex

    client = AsyncAnthropicVertex(region="eu", project_id="mine", access_token=KEY, base_url=server.url)
    server.provider(MESSAGES, says(MESSAGES))
    providers = await start(p={"api": MESSAGES, "client": lambda: client})
    assert (await providers.complete("p/m@1", ask("half a \ud83d character"))).message.text == "hi"
    assert server.paths == ["/projects/mine/locations/eu/publishers/anthropic/models/m@1:streamRawPredict"]
    assert (keys_seen(server), "model" in server.bodies[0]) == ([KEY], False)
    await providers.reconfigure({})
    assert client.is_closed()


def frames(canned):
    """A stream's events in AWS's binary framing."""
    fields = [(b":event-type", b"chunk"), (b":message-type", b"event")]
    headers = b"".join(bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value for name, value in fields)
    for event in canned.body.strip().split("\n\n"):
        payload = json.dumps({"bytes": base64.b64encode(event.removeprefix("data: ").encode()).decode()}).encode()
        prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
        yield frame + struct.pack(">I", zlib.crc32(frame))


async def test_bedrocks_client_signs_the_request_and_its_frames_are_read(start, server, no_backoff):
    from anthropic import AsyncAnthropicBedrock

    whole = b"".join(frames(says(MESSAGES)))
    server.provider(MESSAGES, Canned(whole[:-9]), Canned(whole[:-1] + b"?"), Canned(whole))
    dummy = {"aws_access_key": "AKIDUMMY", "aws_secret_key": KEY, "aws_region": "us-east-1"}
    providers = await start(p={"api": MESSAGES, "client": lambda: AsyncAnthropicBedrock(base_url=server.url, **dummy)})
    assert (await providers.complete("p/m-v1:0", ask())).message.text == "hi"
    assert server.paths == ["/model/m-v1:0/invoke-with-response-stream"] * 3
    assert server.headers[0]["authorization"].startswith("AWS4-HMAC-SHA256 Credential=AKIDUMMY/")


async def test_a_client_that_does_not_suit_is_named(start, server):
    from openai import AsyncOpenAI, OpenAI

    options = {"base_url": server.url, "api_key": KEY}
    providers = await start(
        sync={"client": lambda: OpenAI(**options)},
        other={"client": lambda: AsyncOpenAI(**options), "api": MESSAGES},
        broken={"client": lambda: int(KEY)},
    )
    for name, words in [("sync", "async client"), ("other", "anthropic package"), ("broken", "(ValueError)")]:
        refusal = await failure(providers.complete(f"{name}/m", ask()))
        assert (refusal.kind, words in refusal.message, KEY in refusal.message) == ("bad_config", True, False)
