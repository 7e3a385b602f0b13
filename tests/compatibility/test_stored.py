import sqlite3
from contextlib import closing
from pathlib import Path

from tests.compatibility.stored import runtime
from tests.support.agents import task_of


async def test_a_version_1_journal_opens_whole_and_its_runs_carry_on(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript(Path(__file__).with_name("journal-v1.sql").read_text())
    rt, model, effects = runtime(tmp_path, first_life=False)
    async with rt:
        await (await rt.attach("parked")).approve()
        results = {run.id: await run.result() for run in await rt.runs()}
        lead, wordy, _ = (await (await rt.attach("delegating")).report()).agents
        assert (await rt.run("anything", role="writer", session="kept")).status == "suppressed"
        assert await rt.ask("clerk", "recall", session="kept") == "kept"

    assert [result.status for result in results.values()] == ["completed"] * 9
    assert results["finished"].output == "Wrote 4 characters to f. | Noted."
    assert "outcome unknown" in results["mid-tool"].output
    assert effects == ["boss"]
    assert "in short" in results["delegating"].output
    assert ([todo.content for todo in lead.todos], wordy.output) == (["delegate"], "word " * 30)
    assert [member.output for member in results["team"].members] == ["did team", "did slow"]
    assert not {"wordy", "team"} & {task_of(request) for request in model.requests}
    assert "a note" in model.requests[-1].system
    assert "in short" in model.requests[-1].messages[0].text
