"""The simulator takes over its process, so each test starts one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .planted import PLANTED

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

FOUND = {
    1096: "a session closed twice, when a drain met the death of its supervisor",
    1211: "after a rollback, a result that an operator had supplied took the place of a later step",
    1270: "the same",
    12220: "a forgotten run's id stayed in the journal, in the watch of a replica that had died",
    23162: "after a retry and a rollback, a step ignored the result that an operator supplied, and acted again",
}
# For each planted fault: the rule that it breaks, and the workloads and faults that show it soonest.
CAUGHT_BY = {
    "dropped-intent": ("repeats", "agent"),
    "dropped-step-intent": ("repeats", "workflow"),
    "missing-fence": ("two writers", "agent workflow pause --replicas 2"),
    "forgotten-message-ids": ("repeats|actors", "actors"),
    "early-acceptance": ("lost work", "agent"),
    "ignored-denial": ("approval", "agent"),
    "cut-answer": ("whole", "agent fail_provider"),
    "uncharged-call": ("budgets", "budget"),
}


def simulate(arguments, **environment):
    command = [sys.executable, "-m", "tests.simulation", *arguments.split()]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert not done.stderr
    return done


def test_every_promise_holds_through_300_deaths():
    done = simulate("--deaths 300")
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) ending: completed", done.stdout)[1]) > 30


def test_the_seeds_that_found_faults_pass():
    """A change to the runtime changes what a seed does, so each fault also has a test of its own."""
    done = simulate(" ".join(map(str, FOUND)))
    assert done.returncode == 0, done.stdout


def test_a_seed_gives_the_same_trace_in_any_process_alone_or_after_others():
    def trace(seeds, hashing):
        return simulate(f"{seeds} --trace", PYTHONHASHSEED=hashing).stdout.splitlines()[:-1]

    alone, after_another = trace("2", "1"), trace("1 2", "2")
    assert sum("is killed" in line for line in alone) >= 5
    assert after_another[-len(alone) :] == alone != after_another


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault):
    rule, only = CAUGHT_BY[fault]
    done = simulate(f"--plant {fault} --deaths 2000 --only {only}")
    assert done.returncode == 1
    assert re.search(f"broke ({rule}):", done.stdout), done.stdout
