import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conformance import replay

HERE = Path(__file__).parent
SCENARIOS = [scenario for path in sorted(HERE.glob("*.jsonl")) for scenario in replay.load(path)]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario["name"])
def test_behaves_as_beam_did(scenario):
    assert replay.replay(scenario) is None


def test_null_options_are_absent_and_a_sleep_may_be_long():
    tree = {"id": "a", "name": None, "shutdown": None, "restart": None, "init": None}
    expect = [{"result": "ok", "events": {"a.1": ["init"]}}, {"result": "ok"}]
    final = {"alive": ["a.1"], "starts": {"a": 1}}
    assert replay.replay({"tree": tree, "steps": [["sleep", 3_600_000]], "expect": expect, "final": final}) is None


def test_the_script_reports_each_kind_of_difference(tmp_path):
    good = next(each for each in SCENARIOS if each["name"] == "strategy/one_for_all_restarts_everyone")
    wrong = [copy.deepcopy(good) for _ in range(4)]
    wrong[0]["expect"][1]["result"] = "ignore"
    wrong[1]["expect"][1]["events"].popitem()
    wrong[2]["expect"][1]["order"][0].reverse()
    wrong[3]["final"]["alive"].pop()
    path = tmp_path / "scenarios.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, [good, *wrong])), encoding="utf-8-sig")

    done = subprocess.run([sys.executable, HERE / "replay.py", path], capture_output=True, text=True, cwd=tmp_path)

    assert done.stdout.splitlines()[-1] == "1 passed, 4 failed"
    assert done.returncode == 1
