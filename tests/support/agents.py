"""Helpers for tests that drive a whole Runtime."""

import asyncio

from runtime.control.operations import Dump
from runtime.tools import Toolbox
from tests.support.faultline._conversation import validate
from tests.support.waiting import until


async def waiting(run):
    """The run's report, once it waits for a person."""

    async def report_of_waiting():
        report = await run.report()
        assert not report.finished, report
        return report.status == "waiting" and report

    return await until(report_of_waiting)


async def take(events, count=1):
    """The next `count` events of a subscription."""
    return [await anext(events) for _ in range(count)]


def task_of(request):
    """The last thing that a user said."""
    return next(message.text for message in reversed(request.messages) if message.role == "user")


def results_in(request):
    return [message.text for message in request.messages if message.role == "tool"]


def tools_in(request):
    return [tool.name for tool in request.tools]


def agents_in(rt):
    return sorted(str(each.key) for each in rt.registry.snapshots() if not each.key.role.startswith("_"))


def perform(rt, operation):
    return rt._tree.operations.perform(operation)


async def dumped(rt, **filters):
    return (await perform(rt, Dump(**filters)))["actors"]


def assert_valid(requests):
    """Every call has a unique id and exactly one result, straight after it, as the real services demand."""
    assert requests
    for request in requests:
        steps = [
            ("result", each.call_id) if each.role == "tool" else ("calls", [call.id for call in each.tool_calls])
            for each in request.messages
        ]
        validate(steps)


class Gate:
    """Holds whoever passes until it is opened."""

    def __init__(self):
        self.arrivals = 0
        self._open = asyncio.Event()

    async def __call__(self):
        self.arrivals += 1
        await self._open.wait()

    async def reached(self, times=1):
        await until(lambda: self.arrivals >= times)

    def open(self):
        self._open.set()


def hold_first_result(monkeypatch, tool):
    """A gate for the first call of a tool, once that has had its effect and before its result is committed."""
    gate, run = Gate(), Toolbox.run

    async def held(self, called, *arguments):
        result = await run(self, called, *arguments)
        if called.name == tool and not gate.arrivals:
            await gate()
        return result

    monkeypatch.setattr(Toolbox, "run", held)
    return gate
