"""From a function to a schema, and from bad definitions to clear errors."""

from __future__ import annotations

import functools
import socket
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, ValidationError

from runtime.errors import UsageError
from runtime.tools import McpSettings, ToolContext, tool
from runtime.tools._schema import portable_schema

if TYPE_CHECKING:
    from decimal import Decimal


class Address(BaseModel):
    city: str


@dataclass(frozen=True)
class RicherContext(ToolContext):
    extra: int = 0


def ship(item: str, to: Address, speed: Literal["slow", "fast"] = "slow", count: int = 1) -> Decimal:
    """Ship an item.

    It leaves today.

    Args:
        item: What to send.
        to: Where it goes.
    """


def properties(function):
    return tool(function).schema.parameters["properties"]


def test_the_schema_comes_from_annotations_and_the_docstring():
    schema = tool(ship).schema
    assert (schema.name, schema.description) == ("ship", "Ship an item.\n\nIt leaves today.")
    assert schema.parameters["required"] == ["item", "to"]
    assert schema.parameters["properties"]["item"] == {"type": "string", "description": "What to send."}
    assert schema.parameters["properties"]["speed"] == {"type": "string", "enum": ["slow", "fast"], "default": "slow"}
    assert schema.parameters["$defs"]["Address"]["required"] == ["city"]


@pytest.mark.parametrize(
    "docstring", ["Find.\n\n:param q: The query.", "Find.\n\nParameters\n----------\nq : str\n    The query."]
)
def test_other_docstring_styles_are_read(docstring):
    def find(q: str): ...

    find.__doc__ = docstring
    assert tool(find).schema.description == "Find."
    assert properties(find)["q"]["description"] == "The query."


def test_descriptions_and_constraints_may_stand_in_the_signature():
    def f(
        a: Annotated[int, Field(gt=0, description="A")], b: Annotated[str, "B"], c: int = Field(3, description="C")
    ): ...

    assert [p["description"] for p in properties(f).values()] == ["A", "B", "C"]
    assert "greater than 0" in tool(f).check('{"a": 0, "b": ""}')
    assert tool(f).check('{"a": 1, "b": ""}') is None


def test_the_context_is_not_in_the_schema():
    def f(a: ToolContext, b: RicherContext, x: int, c: ToolContext | None = None): ...

    assert list(properties(f)) == ["x"]


def test_what_a_partial_fixes_is_hidden_from_the_model_and_closed_to_it():
    def search(index, query: str, *, key: str, **filters):
        """Search."""

    fixed = tool(functools.partial(search, "docs", key="s3cret"))
    assert (fixed.name, fixed.schema.description) == ("search", "Search.")
    assert list(fixed.schema.parameters["properties"]) == ["query"]
    assert fixed.check('{"query": "a", "year": 1}') is None
    assert "key: no such parameter" in fixed.check('{"query": "a", "key": "mine"}')


def test_a_partial_of_a_tool_still_needs_approval():
    guarded = tool(ship, approval=True, name="send")
    fixed = tool(functools.partial(guarded, speed="fast"))
    assert (fixed.name, fixed.approval) == ("send", True)
    assert list(fixed.schema.parameters["properties"]) == ["item", "to", "count"]


def test_a_decorator_above_a_tool_keeps_its_approval():
    assert tool(functools.cache(tool(ship, approval=True))).approval


def test_a_tool_is_still_its_function_and_options_add_up():
    @tool(timeout="1.5m", idempotent=True)
    def double(n: int) -> int:
        return 2 * n

    renamed = tool(double, name="twice")
    assert (renamed(2), renamed.name, renamed.timeout, renamed.idempotent) == (4, "twice", 90, True)
    assert (tool(ship).timeout, tool(double, timeout=None).timeout) == (300, None)
    assert replace(double, name="twice").schema == renamed.schema


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a.b"}, "1 to 64"),
        ({"name": "x" * 65}, "1 to 64"),
        ({"timeout": "soon"}, "not a duration"),
        ({"timeout": 0}, "above 0"),
        ({"timeout": float("nan")}, "above 0"),
        ({"isolate": "thread"}, '"process" or None'),
        ({"approval": "no"}, "approval is a bool"),
        ({"idempotnet": True}, "unknown option 'idempotnet'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        tool(ship, **options)


def test_a_bad_definition_names_its_cause_in_one_line():
    def not_json(ok: int, connection: socket.socket): ...

    def unreadable(amount: Decimal): ...

    for function, cause in [
        (not_json, "parameter 'connection' cannot be given as JSON"),
        (unreadable, "annotation of 'amount'"),
        (lambda: 1, "name="),
        ("lookup", "a tool is a function"),
    ]:
        with pytest.raises(UsageError, match=cause) as caught:
            tool(function)
        assert "\n" not in caught.value.message


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("", "item: Field required"),
        ('{"item": "a", "to": {}}', "to.city: Field required"),
        ('{"item": "a", "to": {"city": "b"}, "cuont": 1}', "cuont: no such parameter (this tool takes item, to,"),
        ('{"item": "a", "to', "Invalid JSON"),
        ("[1]", "should be an object"),
        ('{"item": "\ud800"}', "invalid arguments"),
        pytest.param('{"item": ' + "[" * 100_000, "recursion limit", id="deep"),
        pytest.param('{"item": "' + "x" * 4_000_000 + '"}', "the limit is 4,000,000", id="large"),
        pytest.param("{" + ",".join(f'"k{n}": 1' for n in range(500)) + "}", "and 492 more", id="many"),
    ],
)
def test_bad_arguments_are_explained_briefly(arguments, problem):
    explanation = tool(ship).check(arguments)
    assert problem in explanation
    assert len(explanation) < 1000


@pytest.mark.parametrize("arguments", ["", " \n", "null", "{}"])
def test_nothing_means_no_arguments(arguments):
    assert tool(lambda: 1, name="one").check(arguments) is None


@given(st.text('{}[]":,\\ item01\0é'))
def test_no_text_makes_the_check_raise(text):
    assert tool(ship).check(text).startswith("ship was not run")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "either `command` or `url`"),
        ({"command": ["a"], "url": "http://127.0.0.1/mcp"}, "not both"),
        ({"url": "127.0.0.1/mcp"}, "starts with http"),
        ({"command": ["a"], "api_key_env": "KEY"}, "`api_key_env` has no effect"),
    ],
)
def test_mcp_settings_are_checked_at_the_door(table, message):
    with pytest.raises(ValidationError, match=message):
        McpSettings(**table)


def test_mcp_settings_take_the_short_forms():
    settings = McpSettings(command="python 'my server.py'", approval=True, idempotent="get_*", timeout="2m")
    assert settings.command == ("python", "my server.py")
    assert (settings.approval, settings.idempotent, settings.timeout) == (("*",), ("get_*",), 120)


def test_a_tuple_and_an_infinite_default_give_a_schema_that_the_apis_take():
    def search(near: tuple[int, int] | None, radius: float = float("inf"), default: int = 1):
        return near, radius, default

    made = tool(search)
    near, radius, default = made.schema.parameters["properties"].values()
    assert (near["anyOf"][0]["items"], radius, default["default"]) == ({}, {"type": "number"}, 1)
    assert "near" in made.check('{"near": [1, 2, 3]}')


def test_alternatives_at_the_top_of_a_servers_schema_become_words():
    by_id, by_tags = {"id": {"type": "integer"}}, {"tags": {"type": ["array", "null"]}}
    schema = portable_schema({"oneOf": [{"properties": by_id, "required": ["id"]}, {"properties": by_tags}]})
    assert schema.keys() == {"type", "properties", "description"}
    assert schema["properties"] == {**by_id, "tags": {"type": ["array", "null"], "items": {}}}
    assert '"required": ["id"]' in schema["description"]


def test_serial_is_off_by_default_and_survives_wrapping():
    def edit(path: str, text: str): ...

    assert not tool(edit).serial
    assert tool(tool(edit, serial=True), timeout=1).serial
    assert tool(functools.partial(tool(edit, serial=True), path="a")).serial
    with pytest.raises(UsageError, match="serial is a bool"):
        tool(edit, serial="yes")
