"""An isolated tool keeps to the code that was loaded, in old workers and new, whatever happens to its files."""

import importlib
import sys

import pytest
from structlog.testing import capture_logs

from registry import Registry
from runtime.tools import Toolbox, ToolResult
from tests.tools.harness import running

FILES = {
    "prices.py": """
import price_rates
from runtime.tools import tool

@tool(isolate="process")
def quote():
    import price_fees
    return [1, price_rates.RATE, price_fees.FEE]

@tool(isolate="process")
def latest_fee():
    import importlib, price_fees
    return importlib.reload(price_fees).FEE
""",
    "price_rates/__init__.py": "from price_rates.today import RATE",
    "price_rates/today.py": "RATE = 1",
    "price_fees.py": "FEE = 1",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.tools._sources._LOOK_EVERY_SECONDS", 0)
    monkeypatch.setattr("runtime.tools._sources.sources._look_at", 0)
    (tmp_path / "price_rates").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    yield
    for name in [name for name in sys.modules if name.startswith("price")]:
        del sys.modules[name]


@pytest.mark.parametrize("edit", ["changed", "half saved", "deleted"])
async def test_a_new_worker_runs_the_code_as_it_was_when_the_config_was_checked(tmp_path, edit):
    Toolbox({}, Registry(), tmp_path).check(["prices:quote"])
    edited = [tmp_path / "prices.py", tmp_path / "price_rates/today.py"]
    for file in edited:
        if edit == "deleted":
            file.unlink()
        else:
            file.write_text(file.read_text().replace("1", "22") if edit == "changed" else "def quote(")
    edited.append(tmp_path / "price_fees.py")  # which only a worker imports
    edited[-1].write_text("FEE = 22")
    with capture_logs() as logs:
        async with running(search_path=tmp_path) as bench:
            assert [await bench.call("prices:quote") for _ in range(2)] == [ToolResult("[1,1,1]")] * 2
    warned = [each["file"] for each in logs if each["event"] == "tool.source_changed" and str(tmp_path) in each["file"]]
    assert sorted(warned) == sorted(map(str, edited))


async def test_a_module_that_the_host_reloads_is_new_in_every_worker(bench, tmp_path):
    assert await bench.call("prices:quote") == ToolResult("[1,1,1]")
    (tmp_path / "prices.py").write_text(FILES["prices.py"].replace("[1", "[22"))
    assert await bench.call(importlib.reload(sys.modules["prices"]).quote) == ToolResult("[22,1,1]")


async def test_a_tool_that_reloads_a_module_gets_what_the_file_holds_now(bench, tmp_path):
    assert await bench.call("prices:latest_fee") == ToolResult("1")
    (tmp_path / "price_fees.py").write_text("FEE = 22")
    assert await bench.call("prices:latest_fee") == ToolResult("22")
