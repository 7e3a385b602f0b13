import sqlite3
from contextlib import closing
from pathlib import Path

from tests.compatibility.killed import Office, said_in
from tests.support.agents import assert_valid

UNFINISHED_CALLS = """approved-asks-in-tool:1 denied-asks:1 inner:report inner-stalls:1 last:0 layer-stalls:1 lead:1
member-stalls:1 plan:report plan-asks:1 steered-asks:1 steered-stalls:1 sub-asks:1 sub-in-tool:1 sub-stalls:1 team:0"""


async def test_what_a_killed_release_left_in_mid_work_is_finished_and_nothing_is_done_twice(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript(Path(__file__).with_name("journal-v1-killed.sql").read_text())
    office = Office(tmp_path, "second")
    async with office.rt as rt:
        for id in ("plan", "lead", "to-approve"):
            await (await rt.attach(id)).approve()
        await (await rt.attach("to-deny")).deny(reason="no")
        results = {run.id: await run.result() for run in await rt.runs()}
        for session, role in (("leave", "writer"), ("layers", "critic")):
            assert (await rt.run("job-more", role=role, session=session)).status == "suppressed"

    assert [result.status for result in results.values()] == ["completed"] * 8
    assert sorted(office.calls) == sorted(f"job-{call}" for call in UNFINISHED_CALLS.split())
    assert sorted(office.effects) == ["job-plan-asks", "job-steered-asks", "job-sub-asks"]
    assert_valid(office.model.requests)

    assert [step.output for step in results["plan"].members] == [
        "plan-done answered in first (paid in first)",
        "inner answered in second ()",
        "plan-asks answered in second (paid in second)",
        "last answered in second ()",
    ]
    assert [member.output for member in results["team"].members] == [
        "member-done answered in first (paid in first)",
        "member-stalls answered in second (paid in first)",
    ]
    assert [member.status for member in results["layers"].members] == ["completed", "suppressed", "completed"]
    for subagent in (
        "sub-done answered in first (paid in first)",
        "sub-stalls answered in second (paid in first)",
        "sub-asks answered in second (paid in second)",
        "sub-in-tool answered in second (pay: outcome unknown",
    ):
        assert subagent in results["lead"].output
    assert "refund: outcome unknown" in results["approved"].output
    assert "an operator denied it: no" in results["to-deny"].output

    said = dict(zip(office.calls, map(said_in, office.model.requests), strict=True))
    assert "inner-done answered in first (paid in first)" in said["job-inner:report"]
    steered = {call: [part for part in parts if part in ("One.", "Two.")] for call, parts in said.items()}
    readers = ("job-steered-stalls:1", "job-steered-asks:1", "job-member-stalls:1", "job-team:0")
    assert {call: parts for call, parts in steered.items() if parts} == {call: ["One.", "Two."] for call in readers}
