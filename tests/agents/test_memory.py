import asyncio

import pytest
from pydantic import ValidationError

from runtime import Limits, Role, Runtime, UsageError
from runtime.testing import ScriptedModel, crash, tool_call
from tests.support.agents import hold_first_result, task_of


def respond(request):
    """The task "look" shows the prompt. Any other is remembered, and answered with the tool's result."""
    if task_of(request) == "look":
        return f"[{request.system}]"
    last = request.messages[-1]
    return last.text if last.role == "tool" else tool_call("remember", note=task_of(request))


def runtime(chars=4000, memory=True, **options):
    roles = {"a": Role(memory=memory), "b": Role(memory=memory)}
    return Runtime(model=ScriptedModel(respond), roles=roles, limits=Limits(memory_chars_per_role=chars), **options)


async def notes(rt, session=None):
    return list((await rt.memory("a", session)).values())


def pushed_out(result):
    return [line.removeprefix("- ") for line in result.splitlines()[1:]]


async def test_a_role_keeps_its_newest_notes_and_hears_which_it_forgot():
    async with runtime(chars=12) as rt:
        heard = [await rt.ask("a", note) for note in ("oldest", "middle", "oldest", "newest", "far too long a note")]
        assert heard[:3] == ["Noted."] * 3
        assert (pushed_out(heard[3]), "shorten this one" in heard[4]) == (["middle"], True)
        assert (await rt.ask("a", "look")).splitlines()[1:] == ["- oldest", "- newest]"]
        assert await rt.ask("b", "look") == "[]"


async def test_one_fact_remembered_by_many_sessions_at_once_erases_nothing():
    async with runtime(chars=20) as rt:
        await rt.ask("a", "old note")
        assert set(await asyncio.gather(*(rt.ask("a", "the fact") for _ in range(20)))) == {"Noted."}
        assert await notes(rt) == ["old note", "the fact"]


async def test_each_of_many_parallel_notes_is_kept_or_is_reported_once_as_pushed_out():
    given = [f"note {n:02}" for n in range(40)]
    async with runtime(chars=7 * 5) as rt:
        heard = await asyncio.gather(*(rt.ask("a", note) for note in given))
        kept = await notes(rt)
    assert (len(kept), heard.count("Noted.")) == (5, 5)
    assert sorted([*kept, *(note for each in heard for note in pushed_out(each))]) == given


@pytest.mark.parametrize("victim", ["s/a/0", "s/_state/0"])
async def test_a_note_takes_effect_once_across_a_crash(monkeypatch, victim):
    async with runtime(chars=6) as rt:
        for note in ("one", "two"):
            await rt.ask("a", note)
        gate = hold_first_result(monkeypatch, "remember")
        run = await rt.submit("six", role="a", session="s")
        await gate.reached()
        await rt.ask("a", "ten")
        await crash(rt.registry, victim)
        assert pushed_out((await run.result()).output) == ["one"]
        assert await notes(rt) == ["six", "ten"]


async def test_session_memory_stays_within_its_session(tmp_path):
    async with runtime(chars=5, memory="session", state_dir=tmp_path) as rt:
        assert [await rt.ask("a", name, session=name) for name in ("alice", "bob")] == ["Noted."] * 2
    async with runtime(memory="session", state_dir=tmp_path) as rt:
        assert (await rt.ask("a", "look", session="alice")).splitlines()[1:] == ["- alice]"]
        assert await rt.ask("a", "look", session="carol") == "[]"
        assert (await notes(rt, "bob"), await notes(rt)) == (["bob"], [])


@pytest.mark.parametrize(("memory", "session"), [(True, None), ("session", "s")])
async def test_a_deleted_note_is_no_longer_shown(memory, session):
    async with runtime(memory=memory) as rt:
        for note in ("wrong", "right"):
            await rt.ask("a", note, session="s")
        wrong, _ = await rt.memory("a", session)
        await rt.ask("a", "wrong", session="s")  # it keeps its id
        await rt.delete_note("a", wrong, session=session)
        assert (await rt.ask("a", "look", session="s")).splitlines()[1:] == ["- right]"]
        with pytest.raises(UsageError, match="has no note"):
            await rt.delete_note("a", wrong, session=session)


async def test_notes_outlast_their_role_and_a_misspelt_role_is_refused(tmp_path):
    async with runtime(state_dir=tmp_path) as rt:
        await rt.ask("a", "kept")
    async with Runtime(state_dir=tmp_path, model=ScriptedModel([])) as rt:
        assert await notes(rt) == ["kept"]
        with pytest.raises(UsageError, match="did you mean 'writer'"):
            await rt.memory("writter")


def test_an_unknown_kind_of_memory_is_refused_with_the_choices():
    with pytest.raises(ValidationError, match='write true, false or "session"'):
        Role(memory="sessions")
