"""The API over TCP: who gets in, and what is refused."""

import asyncio
import gzip
import io
import json
import resource
import socket
import stat
from urllib.parse import urlsplit

import aiohttp
import pytest

from actors import KILLED, ActorDied
from runtime import Runtime
from runtime.agents import Limits
from runtime.config import Config, HttpSettings
from runtime.control import operations as ops
from runtime.control._http import _wire
from runtime.errors import UsageError
from runtime.sessions import Sessions
from tests.control.harness import serving
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")


async def refusal(response):
    return response.status, (await response.json())["error"]["kind"]


async def connect(live):
    return await asyncio.open_connection("127.0.0.1", urlsplit(live.url).port)


async def test_a_run_goes_from_submit_to_result(live):
    assert live.url.startswith("http://127.0.0.1:")
    body = b"\xef\xbb\xbf" + json.dumps({"task": "héllo", "role": "writer"}, ensure_ascii=False).encode() + b"\r\n"
    accepted = await (await live.http.post("/api/submit", data=body)).json()
    result = await (await live.http.get("/api/wait", params={"id": accepted["id"], "timeout": "30"})).json()
    assert (result["status"], result["output"]) == ("completed", "answer to héllo")


async def test_an_approval_with_arguments_that_the_tool_lacks_is_refused(live):
    await live.perform(ops.Submit("work", role="mailer", session="s", id="r"))
    await live.actor("s/mailer/0", status="waiting")
    refused = await live.http.post("/api/approve", json={"id": "r", "arguments": {"to": "Bo"}})
    assert await refusal(refused) == (400, "bad_arguments")
    assert (await live.http.post("/api/approve", json={"id": "r", "arguments": {}})).status == 200
    assert "mail sent" in (await live.perform(ops.Wait("r")))["output"]


async def test_a_busy_session_queues_or_refuses_and_the_turn_is_flagged_beside_an_approval(live):
    async def submit(task, on_busy):
        body = {"task": task, "id": task, "role": "mailer", "session": "s", "on_busy": on_busy}
        return await live.http.post("/api/submit", json=body)

    async def waiting():
        report = await (await live.http.get("/api/show?id=mail")).json()
        return report["approvals"] and report

    await submit("mail", "queue")
    assert (await (await submit("stop", "queue")).json())["behind"] == "mail"
    assert await refusal(await submit("more", "reject")) == (409, "session_busy")
    assert await refusal(await submit("more", "later")) == (400, "bad_request")
    assert (await until(waiting))["unread"] == [{"text": "stop", "run": "stop"}]


async def test_files_go_in_and_out_and_notes_are_listed(live):
    body = {"task": "x", "role": "writer", "session": "s", "files": {"./a.md": "héllo"}}
    assert (await live.http.post("/api/submit", json=body)).status == 200
    assert await (await live.http.get("/api/files?session=s")).json() == {"files": {"a.md": "héllo"}}
    assert await refusal(await live.http.post("/api/submit", json=body | {"files": {"a": 1}})) == (400, "bad_request")
    assert await (await live.http.get("/api/memory?role=writer")).json() == {"notes": []}
    missing = await live.http.post("/api/delete-note", json={"role": "writer", "id": "abc"})
    assert await refusal(missing) == (404, "unknown_note")


async def test_nothing_but_the_probes_answers_without_the_token(live):
    paths = [f"/api/{kind.name}" for kind in ops.Operation.__subclasses__()]
    paths += ["/api/follow", "/api/pipe", "/metrics", "/v1/models", "/v1/chat/completions", "/nowhere"]
    async with aiohttp.ClientSession(live.url) as stranger:
        for path in paths:
            for method in ("GET", "POST"):
                assert (await stranger.request(method, path)).status == 401, path
        for wrong in ("", "Bearer", f"Bearer {live.token[:-1]}", f"Basic {live.token}", "Bearer é"):
            assert (await stranger.get("/api/dump", headers={"Authorization": wrong})).status == 401
        assert (await stranger.get("/api/dump", params={"token": live.token})).status == 401
        assert (await stranger.get("/api/dump", headers={"Authorization": f"bearer {live.token}"})).status == 200
        for probe in ("/healthz", "/readyz"):
            assert await (await stranger.get(probe)).json() == {"ok": True}


async def test_another_origin_or_an_unknown_host_is_refused_even_with_the_token(tmp_path):
    async with serving(tmp_path, http={"allowed_hosts": "Agents.Internal"}) as live:
        for headers, status in (
            ({"Origin": live.url}, 200),
            ({"Host": "localhost:9"}, 200),
            ({"Host": "[::1]:9"}, 200),
            ({"Host": "agents.internal", "Origin": "https://agents.internal"}, 200),
            ({"Origin": "https://example.com"}, 403),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Host": "example.com"}, 403),
            ({"Host": "localhost.example.com", "Origin": "http://localhost.example.com"}, 403),
        ):
            response = await live.http.get("/api/health", headers=headers)
            assert response.status == status, headers
            assert "Access-Control-Allow-Origin" not in response.headers


async def test_a_generated_token_is_private_and_lasts(tmp_path):
    async with serving(tmp_path) as first:
        assert len(first.token) >= 40
    file = tmp_path / "http-token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_bytes(b"\xef\xbb\xbf" + first.token.encode() + b"\r\n")
    file.chmod(0o644)
    async with serving(tmp_path) as second:
        assert (await second.http.get("/api/health", headers={"Authorization": f"Bearer {first.token}"})).status == 200
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


async def test_a_configured_token_is_used_and_must_be_set(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="MY_TOKEN, which is not set"):
        async with serving(tmp_path, http={"token_env": "MY_TOKEN"}):
            pass
    monkeypatch.setenv("MY_TOKEN", "chosen")
    async with serving(tmp_path, http={"token_env": "MY_TOKEN"}) as live:
        assert (await live.http.get("/api/health", headers={"Authorization": "Bearer chosen"})).status == 200
        assert (await live.http.get("/api/health")).status == 401
    assert not (tmp_path / "http-token").exists()


async def test_a_port_in_use_is_named_and_leaves_no_socket_behind(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UsageError, match=f"127.0.0.1:{port}: Address already in use; choose"):
            async with Runtime(Config(http=HttpSettings(enabled=True, port=port)), state_dir=tmp_path):
                pass
    assert not (tmp_path / "control.sock").exists()


async def test_bad_requests_get_their_cause(live):
    for method, path, body, expected in (
        ("POST", "/api/submit", b"{", (400, "bad_request")),
        ("POST", "/api/submit", b"[]", (400, "bad_request")),
        ("POST", "/api/submit", b'{"task": 1}', (400, "bad_request")),
        ("POST", "/api/submit", b'{"task": "\xff"}', (400, "bad_request")),
        ("POST", "/api/submit", b'{"task": "x", "rol": "writer"}', (400, "bad_request")),
        ("POST", "/api/submit", b'{"task": ' + b"[" * 100_000, (400, "bad_request")),
        ("POST", "/api/submit", b'{"task": "x", "timeout": true}', (400, "bad_request")),
        ("POST", "/api/wait", b'{"id": "r", "timeout": NaN}', (400, "bad_request")),
        ("POST", "/api/dump?session=s", b"", (400, "bad_request")),
        ("GET", "/api/dump?stuck=perhaps", None, (400, "bad_request")),
        ("GET", "/api/runs?limit=99999999999999999999", None, (400, "bad_request")),
        ("GET", "/api/stop", None, (405, "wrong_method")),
        ("GET", "/api/dupm", None, (404, "unknown_operation")),
        ("POST", "/api/pipe", b"", (404, "unknown_operation")),
        ("GET", "/api/show?id=nothing", None, (404, "unknown_run")),
        ("GET", "/nowhere", None, (404, "unknown_route")),
    ):
        assert await refusal(await live.http.request(method, path, data=body)) == expected, (path, body and body[:40])
    packed = await live.http.post("/api/submit", data=gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"})
    assert packed.status == 400
    assert await live.perform(ops.Runs()) == {"runs": []}


async def test_a_wrong_argument_is_named_with_its_remedy(live):
    for body, message in (
        ({"tsak": "x"}, "there is no argument 'tsak'; did you mean 'task'?"),
        ({}, "task is missing; add it"),
        ({"task": "x", "depth": True}, "depth: it must be a valid integer"),
    ):
        assert (await (await live.http.post("/api/submit", json=body)).json())["error"]["message"] == message


async def test_a_part_that_is_restarting_is_worth_a_retry(live, monkeypatch):
    async def die(*_):
        raise ActorDied("_journal", KILLED)

    monkeypatch.setattr(Sessions, "report", die)
    response = await live.http.get("/api/show?id=r")
    assert (await refusal(response), response.headers["Retry-After"]) == ((503, "restarting"), "1")


async def test_a_body_past_the_limit_is_refused_before_it_is_sent(tmp_path):
    async with serving(tmp_path, http={"max_body": 1000}) as live:
        reader, writer = await connect(live)
        head = f"Host: localhost\r\nAuthorization: Bearer {live.token}\r\nContent-Length: {10**12}"
        writer.write(f"POST /api/submit HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline()
        writer.close()
        undeclared = await live.http.post("/api/submit", data=io.BytesIO(b" " * 1001), chunked=True)
        assert await refusal(undeclared) == (413, "too_large")
        assert (await live.http.post("/api/health", data=b" " * 1000)).status == 200


async def test_a_body_that_never_arrives_is_given_up_on(live, monkeypatch):
    monkeypatch.setattr(_wire, "BODY_TIMEOUT", 0.01)
    reader, writer = await connect(live)
    head = f"Host: localhost\r\nAuthorization: Bearer {live.token}\r\nContent-Length: 10"
    writer.write(f"POST /api/submit HTTP/1.1\r\n{head}\r\n\r\n".encode())
    assert b" 408 " in await reader.readline()
    writer.close()


async def test_connections_past_the_limit_get_429_while_the_socket_still_answers(tmp_path):
    async with serving(tmp_path, http={"max_connections": 2}) as live:
        held = [await live.http.get("/api/follow") for _ in range(2)]
        refused = await live.http.get("/api/health")
        assert (await refusal(refused), refused.headers["Retry-After"]) == ((429, "busy"), "1")
        assert (await live.perform(ops.Health()))["ready"]
        held[0].close()

        async def admitted():
            return (await live.http.get("/api/health")).ok

        await until(admitted)
        held[1].close()


async def test_runs_past_the_limit_get_429(tmp_path):
    async with serving(tmp_path, limits=Limits(active_runs=1)) as live:
        task = {"task": "hang", "role": "writer", "session": "s"}  # on one worker, since each has its own bound
        first, second = [await live.http.post("/api/submit", json=task) for _ in "12"]
        assert first.status == 200
        assert (await refusal(second), second.headers["Retry-After"]) == ((429, "busy"), "1")


async def test_a_draining_runtime_is_alive_but_not_ready(live):
    await live.rt.drain(0)
    assert [(await live.http.get(probe)).status for probe in ("/healthz", "/readyz")] == [200, 503]
    assert (await live.perform(ops.Health()))["reason"] == "draining"
    assert await refusal(await live.http.post("/api/submit", json={"task": "x"})) == (503, "draining")


async def test_a_full_disk_is_not_ready_until_there_is_room_again(tmp_path):
    async def ready():
        return (await live.http.get("/readyz")).ok

    async with serving(tmp_path, lease=0.3) as live:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max(file.stat().st_size for file in tmp_path.iterdir()), limits[1]))
        try:
            refused = await live.http.post("/api/submit", json={"task": "x" * 500_000, "role": "writer"})
            assert await refusal(refused) == (503, "storage_unavailable")
            assert not await ready()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await until(ready)  # with no further run, since a load balancer would send none


@pytest.mark.one_process
async def test_a_cancelled_run_is_retried_and_forked(live):
    await live.perform(ops.Submit("work", role="mailer", session="s", id="r"))
    await live.actor("s/mailer/0", status="waiting")
    assert await refusal(await live.http.post("/api/retry", json={"id": "r"})) == (400, "not_finished")
    await live.perform(ops.Cancel("r"))
    retry = await (await live.http.post("/api/retry", json={"id": "r"})).json()
    await live.actor("s/mailer/0", status="waiting")
    await live.perform(ops.Approve(retry["id"]))
    assert "mail sent" in (await live.perform(ops.Wait(retry["id"])))["output"]
    assert await refusal(await live.http.post("/api/fork", json={"id": "r", "step": "9:9"})) == (404, "unknown_step")
    fork = await (await live.http.post("/api/fork", json={"id": "r", "step": "0:0", "new_id": "f"})).json()
    assert (fork["id"], (await live.perform(ops.Show("f")))["origin"]["guarded"]) == ("f", ["send_mail"])
