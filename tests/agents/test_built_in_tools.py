from registry import Key
from runtime import Limits, Role, Runtime
from runtime.testing import ScriptedModel, crash, hang, tool_call
from tests.support.agents import results_in, until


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


async def test_files_are_shared_within_a_session_bounded_and_durable(tmp_path):
    def runtime(*script):
        roles, limits = {"a": Role(files=True), "b": Role(files=True)}, Limits(file_chars_per_session=10)
        return Runtime(state_dir=tmp_path, model=ScriptedModel(script), roles=roles, limits=limits)

    writes = [tool_call("write_file", path=path, content="123456") for path in ("../notes", "more")]
    async with runtime(*writes, last_result) as rt:
        assert "at most 10 characters" in await rt.ask("a", "write", session="s")
    async with runtime(*[tool_call("read_file", path="../notes"), last_result] * 2) as rt:
        assert await rt.ask("b", "read", session="s") == "123456"
        assert "There is no file" in await rt.ask("b", "read", session="other")


async def test_a_role_remembers_its_newest_notes_between_tasks():
    notes = [tool_call("remember", note=note) for note in ("oldest", "middle", "newest")]
    model = ScriptedModel([*notes, "ok", lambda request: request.system, lambda request: f"[{request.system}]"])
    roles = {"a": Role(memory=True), "b": Role(memory=True)}
    async with Runtime(model=model, roles=roles, limits=Limits(memory_chars_per_role=12)) as rt:
        await rt.ask("a", "learn")
        assert (await rt.ask("a", "recall")).splitlines()[1:] == ["- middle", "- newest"]
        assert await rt.ask("b", "recall") == "[]"
