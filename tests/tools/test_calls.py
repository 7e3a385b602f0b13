"""Whatever a function is, returns or raises, the model gets a result that it can read."""

import asyncio
import datetime
import enum
import functools
import itertools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from actors import Actor
from registry import Key
from runtime.errors import BeamtreeError, UsageError
from runtime.tools import ToolContext, ToolResult, tool
from supervisors import ChildSpec, supervise
from tests.tools.harness import CONTEXT


class Colour(enum.Enum):
    RED = "red"


class Point(BaseModel):
    x: int


@dataclass
class Pair:
    a: int
    when: datetime.date


class Opaque:
    def __str__(self):
        return "opaque"


def add(a, b=1):
    return a + b


def passed_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@dataclass
class Adder:
    b: int

    def __call__(self, a: int):
        return a + self.b

    async def plus(self, a: int):
        return a + self.b

    @tool(idempotent=True)
    def decorated(self, a: int):
        return a + self.b

    @passed_through
    async def wrapped(self, a: int, /):
        return a + self.b


@pytest.mark.parametrize(
    "function", [add, functools.partial(add, b=1), Adder(1), Adder(1).plus, Adder(1).decorated, Adder(1).wrapped]
)
async def test_any_callable_is_a_tool(bench, function):
    assert await bench.call(function, a=2) == ToolResult("3")


async def test_arguments_arrive_as_their_annotated_types_with_the_context(bench):
    sentinel, seen = object(), []

    def f(ctx: ToolContext, p: Point, colour: Colour, json: Path, _n: int = Field(4), model_config=sentinel):
        seen.extend([ctx, p, colour, json, _n, model_config])

    assert await bench.call(f, p={"x": "1"}, colour="red", json="a/b") == ToolResult("Done.")
    assert seen == [CONTEXT, Point(x=1), Colour.RED, Path("a/b"), 4, sentinel]


async def test_a_call_with_bad_arguments_is_not_run(bench):
    checked = tool(Adder(1))
    result = await bench.toolbox.run(checked, '{"a": "two"}', CONTEXT)
    assert result == ToolResult(checked.check('{"a": "two"}'), is_error=True)
    assert result.text.startswith("Adder was not run: invalid arguments: a: Input should be a valid integer")


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ('é "q"', 'é "q"'),
        (False, "false"),
        ({"é": [1.5, None]}, '{"é":[1.5,null]}'),
        (Point(x=1), '{"x":1}'),
        (Pair(1, datetime.date(2020, 1, 2)), '{"a":1,"when":"2020-01-02"}'),
        ({1: Opaque()}, '{"1":"opaque"}'),
        ({"k": 1}.keys(), '["k"]'),
        (Path("/a"), "/a"),
        (Colour.RED, "red"),
        (b"bytes", "bytes"),
        (b"\xff\xfe", "[2 bytes of binary data]"),
        pytest.param("a\udcffb", "a\\udcffb", id="surrogate"),
        (cycle(), "[[...]]"),
    ],
)
async def test_results_of_the_usual_types_become_text(bench, value, text):
    assert await bench.call(tool(lambda: value, name="f")) == ToolResult(text)


async def test_generators_are_collected_and_endless_output_is_cut(bench):
    async def pages():
        yield 1
        yield 2

    assert (await bench.call(pages)).text == "[1,2]"
    assert (await bench.call(tool(lambda: itertools.count(), name="f"))).text.endswith('"[cut after 100,000 items]"]')
    assert (await bench.call(tool(lambda: "x" * 16_000_001, name="f"))).text.endswith("16,000,000 characters]")


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ValueError("no such order"), "ValueError: no such order"),
        (SystemExit(2), "SystemExit: 2"),
        (TimeoutError("the database"), "TimeoutError: the database"),
        (ExceptionGroup("", [KeyError("a"), OSError()]), "KeyError: 'a'; OSError"),
        (BeamtreeError("busy", "try later"), "try later"),
    ],
)
async def test_an_exception_goes_back_to_the_model(bench, blocking, error, text):
    def fails():
        raise error

    async def fails_later():
        fails()

    assert await bench.call(fails if blocking else fails_later) == ToolResult(text, is_error=True)


async def test_a_cancellation_inside_a_tool_does_not_reach_its_caller(bench):
    async def f():
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    assert "outcome unknown" in (await bench.call(f)).text


@pytest.mark.virtual_time
async def test_a_tool_times_out_by_default_with_its_outcome_unknown(bench):
    cleaned = []

    async def slow():
        try:
            await asyncio.sleep(1000)
        finally:
            cleaned.append(asyncio.get_running_loop().time())

    began = asyncio.get_running_loop().time()
    result = await bench.call(slow)
    assert result.is_error
    assert result.text.startswith("slow: outcome unknown: it timed out after 300 s")
    assert cleaned == [pytest.approx(began + 300)]
    assert await bench.call(tool(slow, timeout=None)) == ToolResult("Done.")


@pytest.mark.virtual_time
async def test_a_tool_that_swallows_its_cancellation_cannot_hold_up_its_caller(bench):
    release = asyncio.Event()

    async def stubborn():
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await release.wait()

    assert "timed out after 5 s" in (await bench.call(tool(stubborn, timeout=5))).text
    release.set()


async def test_a_tool_shows_in_its_callers_stack_and_dies_with_it(bench):
    began, ended = asyncio.Event(), asyncio.Event()

    async def waits_for_ever():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    class Caller(Actor):
        async def go(self):
            await bench.call(waits_for_ever)

    key = Key("s1", "caller")
    async with supervise(ChildSpec(Caller, key), bench.registry) as caller:
        await caller.cast(Caller.go)
        await began.wait()
        assert any("waits_for_ever" in line for line in bench.registry.stack(key))
    assert ended.is_set()


async def test_resolving_keeps_the_order_and_builds_each_tool_once(bench, tmp_path):
    (tmp_path / "desk.py").write_text("def lookup(q: str): return q.upper()")
    specs = ["desk:lookup", add, add, Adder(1).decorated]
    tools = await bench.toolbox.resolve(specs)
    assert list(tools) == ["lookup", "add", "decorated"]
    assert tools == await bench.toolbox.resolve(specs)
    assert await bench.call("desk:lookup", q="a") == ToolResult("A")


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([add, tool(Adder(1), name="add")], r"two tools are called 'add' \(.*:add and "),
        ([add, tool(add, approval=True)], "two tools are called 'add'"),
        (["os:sep"], "not a function, but of type str"),
        ([3], "not a function"),
        (["my_tools.lookup"], 'neither "module:function" nor "server.tool"'),
    ],
)
async def test_a_bad_list_of_tools_is_refused_by_check_and_by_resolve(bench, specs, message):
    with pytest.raises(UsageError, match=message):
        bench.toolbox.check(specs)
    with pytest.raises(UsageError, match=message):
        await bench.toolbox.resolve(specs)
