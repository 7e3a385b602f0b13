"""The metrics, as Prometheus's own parser reads them; and that no output holds a key."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client.parser import text_string_to_metric_families

from runtime.agents import Role
from runtime.control import operations as ops
from runtime.events import Event
from runtime.providers import ProviderSettings
from tests.control.harness import serving

pytestmark = pytest.mark.usefixtures("deployment")


async def scrape(live):
    response = await live.http.get("/metrics")
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    families = text_string_to_metric_families(await response.text())
    totals = Counter()  # over the workers
    for sample in (each for family in families for each in family.samples):
        totals[sample.name, *sorted(value for name, value in sample.labels.items() if name != "worker")] += sample.value
    return totals


async def test_the_metrics_count_what_happened(live):
    done = await live.rt.run("hello", role="writer")
    await live.rt.run("fail", role="writer")
    await live.perform(ops.Submit("hang", role="critic", session="s"))
    await live.actor("s/critic/0", status="streaming")
    await live.perform(ops.Kill("s/critic/0"))
    await live.actor("s/critic/0", status="streaming", restarts=1)
    model = next(key[1:] for key in await scrape(live) if key[0] == "beamtree_model_calls_total" and "ok" in key)[1]
    assert (await scrape(live)).items() >= {
        ("beamtree_runs_accepted_total",): 3,
        ("beamtree_runs_finished_total", "completed"): 1,
        ("beamtree_runs_finished_total", "failed"): 1,
        ("beamtree_run_duration_seconds_count",): 2,
        ("beamtree_run_duration_seconds_bucket", "3600.0"): 2,
        ("beamtree_agents_finished_total", "completed", "writer"): 1,
        ("beamtree_agent_crashes_total", "critic"): 1,
        ("beamtree_tokens_total", "input", model): done.usage.input_tokens,
        ("beamtree_actors", "streaming"): 1,
        ("beamtree_actor_restarts",): 1,
        ("beamtree_provider_in_flight", "scripted"): 1,
        ("beamtree_provider_breaker_open", "scripted"): 0,
    }.items()


async def test_names_that_a_model_makes_up_cannot_grow_the_label_set_or_break_the_format(live):
    for number in range(500):
        live.rt._bus.publish_nowait(Event("tool_finished", data={"name": f'x"}} 1\n\\{number}', "is_error": True}))
    calls = {key: value for key, value in (await scrape(live)).items() if key[0] == "beamtree_tool_calls_total"}
    assert (len(calls), sum(calls.values())) == (101, 500)
    assert calls["beamtree_tool_calls_total", "error", "other"] == 400


async def test_the_manual_lists_exactly_the_metrics_and_operations_there_are(live):
    docs = Path(__file__).parents[2] / "docs"
    served = set(re.findall(r"^# TYPE (beamtree_\w+)", (await live.perform(ops.Metrics()))["text"], re.M))
    assert served == set(re.findall(r"^\| `(beamtree_\w+)`", (docs / "reference/monitoring.md").read_text(), re.M))
    listed = dict(re.findall(r"^\| `([a-z-]+)` \|([^|]*)\|", (docs / "reference/http-api.md").read_text(), re.M))
    for kind in ops.Operation.__subclasses__():
        assert re.findall(r"`(\w+)`", listed[kind.name]) == list(kind.__dataclass_fields__), kind


async def test_no_output_or_stored_file_holds_a_key_even_when_the_provider_echoes_it(tmp_path, monkeypatch, caplog):
    key = "sk-test-0123456789abcdefghij"
    monkeypatch.setenv("LLM_KEY", key)

    async def echo(request):
        return web.json_response({"error": {"message": f"bad key: {request.headers['Authorization']}"}}, status=401)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", echo)
    async with TestServer(app) as service:
        provider = ProviderSettings(api="openai-chat", base_url=str(service.make_url("/v1")), api_key_env="LLM_KEY")
        async with serving(tmp_path, providers={"main": provider}, roles={"paid": Role(model="main/m")}) as live:
            result = await live.rt.run("hello", role="paid", id="r")
            assert result.error.kind == "bad_key"
            looks = (ops.Dump(prompts=True), ops.Events(), ops.Runs(), ops.Show("r"), ops.Metrics(), ops.Health())
            outputs = [json.dumps(await live.perform(look)) for look in looks]
            chat = {"model": "paid", "messages": [{"role": "user", "content": "hello"}]}
            outputs.append(await (await live.http.post("/v1/chat/completions", json=chat)).text())
    assert "bad key" in outputs[0]
    for output in (*outputs, caplog.text):
        assert key not in output
        assert live.token not in output
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]
