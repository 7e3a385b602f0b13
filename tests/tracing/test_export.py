import os
import signal
import subprocess
import sys

import pytest
from opentelemetry import trace
from structlog.testing import capture_logs

from runtime.control import exporting_spans
from tests.support.cli import Project

ROLES = "".join(f"[roles.{role}]\ncan_delegate = true\n" for role in ("lead", "one", "two", "three"))

DEPTH_THREE = """
import asyncio, sys
from runtime import Runtime
from runtime.control import exporting_spans
from runtime.testing import ScriptedModel, tool_call

async def main():
    calls = [tool_call("task", subagent_type=role, description=f"Ask {role}") for role in ("one", "two", "three")]
    with exporting_spans():
        async with Runtime("beamtree.toml", model=ScriptedModel([*calls, *["Done"] * 4])) as rt:
            await rt.ask("lead", "Go deep")

asyncio.run(main())
print(any(name.startswith("opentelemetry") for name in sys.modules))
"""


def environment(collector, **more):
    """With batches an hour apart, whatever arrives was flushed at exit."""
    return os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "3600000"} | more


def received(collector):
    batches = [batch for _, _, message in collector.received for batch in message.resource_spans]
    services = {a.value.string_value for b in batches for a in b.resource.attributes if a.key == "service.name"}
    return services, [span for batch in batches for scope in batch.scope_spans for span in scope.spans]


def run_depth_three(folder, env):
    Project(folder).configure(more=ROLES)
    command = [sys.executable, "-c", DEPTH_THREE]
    return subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_a_receiver_gets_a_depth_three_run_as_one_trace(collector, tmp_path):
    run_depth_three(tmp_path, environment(collector, OTEL_EXPORTER_OTLP_HEADERS="x-team=ops"))

    services, spans = received(collector)
    assert {(path, headers["x-team"]) for path, headers, _ in collector.received} == {("/v1/traces", "ops")}
    assert services == {"beamtree"}
    assert len(spans) == 1 + 4 + 3 + 7  # the run, its agents, their delegations, their model calls
    assert len({span.trace_id for span in spans}) == 1
    by_id = {span.span_id: span for span in spans}
    chain = [next(span for span in spans if span.name == "invoke_agent three")]
    while parent := by_id.get(chain[0].parent_span_id):
        chain.insert(0, parent)
    assert " > ".join(span.name for span in chain) == (
        "invoke_workflow lead > invoke_agent lead > execute_tool task > invoke_agent one > execute_tool task > "
        "invoke_agent two > execute_tool task > invoke_agent three"
    )


@pytest.mark.slow
def test_with_no_endpoint_opentelemetry_is_never_imported(tmp_path):
    assert run_depth_three(tmp_path, os.environ) == "False\n"


@pytest.mark.slow
def test_a_command_and_the_daemon_flush_their_spans_as_they_exit(collector, faultline, tmp_path):
    project = Project(tmp_path)
    project.configure(faultline)
    with project.start("run", "Hello", "--role", "writer", env=environment(collector)) as command:
        assert command.wait().status == 0
    with project.daemon(env=environment(collector, OTEL_SERVICE_NAME="night-shift")) as daemon:
        assert project.run("run", "Hello", "--role", "critic").status == 0
        daemon.popen.send_signal(signal.SIGTERM)
        assert daemon.wait().status == 0

    services, spans = received(collector)
    assert services == {"beamtree", "night-shift"}
    assert [span.name for span in spans if not span.parent_span_id] == [
        "invoke_workflow writer",
        "invoke_workflow critic",
    ]


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "use http/protobuf"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "correct the OTEL_* variables"),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_SDK_DISABLED", " True", None),
    ],
)
def test_a_setting_that_rules_export_out_stops_no_work(collector, monkeypatch, variable, value, warning):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv(variable, value)
    with capture_logs() as logs, exporting_spans():
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    assert [warning in line["why"] for line in logs] == ([True] if warning else [])


def test_a_missing_exporter_is_logged_with_the_extra_to_install(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.url)
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    with capture_logs() as logs, exporting_spans():
        assert "`otel` extra" in logs[0]["why"]
