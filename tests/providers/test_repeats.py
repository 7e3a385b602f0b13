"""A request that reuses an earlier one's URL and headers fares as one that the SDK has built."""

import gzip

import pytest

from runtime.errors import BeamtreeError
from runtime.providers._wires._sdk import Sdk
from tests.providers.canned import Canned, CannedServer, error, says
from tests.providers.support import ask, every_api


def in_latin_1(request):
    request.transport.write("HTTP/1.1 502 Passerelle erronée\r\nConnection: close\r\n\r\n".encode("latin-1"))
    request.transport.close()
    return Canned()


FAULTS = [
    error(400, "prompt is too long", code="context_length_exceeded"),
    error(401, "who?", {"x-request-id": "r1"}),
    error(429, "no funds", type="insufficient_quota"),
    Canned('{"error": "only a text"}', 404),
    Canned("<html>Bad gateway</html>", 502),
    Canned("", 304),
    lambda request: request.transport.abort() or Canned(),
]


@pytest.fixture
def built(monkeypatch):
    """The path of each request that an SDK builds."""
    paths, post = [], Sdk._post_through_sdk
    monkeypatch.setattr(Sdk, "_post_through_sdk", lambda sdk, *args: paths.append(args[0]) or post(sdk, *args))
    return paths


@every_api
async def test_later_requests_differ_from_the_first_only_in_their_body(start, server, built, monkeypatch, api):
    monkeypatch.setenv("KEY", "secret")
    settings = server.provider(api, says(api), api_key_env="KEY", headers={"X-Team": "blue"})
    providers = await start(p=settings | {"base_url": f"{server.url}?version=1"})
    for text in ("one", "and a longer one"):
        await providers.complete("p/m", ask(text))
    first, second = ({k.lower(): v for k, v in each.items() if k != "Content-Length"} for each in server.headers)
    assert (second, server.paths[1], len(built)) == (first, server.paths[0], 1)
    assert "and a longer one" in str(server.bodies[1])


@every_api
async def test_a_fault_reads_the_same_before_and_after_a_request_has_worked(start, server, built, api):
    names = [f"p{n}" for n in range(len(FAULTS))]
    script = [each for fault in FAULTS for each in (fault, says(api), fault)]
    providers = await start(**dict.fromkeys(names, server.provider(api, *script, max_attempts=1)))

    async def failure(name):
        with pytest.raises(BeamtreeError) as caught:
            await providers.complete(f"{name}/m", ask())
        return caught.value.kind, caught.value.message

    for name in names:
        before = await failure(name)
        await providers.complete(f"{name}/m", ask())
        assert await failure(name) == before
    assert (len(built), len(server.bodies)) == (2 * len(FAULTS), len(script))


@every_api
@pytest.mark.parametrize("broken", [{"ending": "drop"}, {"headers": {"content-encoding": "gzip"}}])
async def test_a_status_stands_though_its_body_cannot_be_read(start, server, api, broken):
    providers = await start(p=server.provider(api, says(api), Canned("who", 401, **broken)))
    await providers.complete("p/m", ask())
    with pytest.raises(BeamtreeError, match="HTTP 401") as caught:
        await providers.complete("p/m", ask())
    assert caught.value.kind == "bad_key"


@every_api
async def test_a_redirect_is_asked_for_again(start, server, api):
    def answer(request):
        return says(api) if request.path == "/moved" else Canned("", 307, {"location": "/moved"})

    providers = await start(p=server.provider(api, answer))
    for _ in range(2):
        await providers.complete("p/m", ask())
    assert server.paths[2:] == server.paths[:2]


@every_api
async def test_a_servers_latest_cookie_goes_back_to_it(start, server, api):
    replies = (says(api, headers={"set-cookie": f"route={n}; Path=/"}) for n in range(3))
    providers = await start(p=server.provider(api, *replies))
    for _ in range(3):
        await providers.complete("p/m", ask())
    assert [each.get("cookie") for each in server.headers] == [None, "route=0", "route=1"]


@every_api
async def test_a_status_line_that_is_not_utf_8_is_a_server_error(start, server, api):
    providers = await start(p=server.provider(api, in_latin_1, says(api), in_latin_1, says(api)))
    for _ in range(2):
        await providers.complete("p/m", ask())
    assert len(server.bodies) == 4


@every_api
async def test_a_redirect_that_begins_later_is_followed_and_takes_no_key_elsewhere(start, server, monkeypatch, api):
    monkeypatch.setenv("KEY", "secret")
    async with CannedServer() as elsewhere:
        elsewhere.responses.append(says(api))
        moved = Canned("", 307, {"location": elsewhere.url})
        providers = await start(p=server.provider(api, says(api), moved, api_key_env="KEY"))
        for _ in range(3):
            await providers.complete("p/m", ask())
    assert (elsewhere.bodies, len(server.bodies)) == (server.bodies[2:], 4)  # only one is sent twice
    assert "secret" not in str(elsewhere.headers)
    assert elsewhere.url.endswith(elsewhere.headers[0]["host"])


@every_api
async def test_configured_headers_go_with_every_request_and_follow_no_later_redirect(start, server, built, api):
    headers = {"Host": "gateway", "Cookie": "team=blue", "Accept-Encoding": "identity"}
    providers = await start(p=server.provider(api, says(api), Canned("", 307, {"location": "/on"}), headers=headers))
    await providers.complete("p/m", ask())
    with pytest.raises(BeamtreeError, match="HTTP 307"):
        await providers.complete("p/m", ask())
    assert ([{name: each[name] for name in headers} for each in server.headers], len(built)) == ([headers] * 3, 2)


@every_api
async def test_a_compressed_stream_is_read_each_time(start, server, api):
    compressed = Canned(gzip.compress(says(api).body.encode()), headers={"content-encoding": "gzip"})
    providers = await start(p=server.provider(api, says(api), compressed))
    plain, again = [await providers.complete("p/m", ask()) for _ in range(2)]
    assert (again, len(server.bodies)) == (plain, 2)


@every_api
async def test_every_request_goes_through_a_proxy(start, server, monkeypatch, api):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    providers = await start(p=server.provider(api, says(api), base_url="http://provider.invalid"))
    for _ in range(2):
        await providers.complete("p/m", ask())
    assert [path.startswith("http://provider.invalid/") for path in server.paths] == [True, True]


@every_api
@pytest.mark.parametrize("worked", [0, 1])
async def test_only_the_start_of_an_endless_error_is_read(start, server, api, worked):
    endless = Canned("no " * 400_000, 401, ending="hang")
    providers = await start(p=server.provider(api, *[says(api)] * worked, endless))
    for _ in range(worked):
        await providers.complete("p/m", ask())
    with pytest.raises(BeamtreeError, match="HTTP 401"):
        await providers.complete("p/m", ask())


@every_api
async def test_a_redirect_loop_that_begins_later_shows_no_part_of_the_url(start, server, api):
    settings = server.provider(api, says(api), Canned("", 307, {"location": "/secret"}), max_attempts=1, max_wait=0)
    providers = await start(p=settings)
    await providers.complete("p/m", ask())
    with pytest.raises(BeamtreeError, match="redirects") as raised:
        await providers.complete("p/m", ask())
    assert "secret" not in str(raised.value)
