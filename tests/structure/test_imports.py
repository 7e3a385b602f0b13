"""What a program pays for before its first answer."""

import gc
import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from runtime._lazy import import_late
from tests.support.faultline import Faultline

FIRST_ANSWER = """
import asyncio, json, sys
from runtime import ProviderSettings, Role, Runtime, Team
from runtime.agents import FILE_TOOLS

async def lookup(key: str) -> str:
    return key

async def main():
    providers = {"main": ProviderSettings(base_url=sys.argv[1])}
    async with Runtime(state_dir="state", model="main/m", providers=providers, roles={"a": Role(tools=[lookup])}) as rt:
        await rt.ask("a", "go")
        schemas = [name for name, tool in FILE_TOOLS.items() if "_arguments" in vars(tool.signature)]
        print(json.dumps([list(sys.modules), schemas]))

asyncio.run(main())
"""
LARGE_IMPORT = """
import gc, json
from runtime._lazy import import_late

def is_collected(thing):
    return any(each is thing for each in gc.get_objects())

{before}
gc.collect()
begun = []
gc.callbacks.append(lambda phase, info: begun.append(info))
module = import_late("large")
collections = len(begun)
print(json.dumps([{expression}]))
"""
UNUSED_PACKAGES = "anthropic cloudpickle cronsim filelock jsonschema mcp opentelemetry prometheus_client psycopg rich"
UNUSED_FEATURES = (
    "cli cluster config._load coordination._coordinate coordination._planning daemon deploys durable._replay "
    "durable_actors foreign middleware reruns steps streams testing workflows"
)


@pytest.mark.slow
def test_a_first_answer_loads_no_feature_that_it_does_not_use(tmp_path):
    with Faultline(tool_rounds=1) as service:
        command = [sys.executable, "-c", FIRST_ANSWER, service.openai_url]
        modules, schemas = json.loads(subprocess.check_output(command, cwd=tmp_path))
    features = [f"runtime.{name}" for name in UNUSED_FEATURES.split()]
    assert all(find_spec(name) for name in features)
    assert {*UNUSED_PACKAGES.split(), *features, "structlog", "tomllib"}.intersection(modules) == set()
    assert schemas == []


def after_a_large_import(folder, before, expression):
    """In a process of its own, since the tests' has frozen its objects."""
    (folder / "large.py").write_text("made = [[] for _ in range(100_000)]")
    code = LARGE_IMPORT.format(before=before, expression=expression)
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=folder))


def test_an_import_brings_on_no_collection_then_or_later_and_leaves_nothing_frozen(tmp_path):
    young = "len(gc.get_objects(0)) < 1000"
    facts = f"collections, {young}, is_collected(module.made), gc.isenabled()"
    assert after_a_large_import(tmp_path, "", facts) == [0, True, True, True]


def test_an_import_leaves_the_collector_as_the_host_set_it(tmp_path):
    assert after_a_large_import(tmp_path, "hosts = [[]]; gc.freeze()", "is_collected(hosts)") == [False]
    assert after_a_large_import(tmp_path, "gc.disable()", "gc.isenabled()") == [False]


def test_a_small_import_does_not_walk_what_the_host_has_frozen(tmp_path, monkeypatch):
    (tmp_path / "small.py").write_text("made = [[]]")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gc, "get_freeze_count", lambda: pytest.fail("it counted the frozen objects"))
    assert import_late("small").made == [[]]
