"""Unmodified programs are killed at every request and in every tool call, and repeat nothing."""

import json
import os
import signal
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count, product

import pytest

from tests.peers.support import APIS, PROGRAMS, Service, order_in
from tests.support.cli import Project
from tests.support.processes import survivors
from tests.support.waiting import until_blocking

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

_OF_A_SUBAGENT = ("reviewer 0", "lookup", "reviewer 1")


def toml(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    return f"{{ {', '.join(f'{key} = {toml(each)}' for key, each in value.items())} }}"


class Shop(ExitStack):
    """A daemon with a role for each program."""

    def __init__(self, folder):
        super().__init__()
        self.service, self.project, self.runs = self.enter_context(Service()), Project(folder), {}
        self._ids = (f"run-{n}" for n in count())
        providers = (f"{api} = {toml(self.service.provider(api))}" for api in APIS)
        roles = (f"{name} = {toml(program.role(self.service.url))}" for name, program in PROGRAMS.items())
        self.project.configure(more="\n".join(["[providers]", *providers, "[roles]", *roles]))
        self.daemon = self.enter_context(self.project.daemon())

    def submit(self, name, orders):
        command = ("run", "\n".join(orders), "--role", name, "--id", id := next(self._ids), "--json")
        assert self.project.run(*command, "--detach").status == 0
        self.runs[id] = command, orders

    def clear(self):
        """For the next test. One that failed may have left runs at work."""
        while self.runs:
            self.project.run("cancel", self.runs.popitem()[0])
        self.service.passed.clear()

    def wait_held(self, many):
        """On a loaded machine that may take minutes, so it gives up only on a run that is no longer at work."""
        while True:
            with suppress(AssertionError):
                until_blocking(lambda: len(self.service.held) >= many)
                return
            shown = [self.project.run("show", id, "--json").json for id in self.runs]
            assert [(x["status"], x["error"], x["waiting_for"]) for x in shown if x["status"] != "running"] == []

    def kill(self, what):
        """Kill every program, or else the daemon, which is then started again."""
        pids = [each["pid"] for each in self.project.run("dump", "--json").json["actors"] if "pid" in each]
        assert len(pids) == len(self.runs)
        for pid in pids if what == "process" else [self.daemon.popen.pid]:
            os.kill(pid, signal.SIGKILL)
        assert survivors(*pids, within=60) == []
        if what == "daemon":
            self.daemon.wait()
            self.daemon = self.enter_context(self.project.daemon())

    def check_answers(self):
        for command, orders in self.runs.values():
            result = self.project.run(*command).json  # its id makes this a wait for the same run
            assert (result["status"], result["error"], result["waiting_for"]) == ("completed", None, []), orders
            assert result["output"].split("\n") == [f"{order} is done" for order in orders]
        assert self.service.invalid == []

    def check_order(self, program, order, killed_at):
        """Each tool had its effect once, each reply was paid for once, and the model was told all that is known."""
        passed = [point for subject, point in self.service.passed.elements() if order_in(subject) == order]
        expected = Counter(program.points)
        for point in set(killed_at) & set(_OF_A_SUBAGENT):  # the tool that ran them is not called again
            expected -= Counter(2 * _OF_A_SUBAGENT[_OF_A_SUBAGENT.index(point) + (point == "lookup") :])
        assert Counter(passed) == expected, order
        told = self.service.last[order]
        assert ("outcome" in told) == bool(set(killed_at) & {"charge", "ship", *_OF_A_SUBAGENT}), order
        for tool in {"charge", "ship"} & set(program.points):
            assert (f"{tool} went well" in told) == (tool not in killed_at), order


@pytest.fixture(scope="module")
def shared_shop(tmp_path_factory):
    """A daemon takes seconds to import the SDKs."""
    with Shop(tmp_path_factory.mktemp("shop")) as shop:
        yield shop


@pytest.fixture
def shop(shared_shop):
    yield shared_shop
    shared_shop.clear()


@pytest.mark.parametrize("what", ["process", "daemon"])
def test_a_kill_at_any_point_repeats_no_tool_and_no_paid_reply(what, shop):
    """A program has an order for each of its points, and each is at its own when the kill comes."""
    stops = {name: {f"{name} at {x}": x for x in program.points} for name, program in PROGRAMS.items()}
    shop.service.hold(stop for each in stops.values() for stop in each.items())
    for name, orders in stops.items():
        shop.submit(name, list(orders))
    shop.wait_held(sum(len(program.points) for program in PROGRAMS.values()))
    shop.service.hold([])
    shop.kill(what)
    shop.check_answers()
    for name, orders in stops.items():
        for order, point in orders.items():
            shop.check_order(PROGRAMS[name], order, [point])


def pytest_generate_tests(metafunc):
    """The frameworks and the daemon take seconds for each start."""
    if "name" in metafunc.fixturenames:
        every, in_full = list(product(PROGRAMS, ["process", "daemon"])), metafunc.config.getoption("in_full")
        metafunc.parametrize(("name", "what"), every if in_full else [("javascript", "process")])


def test_one_run_is_killed_at_each_point_in_turn(name, what, shop):
    program = PROGRAMS[name]
    points = [x for x in dict.fromkeys(program.points) if not x.startswith("reviewer")]  # one kill ends the reviewers
    shop.service.hold([("tea", points[0])])
    shop.submit(name, ["tea"])
    for point, following in zip(points, [*points[1:], None], strict=True):
        shop.wait_held(program.points.count(point))
        shop.service.hold([("tea", following)])
        shop.kill(what)
    shop.check_answers()
    shop.check_order(program, "tea", points)
