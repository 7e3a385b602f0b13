"""The short form of `python -m benchmarks.replicas`."""

import json
import subprocess
import sys

import pytest

from benchmarks.replicas import checker
from benchmarks.replicas.pipes import ROOT

pytestmark = [pytest.mark.postgres, pytest.mark.timeout(400)]


def test_three_replicas_keep_every_promise_through_kills_pauses_cuts_drains_and_a_database_restart():
    command = [sys.executable, "-m", "benchmarks.replicas", "--short", "--rounds=1", "--lease=2", "--think=1"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as benchmark:
        try:
            out, err = benchmark.communicate()
        finally:
            benchmark.terminate()  # not a kill, which would leave its PostgreSQL behind
    assert benchmark.returncode == 0, err
    assert json.loads(out)["goals"].keys() == {f"replicas.{rule.__name__}" for rule in checker.RULES}
