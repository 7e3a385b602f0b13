"""What MCP servers answer that the SDK's own server never would: lost sessions, bad listings and odd results."""

import asyncio
import json
from itertools import count

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from structlog.testing import capture_logs

from runtime.tools import McpSettings, ToolResult
from tests.support import media
from tests.support.agents import Gate
from tests.tools.harness import running

PAID = ToolResult("paid")


def text(*texts):
    return [{"type": "text", "text": each} for each in texts]


def error(request, status, message, **more):
    body = {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32000, "message": message, **more}}
    return web.json_response(body, status=status)


class Desk:
    """A server with sessions. `calls` has the arguments of each call that it ran."""

    def __init__(self):
        self.sessions, self.calls, self._ids = set(), [], count()
        self.tools = [{"name": "pay", "inputSchema": {"type": "object"}}]
        self.on_call = lambda request: {"content": text("paid")}
        self.on_ping = lambda request: {}
        self.on_lost = lambda request: error(request, 400, "No valid session")

    async def handle(self, http):
        if http.method != "POST":
            return web.Response(status=405)
        if "id" not in (request := await http.json()):
            return web.Response(status=202)
        headers = {}
        if request["method"] == "initialize":
            self.sessions.add(headers.setdefault("mcp-session-id", str(next(self._ids))))
            about = {"name": "desk", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about}
        elif http.headers.get("mcp-session-id") not in self.sessions:
            return self.on_lost(request)
        elif request["method"] == "tools/call":
            self.calls.append(request["params"]["arguments"])
            result = self.on_call(request)
        else:
            result = self.on_ping(request) if request["method"] == "ping" else {"tools": self.tools}
        if asyncio.iscoroutine(result):
            result = await result
        if isinstance(result, web.Response):
            return result
        return web.json_response({"jsonrpc": "2.0", "id": request["id"], "result": result}, headers=headers)


@pytest.fixture
async def desk():
    desk = Desk()
    async with RawTestServer(desk.handle, host="127.0.0.1") as server:
        desk.url = str(server.make_url("/mcp"))
        yield desk


def connected(desk, **options):
    return running({"desk": McpSettings(url=desk.url, **options)})


@pytest.mark.parametrize(("status", "is_json"), [(400, True), (404, False), (401, False), (500, True), (200, True)])
async def test_calls_after_a_restart_run_once_whatever_the_status(desk, status, is_json):
    desk.on_lost = lambda request: error(request, status, "?") if is_json else web.Response(status=status)
    async with connected(desk) as bench:
        assert await bench.call("desk.pay", n=0) == PAID
        desk.sessions.clear()
        assert await asyncio.gather(*(bench.call("desk.pay", n=n) for n in range(1, 6))) == [PAID] * 5
    assert (sorted(call["n"] for call in desk.calls), len(desk.sessions)) == (list(range(6)), 1)


@pytest.mark.parametrize(("status", "result", "calls"), [(400, "paid", 1), (500, "outcome unknown", 0)])
async def test_a_restart_just_before_a_call_repeats_it_only_if_it_was_surely_refused(desk, status, result, calls):
    desk.on_lost = lambda request: error(request, status, "Who are you?")
    announced = []

    async def restart():
        announced.append(1)
        desk.sessions.clear()

    async with connected(desk) as bench:
        assert result in (await bench.call("desk.pay", restart)).text
        assert (len(desk.calls), announced) == (calls, [1])
        assert await bench.call("desk.pay") == PAID


@pytest.mark.parametrize("knows_ping", [True, False])
async def test_an_error_after_an_effect_is_never_taken_for_a_lost_session(desk, knows_ping):
    if not knows_ping:
        desk.on_ping = lambda request: web.Response(status=400)
    async with connected(desk, idempotent=True) as bench:
        for status, verdict in [(400, "with an error"), (404, "with an error"), (408, "unknown"), (502, "unknown")]:
            desk.on_call = lambda request, status=status: error(request, status, "No valid session")
            result = await bench.call("desk.pay", status=status)
            assert (result.is_error, verdict in result.text, f"HTTP {status}" in result.text) == (True, True, True)
        assert len(desk.sessions) == 1

        desk.on_call = lambda request: desk.sessions.clear() or error(request, 500, "Session closed")
        assert "outcome unknown" in (await bench.call("desk.pay", status=500)).text
    assert [call["status"] for call in desk.calls] == [400, 404, 408, 502, 500]


async def test_a_rate_limit_does_not_cost_the_session(desk):
    async with connected(desk) as bench:
        await bench.call("desk.pay")
        sessions, desk.sessions = desk.sessions, set()
        desk.on_lost = lambda request: web.Response(status=429)
        assert "HTTP 429" in (await bench.call("desk.pay")).text
        assert not desk.sessions
        desk.sessions = sessions
        assert await bench.call("desk.pay") == PAID


async def test_a_call_whose_answer_cannot_be_resumed_is_not_taken_for_unsent():
    desk = Desk()

    def break_off(request):
        listener.close()
        response = web.Response(text="id: 1\nretry: 1\ndata:\n\n", content_type="text/event-stream")
        response.force_close()
        return response

    async def handle(http):
        (response := await desk.handle(http)).force_close()
        return response

    desk.on_call = break_off
    async with await asyncio.get_running_loop().create_server(web.Server(handle), "127.0.0.1", 0) as listener:
        desk.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/mcp"
        async with connected(desk) as bench:
            assert "outcome unknown" in (await bench.call("desk.pay")).text
    assert desk.calls == [{}]


async def test_a_bad_tool_costs_no_other(desk):
    good = {"type": "object", "properties": {"n": {"type": ["integer", "null"], "default": None}}, "required": ["n"]}
    sloppy = {
        "properties": {"a": {"type": "str", "required": True}, "b": "int", "c": {"$ref": "#/gone"}},
        "required": 1,
    }
    desk.tools = [
        {"name": "good", "description": "Fine.", "inputSchema": good, "execution": {"taskSupport": "optional"}},
        {"name": "sloppy", "description": 7, "title": "Sloppy", "inputSchema": sloppy},
        {"name": "bare", "outputSchema": {"type": "array"}, "annotations": "none"},
        {"name": "listy", "inputSchema": {"type": "array"}},
        {"name": "wordy", "inputSchema": "anything"},
        {"name": "research", "inputSchema": good, "execution": {"taskSupport": "required"}},
        {"inputSchema": good},
        None,
    ]
    with capture_logs() as logs:
        async with connected(desk, approval=["research"]) as bench:
            tools = await bench.toolbox.resolve(["desk.*", "desk.research"])
            assert await bench.call("desk.sloppy", a=1) == PAID
    assert {name: (tool.schema.description, tool.schema.parameters) for name, tool in tools.items()} == {
        "desk_good": ("Fine.", good),
        "desk_sloppy": ("Sloppy", {"type": "object", "properties": {"a": {}, "b": {}, "c": {}}}),
        "desk_bare": ("", {"type": "object", "properties": {}}),
    }
    left_out = {each["tool"]: each["why"] for each in logs if each["event"] == "mcp.tool_left_out"}
    assert list(left_out) == ["listy", "wordy", "research", ""]
    assert "taskSupport" in left_out["research"]


IMAGE = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
RESULTS = [
    (text("2 items"), {"items": ["T-41", "é"]}, '2 items\n{"items": ["T-41", "é"]}'),
    (text("12 items"), {"id": 1, "total": 12}, '12 items\n{"id": 1, "total": 12}'),
    (text("Found:", '{\n"a": 1, "b": 2}'), {"b": 2, "a": 1}, 'Found:\n{\n"a": 1, "b": 2}'),
    (text("3"), {"result": 3}, "3"),
    (text("3"), {"result": "3"}, "3"),
    (text("1", "2"), {"result": [1, 2]}, "1\n2"),
    (text("ok"), {}, "ok"),
    ([IMAGE], {"data": "AAAA", "w": 1}, '[image/png image, not shown]\n{"data": "[not shown]", "w": 1}'),
    (text(""), {"size": 0}, '{"size": 0}'),
    ([], {"result": []}, '{"result": []}'),
    (None, {"a": 1}, '{"a": 1}'),
    (text(""), {"content": ""}, ""),
    (text(""), None, ""),
    ([{"type": "resource", "resource": {"uri": "file:///empty", "text": ""}}], None, ""),
    ([], None, "Done."),
]


async def test_the_model_reads_all_of_a_result_and_nothing_twice(desk):
    async with connected(desk) as bench:
        for content, data, expected in RESULTS:
            result = {
                key: value for key, value in [("content", content), ("structuredContent", data)] if value is not None
            }
            desk.on_call = lambda request, result=result: result
            assert await bench.call("desk.pay") == ToolResult(expected)


async def test_images_and_pdfs_are_attached_and_other_binary_content_is_named(desk):
    shot, bill = media.image(), media.pdf()
    resource = {"uri": "file:///in/bill.pdf", "mimeType": "application/pdf", "blob": media.base64_of(bill)}
    content = [IMAGE | {"data": media.base64_of(shot)}, {"type": "resource", "resource": resource}]
    content += [{"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}, IMAGE | {"data": "A"}]
    async with connected(desk) as bench:
        desk.on_call = lambda request: {"content": content, "structuredContent": {"png": media.base64_of(shot)}}
        result = await bench.call("desk.pay")
    assert [(each.data, each.name) for each in result.attachments] == [(shot.data, ""), (bill.data, "bill.pdf")]
    assert result.text.endswith('[audio/wav audio, not shown]\n[image/png image, not shown]\n{"png": "[not shown]"}')


async def test_an_errors_data_is_kept_and_its_keys_are_not(desk, monkeypatch):
    monkeypatch.setenv("DESK_KEY", key := 's3cret"key')
    data = {"field": "amount", "key": key}
    shown = json.dumps(data | {"key": "[hidden]"})
    async with connected(desk, api_key_env="DESK_KEY") as bench:
        desk.on_call = lambda request: error(request, 200, "Invalid", data=data)
        expected = f"MCP server 'desk' answered with an error: Invalid; data: {shown}"
        assert await bench.call("desk.pay") == ToolResult(expected, is_error=True)
        desk.on_call = lambda request: {"isError": True, "content": text("Invalid"), "structuredContent": data}
        assert await bench.call("desk.pay") == ToolResult(f"Invalid\n{shown}", is_error=True)


async def test_arguments_are_mended_by_the_servers_schema(desk):
    array, string = {"type": "array"}, {"type": "string"}
    properties = {
        "ids": array,
        "to": {"$ref": "#/$defs/to"},
        "body": string,
        "either": {"type": ["array", "string"]},
        "size": {"anyOf": [{"enum": ["all"]}, array]},
        "loop": {"$ref": "#/properties/loop"},
    }
    desk.tools[0]["inputSchema"] = {
        "properties": properties,
        "$defs": {"to": {"allOf": [{"type": "object", "additionalProperties": array}]}},
        "oneOf": [{"properties": {"varies": array}}, {"properties": {"varies": string}}],
    }
    kept = dict.fromkeys(["body", "either", "loop", "varies", "unlisted"], "[1]")
    async with connected(desk) as bench:
        await bench.call("desk.pay", ids="[1]", size="[2]", to=json.dumps({"cc": '["a"]'}), **kept)
        await bench.call("desk.pay", ids="{}")
        (pay,) = (await bench.toolbox.resolve(["desk.pay"])).values()
        assert pay.check(json.dumps('{"ids": "[1]"}')) is None
    assert desk.calls == [{"ids": [1], "size": [2], "to": {"cc": ["a"]}, **kept}, {"ids": "{}"}]


@pytest.mark.parametrize(
    ("options", "places"), [({"concurrency": 2}, 2), pytest.param({}, 100, marks=pytest.mark.slow)]
)
async def test_calls_wait_for_a_place_unannounced_and_a_cancelled_one_is_never_sent(desk, options, places):
    gate, announced = Gate(), []

    async def slowly(request):
        await gate()
        return {"content": text("paid")}

    async def announce():
        announced.append(1)

    desk.on_call = slowly
    async with connected(desk, **options) as bench:
        await bench.toolbox.resolve(["desk.pay"])
        calls = [asyncio.create_task(bench.call("desk.pay", announce, n=n)) for n in range(places + 10)]
        await gate.reached(places)
        assert len(announced) == places
        for call in calls[places:-1]:
            call.cancel()
        gate.open()
        assert await asyncio.gather(*calls[:places], calls[-1]) == [PAID] * (places + 1)
    assert sorted(call["n"] for call in desk.calls) == [*range(places), places + 9]
