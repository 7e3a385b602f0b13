import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from runtime import Limits, Role, Runtime, UsageError, tool
from runtime.testing import ScriptedModel, crash, tool_call
from tests.support.agents import Gate, hold_first_result, results_in, task_of

ROLES = {"a": Role(files=True), "b": Role(files=True), "lead": Role(files=True, can_delegate=True)}


def read(path="f"):
    return tool_call("read_file", path=path)


def write(content, path="f"):
    return tool_call("write_file", path=path, content=content)


def append(content, path="f"):
    return tool_call("append_file", path=path, content=content)


def edit(old, new, path="f"):
    return tool_call("edit_file", path=path, old=old, new=new)


def ask(role, task):
    return tool_call("task", description=task, subagent_type=role)


def playing(delay=0, **scripts):
    """Each task has a list of replies. Its answer is then what its tools returned, as JSON."""

    def respond(request):
        start = max(n for n, each in enumerate(request.messages) if each.role == "user")
        since, script = request.messages[start:], scripts.get(task_of(request).split()[0], [])
        done = sum(each.role == "assistant" for each in since)
        return script[done] if done < len(script) else json.dumps([each.text for each in since if each.role == "tool"])

    return ScriptedModel(respond, delay=delay)


async def results(rt, role, task, **options):
    return json.loads(await rt.ask(role, task, **{"session": "s", **options}))


async def play(*script, files=None, roles=ROLES, limits=None, **others):
    """The lead's results, and the files afterwards."""
    async with Runtime(model=playing(go=script, **others), roles=roles, limits=limits) as rt:
        return await results(rt, "lead", "go", files=files), await rt.files("s")


async def test_files_are_shared_within_a_session_bounded_and_durable(tmp_path):
    def runtime():
        model = playing(write=[write("123456"), write("123456", "more"), append("12345")], read=[read()])
        return Runtime(state_dir=tmp_path, model=model, roles=ROLES, limits=Limits(file_chars_per_session=10))

    async with runtime() as rt:
        assert ["at most 10 characters" in each for each in await results(rt, "a", "write")] == [False, True, True]
    async with runtime() as rt:
        assert await results(rt, "b", "read") == ["123456"]
        assert "There is no file" in (await results(rt, "b", "read", session="other"))[0]


async def test_an_edit_replaces_one_passage_or_nothing():
    edits = [edit("two", "2"), edit("six", "6"), edit("aa", "b"), edit("one", "1", "g")]
    seen, files = await play(*edits, files={"f": "one two aaa"})
    assert files == {"f": "one 2 aaa"}
    assert "is not in f" in seen[1]
    assert "more than once" in seen[2]
    assert "there is no file 'g'" in seen[3]


async def test_the_same_append_many_times_is_progress():
    assert (await play(*[append("x")] * 12))[1] == {"f": "x" * 12}


# Lost writes


async def test_agents_that_append_and_edit_side_by_side_lose_nothing():
    names = [f"w{n}" for n in range(30)]
    scripts = {name: [[append(f"{name}\n", "log"), edit(f"<{name}>", name)]] for name in names}
    fan_out = tool_call("parallel_tasks", tasks=[{"description": name, "subagent_type": "a"} for name in names])
    _, files = await play(fan_out, files={"f": " ".join(f"<{name}>" for name in names)}, **scripts)
    assert (sorted(files["log"].split()), files["f"].split()) == (sorted(names), names)


async def test_agents_that_read_and_write_one_file_lose_nothing_if_they_follow_the_remedy():
    def respond(request):
        seen, last = results_in(request), request.messages[-1]
        if task_of(request) == "go":
            tasks = [{"description": each, "subagent_type": "a"} for each in "ABCDEF"]
            return "ok" if seen else tool_call("parallel_tasks", tasks=tasks)
        if len(seen) % 2:
            return write(("" if last.is_error else last.text) + task_of(request))
        return "added" if seen and not last.is_error else read()

    async with Runtime(model=ScriptedModel(respond, delay=0.005), roles=ROLES) as rt:
        await rt.ask("lead", "go", session="s")
        assert sorted((await rt.files("s"))["f"]) == list("ABCDEF")


OTHER = ask("b", "other")


@pytest.mark.parametrize(
    ("script", "why", "left"),
    [
        ([write("mine")], "exists, and you have not read it", "old"),
        ([append("+"), write("mine")], "exists, and you have not read it", "old+"),
        ([read(), OTHER, write("mine")], "has changed since you last read it", "old theirs"),
        ([read(), OTHER, edit("old", "new"), write("mine")], "has changed since", "new theirs"),
        ([read(), OTHER, [read(), write("mine")]], "has changed since", "old theirs"),
        ([read(), OTHER, tool_call("delete_file", path="f")], "has changed since", "old theirs"),
        ([read(), ask("b", "delete"), write("mine")], "has been deleted since", None),
    ],
)
async def test_a_write_over_a_version_that_the_model_has_not_seen_is_refused(script, why, left):
    others = {"other": [append(" theirs")], "delete": [tool_call("delete_file", path="f")]}
    seen, files = await play(*script, files={"f": "old"}, **others)
    assert (why in seen[-1], "read_file" in seen[-1], files.get("f")) == (True, True, left)


@pytest.mark.parametrize(
    "script",
    [
        [read()],
        [read(), OTHER, read()],
        [read(), write("first"), append("+"), edit("first", "1st")],
        [[read(), append("+")]],
        [write("old")],
        [tool_call("delete_file", path="f")],
    ],
)
async def test_a_write_over_what_the_agent_has_read_or_written_goes_through(script):
    assert (await play(*script, write("mine"), files={"f": "old"}, other=[append(" theirs")]))[1] == {"f": "mine"}


async def test_a_role_knows_the_files_of_its_earlier_turns_after_a_restart(tmp_path):
    model = playing(one=[write("1")], two=[write("2")], three=[write("3")], other=[append("+")])
    async with Runtime(state_dir=tmp_path, model=model, roles=ROLES) as rt:
        await rt.ask("a", "one", session="s")
    async with Runtime(state_dir=tmp_path, model=model, roles=ROLES) as rt:
        assert "have not read" in (await results(rt, "b", "two"))[0]
        assert await results(rt, "a", "two") == ["Wrote 1 characters to f."]
        await rt.ask("b", "other", session="s")
        assert "has changed" in (await results(rt, "a", "three"))[0]
        assert await rt.files("s") == {"f": "2+"}


# Crashes

VICTIMS = ["s/a/0", "s/_state/0"]


@pytest.mark.parametrize("victim", VICTIMS)
@pytest.mark.parametrize(
    ("call", "result", "left"),
    [
        (append("+"), "Added 1 characters to f, which now has 4.", "old+ theirs"),
        (edit("old", "older"), "Edited f, which now has 5 characters.", "older theirs"),
        (write("new"), "Wrote 3 characters to f.", "new theirs"),
        (tool_call("delete_file", path="f"), "There is now no file f.", " theirs"),
    ],
)
async def test_a_change_takes_effect_once_across_a_crash(monkeypatch, victim, call, result, left):
    gate = hold_first_result(monkeypatch, call.name)
    async with Runtime(model=playing(go=[read(), call], other=[append(" theirs")]), roles=ROLES) as rt:
        run = await rt.submit("go", role="a", session="s", files={"f": "old"})
        await gate.reached()
        await rt.ask("b", "other", session="s")
        await crash(rt.registry, victim)
        assert json.loads((await run.result()).output) == ["old", result]
        assert await rt.files("s") == {"f": left}


async def test_what_an_agent_has_read_outlasts_a_restart(tmp_path):
    gate = Gate()

    @tool(idempotent=True)
    async def pause():
        await gate()

    script = [[read(), read("g")], tool_call("pause"), [write("mine"), write("mine", "g")]]
    model, roles = playing(go=script, other=[append("+")]), ROLES | {"a": Role(files=True, tools=[pause])}
    async with Runtime(state_dir=tmp_path, model=model, roles=roles) as rt:
        await rt.submit("go", role="a", session="s", id="r", files={"f": "old", "g": "old"})
        await gate.reached()
        await rt.ask("b", "other", session="s")
        await rt.drain(0)
    gate.open()
    async with Runtime(state_dir=tmp_path, model=model, roles=roles) as rt:
        assert "f has changed" in (await (await rt.attach("r")).result()).output
        assert await rt.files("s") == {"f": "old+", "g": "mine"}


# Paths


async def test_a_path_has_one_spelling():
    spellings = ["d/é.md", "./d/é.md", "/d//é.md", "d\\é.md", " d / é.md/", "../x/../d/e\u0301.md"]
    seen, files = await play(*(append("x", path) for path in spellings), write("y", "D/é.md"), write("z", "/./"))
    assert files == {"D/é.md": "y", "d/é.md": "x" * len(spellings)}
    assert "names no file" in seen[-1]


async def test_files_that_format_1_stored_under_other_spellings_stay_readable(tmp_path):
    script = [*map(read, ["a.md", "./a.md", "b.md", "."]), write("new", "./a.md"), append("+", "/b.md")]
    model = playing(go=script)
    async with Runtime(state_dir=tmp_path, model=model, roles=ROLES) as rt:
        await rt.ask("a", "nothing", session="s")
    stored = {"a.md": "one", "./a.md": "two", "../b.md": "three", ".": "four"}
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db, db:
        rows = [(f"file/{path}", json.dumps(text)) for path, text in stored.items()]
        db.executemany("INSERT INTO session_values (session, name, value) VALUES ('s', ?, ?)", rows)
    async with Runtime(state_dir=tmp_path, model=model, roles=ROLES) as rt:
        assert (await results(rt, "a", "go"))[:4] == list(stored.values())
        assert await rt.files("s") == stored | {"./a.md": "new", "../b.md": "three+"}


# Cached answers

CACHED = ROLES | {name: Role(files=True, cacheable=True, can_delegate=True) for name in ("a", "b")}


@pytest.mark.parametrize(
    ("looks", "changes", "times"),
    [
        ([read()], "f", 2),
        ([read()], "g", 1),
        ([read("g")], "g", 2),
        ([tool_call("list_files")], "g", 2),
        ([ask("b", "inner")], "f", 2),
        ([ask("b", "inner")], "g", 1),
        ([ask("b", "shared")], "f", 2),
    ],
)
async def test_a_cached_answer_lasts_while_the_files_that_it_read_are_unchanged(looks, changes, times):
    look = ask("a", "look")
    script = [ask("b", "shared"), look, look, append("+", changes), tool_call("pause"), look, look]
    gate = Gate()

    @tool(idempotent=True)
    async def pause():
        await gate()

    model = playing(go=script, look=looks, inner=[read()], shared=[read()])
    async with Runtime(model=model, roles=CACHED | {"lead": Role(files=True, can_delegate=True, tools=[pause])}) as rt:
        run = await rt.submit("go", role="lead", session="s", files={"f": "old"})
        await gate.reached()
        await crash(rt.registry, "s/_state/0")
        gate.open()
        seen = json.loads((await run.result()).output)
        assert sum(agent.role == "a" for agent in (await run.report()).agents) == times
    assert (seen[1] == seen[2], seen[-2] == seen[-1], seen[1] == seen[-1]) == (True, True, times == 1)


# Files from the caller


async def test_given_files_are_there_when_submit_returns_and_the_model_is_told():
    model = playing(go=[read("in/a.txt")])
    async with Runtime(model=model, roles=ROLES) as rt:
        await rt.ask("a", "nothing", session="s", files={"in/a.txt": "old", "kept": ""})
        run = await rt.submit("go", role="a", session="s", files={"./in/a.txt": "né\r\n"})
        assert await rt.files("s") == {"in/a.txt": "né\r\n", "kept": ""}
        result = await run.result()
        assert (json.loads(result.output), result.warnings, await rt.files("other")) == (["né\r\n"], (), {})
    assert '["in/a.txt"]' in model.requests[-1].system


async def test_files_that_no_agent_can_read_are_named_in_a_warning():
    async with Runtime(model=(model := playing())) as rt:
        [warning] = (await rt.run("go", role="writer", files={"f": "text"})).warnings
    assert ("files = true" in warning, "read_file" in model.requests[0].system) == (True, False)


async def test_submitting_an_id_again_does_not_put_its_files_back():
    async with Runtime(model=playing(go=[append("+")]), roles=ROLES) as rt:
        for _ in range(2):
            await asyncio.gather(*(rt.ask("a", "go", session="s", id="r", files={"f": "old"}) for _ in range(2)))
        assert await rt.files("s") == {"f": "old+"}


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"a": "x" * 11}, "raise limits.file_chars_per_session"),
        ({"a": "x" * 6}, "would pass 10 characters"),
        ({str(n): "" for n in range(1000)}, "at most 1,000 files"),
        ({"a": "1", "./a": "2"}, "are one path"),
        ({"..": "1"}, "names no file"),
        ({"x" * 201: "1"}, "shorten it to 200"),
        ({"a": "\udc80"}, "is not text"),
        ({"a": b"\xff"}, "files: "),
        (["a.txt"], "files: "),
    ],
)
async def test_files_that_cannot_go_in_are_refused_before_there_is_a_run(files, why):
    async with Runtime(model=playing(), roles=ROLES, limits=Limits(file_chars_per_session=10)) as rt:
        await rt.ask("a", "nothing", session="s", files={"f": "12345"})
        with pytest.raises(UsageError, match=why):
            await rt.submit("go", role="a", session="s", files=files)
        assert (len(await rt.runs()), await rt.files("s")) == (1, {"f": "12345"})
