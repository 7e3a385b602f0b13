"""Arguments that are encoded once too often are mended where the meaning is certain, and only there."""

import json
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator

from runtime import Role, Runtime
from runtime.testing import ScriptedModel, tool_call
from runtime.tools import tool
from tests.tools.harness import CONTEXT


class Node(BaseModel):
    name: str
    children: list["Node"] = []


@tool
def take(
    ids: list[int] | None = None,
    tree: Node | None = None,
    pair: tuple[str, list[int]] = ("", []),
    table: dict[str, list[int]] | None = None,
    size: Literal["all"] | list[int] = "all",
    text: str = "",
    either: str | list[str] = "",
    anything: Any = None,
    words: Annotated[list[str], BeforeValidator(lambda value: value.split() if isinstance(value, str) else value)] = (),
): ...


def received(arguments):
    return take.signature.bind(take.function, arguments, CONTEXT).keywords


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ('{"ids": [1]}', {"ids": [1]}),
        (json.dumps('{"ids": "[1]"}'), {"ids": [1]}),
        ({"ids": " [1, 2]\n"}, {"ids": [1, 2]}),
        ({"ids": "null"}, {"ids": None}),
        ({"size": "[1]"}, {"size": [1]}),
        ({"pair": '["[1]", "[1]"]'}, {"pair": ("[1]", [1])}),
        ({"table": {"a": "[1]"}}, {"table": {"a": [1]}}),
        ({"tree": {"name": "{}", "children": ['{"name": "b"}']}}, {"tree": Node(name="{}", children=[Node(name="b")])}),
        (
            dict.fromkeys(["ids", "text", "either", "anything", "words"], "[1]"),
            {"ids": [1], "text": "[1]", "either": "[1]", "anything": "[1]", "words": ["[1]"]},
        ),
    ],
)
def test_the_tool_gets_what_was_meant(sent, meant):
    assert take.check(json.dumps(sent)) is None
    assert meant.items() <= received(json.dumps(sent)).items()


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        ({"ids": "[1, 2"}, "ids: Input should be a valid array"),
        ({"ids": "1"}, "ids: Input should be a valid array"),
        ({"ids": "{}"}, "ids: Input should be a valid array"),
        ({"ids": "[NaN]"}, "ids: Input should be a valid array"),
        ({"ids": "[" * 5000 + "]" * 5000}, "ids: Input should be a valid array"),
        ({"ids": '["a"]'}, "ids.0: Input should be a valid integer"),
        ("[1]", "should be an object"),
        ("hello", "should be an object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_certain_goes_back_to_the_model(sent, problem):
    assert problem in take.check(json.dumps(sent))


names = st.sampled_from(["a", "é", "[]", '{"name": "b"}', '"[]"', "null"])
nodes = st.recursive(
    st.fixed_dictionaries({"name": names}),
    lambda node: st.fixed_dictionaries({"name": names, "children": st.lists(node, max_size=3)}),
    max_leaves=5,
)


@given(nodes, st.randoms(use_true_random=False))
def test_any_lists_and_objects_may_be_encoded_again(tree, random):
    def spoil(value, layers):
        if isinstance(value, str):
            return value
        again = layers > 0 and random.random() < 0.5
        if isinstance(value, list):
            value = [spoil(each, layers - again) for each in value]
        else:
            value = {name: spoil(each, layers - again) for name, each in value.items()}
        return json.dumps(value) if again else value

    assert received(json.dumps(spoil({"tree": tree}, layers=4)))["tree"] == Node(**tree)


async def test_our_own_tools_are_mended_too(tmp_path):
    script = [
        tool_call("write_todos", todos=json.dumps([{"content": "Count the stock"}])),
        tool_call("parallel_tasks", tasks=json.dumps([{"role": "clerk", "description": "Count"}])),
        "Seven",
        lambda request: json.dumps([(each.is_error, each.text) for each in request.messages if each.role == "tool"]),
    ]
    roles = {"boss": Role(can_delegate=True), "clerk": Role()}
    async with Runtime(state_dir=tmp_path, model=ScriptedModel(script), roles=roles) as rt:
        todos, tasks = json.loads((await rt.run("Go", role="boss")).output)
    assert (todos[0], "Count the stock" in todos[1], tasks[0], "Seven" in tasks[1]) == (False, True, False, True)
