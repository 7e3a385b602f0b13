import pytest

from registry import Key
from runtime import Role, Runtime
from runtime.testing import ScriptedModel, crash, hang, tool_call
from tests.support.agents import results_in
from tests.support.waiting import until


def last_result(request):
    return results_in(request)[-1]


async def test_todos_survive_a_crash_and_show_in_the_tree():
    model = ScriptedModel(
        [
            tool_call("write_todos", todos=["look", {"content": "write", "status": "in_progress"}]),
            tool_call("mark_todo_completed", id=1, summary="found it"),
            hang(),
            tool_call("read_todos"),
            last_result,
        ]
    )
    async with Runtime(model=model) as rt:
        run = await rt.submit("go", role="planner", session="s")
        await until(lambda: len(model.requests) == 3)
        shown = rt.registry.snapshot(Key("s", "planner")).extras["todos"]
        await crash(rt.registry, "s/_session/0")
        assert (await run.result()).output == "1. [completed] look: found it\n2. [in_progress] write"
    assert [todo["status"] for todo in shown] == ["completed", "in_progress"]


@pytest.mark.parametrize("reads", [False, True])
async def test_a_write_that_was_refused_and_never_made_gets_a_warning(reads):
    write = tool_call("write_file", path="a", content="new")
    model = ScriptedModel([write, *[tool_call("read_file", path="a"), write] * reads, "Written."])
    async with Runtime(model=model, roles={"w": Role(files=True)}) as rt:
        result = await rt.run("go", role="w", files={"a": "old"})
    assert result.warnings == ("w/0 could not change a: a exists, and you have not read it",) * (not reads)
