"""Searching runs, on each database, whenever they were stored."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from runtime import Result, UsageError
from runtime._moments import parse_moment
from runtime.control import OfflineOperations
from runtime.control import operations as ops
from runtime.journal import Accept, Finish, JournalSettings, Park, Rewind, Search, Waiter
from runtime.sessions import Filters, RunRequest, find_runs
from tests.journal.rig import Place, running


def stored(id, task="t", *, output="o", error=None, labelled=True, **request):
    request = RunRequest(task=task, **request)
    failure = error and {"kind": error, "message": "Out of Credit"}
    result = Result(id=id, session="s", status="failed" if error else "completed", output=output, error=failure)
    return (
        Accept(id, "s", request.to_json(), target=request.target if labelled else None),
        Finish(id, result.status, result.model_dump_json(), error if labelled else None),
    )


async def found(journal, limit=100, **filters):
    matches, _ = await find_runs(journal, Filters(**filters), limit, None, time.time(), None)
    return " ".join(each.record.id for each in matches)


async def test_text_is_text_in_any_letter_case(journal):
    tasks = ["100% a_b", "1000 axb", 'say "Hi"\n\\d', "Привет ΟΔΟΣ", "é [a]*? (b)+ !", "nul\0here"]
    await journal.commit(None, *(write for n, task in enumerate(tasks) for write in stored(f"r{n}", task)))
    await journal.commit(None, *stored("answered", output="Forty-Two", data={"task": "hidden"}, error="x"))
    await journal.commit(None, Accept("damaged", "s", '{"task":"100%'))
    wanted = {"0%": "r0", "A_B": "r0", '"hi"\n\\D': "r2", "пРИВЕТ οδος": "r3", "οδοσ": "r3", "É [A]*? (": "r4"}
    wanted |= {"+ !": "r4", "é*": "", "1.0": "", "forty-two": "answered", "of credit": "answered", "R5": "r5"}
    wanted |= {"usage": "", "task": "", "hidden": "", "nul": "r5", "\ud800": "", "a\0": ""}
    assert {text: await found(journal, text=text) for text in wanted} == wanted


@pytest.mark.parametrize("labelled", [True, False])
async def test_roles_teams_and_errors_are_found_whether_or_not_older_runs_have_labels(journal, labelled):
    for id, facts in {
        "role": {"role": "x", "error": "quota"},
        "team": {"team": "x", "data": {"role": "x"}, "output": '"kind":"quota"'},
        "plan": {"plan": True},
        "none": {},
    }.items():
        await journal.commit(None, *stored(id, labelled=labelled, **facts))
    await journal.commit(None, *stored("new", role="x", error="quota"), *stored("other", role="y", error="auth"))
    assert [await found(journal, role=name) for name in ("x", "planner", "X")] == ["new role", "plan", ""]
    assert [await found(journal, team=name) for name in ("x", "default")] == ["team", "none"]
    assert await found(journal, error="quota") == await found(journal, error="quota", role="x") == "new role"
    await journal.commit(None, Rewind("new"))
    assert [each.record.id for each in (await journal.search(Search(error_kind="quota"), 99, 9))[0]] == ["role"]


async def test_parked_runs_are_told_apart_without_reading_them(journal):
    await journal.commit(None, *(Accept(id, "s", "{}") for id in ("asks", "sleeps", "awake")))
    for id, since in (("asks", 1.0), ("sleeps", None)):
        await journal.commit(None, Park(id, None, (Waiter("s/r/0", "r", since, "{}"),)))
    for waiting, ids in ((True, ["awake", "asks"]), (False, ["awake", "sleeps"])):
        assert [each.record.id for each in (await journal.search(Search(waiting=waiting), 99, 9))[0]] == ids


async def test_a_search_reads_a_bounded_slice_at_a_time_and_commits_go_between(journal):
    await journal.commit(None, *stored("old", "needle"))
    await journal.commit(None, *(write for n in range(5) for write in stored(f"big{n}", "x" * 250_000)))
    await journal.commit(None, *(Accept(f"small{n}", "s", "{}") for n in range(1000)))
    assert await journal.search(Search(text="needle"), 7, 9) == ([], 5)
    assert await journal.search(Search(statuses=("cancelled",)), 9999, 9) == ([], 206)
    search, commits = asyncio.ensure_future(found(journal, text="needle")), 0
    while not search.done():
        await journal.commit(None, Accept(f"meanwhile{commits}", "s", "{}"))
        commits += 1
    assert (search.result(), commits > 3) == ("old", True)
    assert len((await found(journal, 600, status="running")).split()) == 600


async def test_summaries_show_lineage(durable):
    async with running(durable) as rig:
        await rig.journal.commit(None, *stored("a"), *stored("b"))
        rig.sql("UPDATE runs SET origin_run = 'a', origin_kind = 'fork', origin_step = '0:3' WHERE id = 'b'")
        offline = OfflineOperations(durable.settings(), durable.folder or Path())
        b, a = (await offline.perform(ops.Runs()))["runs"]
        assert (a["origin"], b["origin"]) == (None, {"run": "a", "kind": "fork", "step": "0:3"})
        assert await found(rig.journal, origin="a") == "b"


async def test_runs_of_format_1_are_found_before_and_after_the_migration(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript((Path(__file__).parents[1] / "compatibility/journal-v1.sql").read_text())
        requests = {id: json.loads(text) for id, text in db.execute("SELECT id, request FROM runs ORDER BY n DESC")}
    clerks = [id for id, request in requests.items() if request.get("role") == "clerk"]

    async def check():
        for filters, ids in [
            ({"role": "clerk"}, clerks),
            ({"status": "waiting"}, ["parked"]),
            ({"text": "WROTE 4"}, ["finished"]),
            ({"account": "acme"}, []),
            ({"error": "quota"}, []),
        ]:
            answer = await OfflineOperations(JournalSettings(), tmp_path).perform(ops.Runs(**filters))
            assert [run["id"] for run in answer["runs"]] == ids

    assert 0 < len(clerks) < len(requests)
    await check()
    async with running(Place(tmp_path), max_age="100000d"):
        await check()


NOW = datetime(2030, 1, 31, 9, 0)  # a Thursday


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((each, NOW - timedelta(hours=2)) for each in ("2h", "2 hours ago", "1h 60m", timedelta(hours=2), "7:00")),
        *((each, datetime(2030, 1, 30)) for each in ("Yesterday", "wed", "2030-01-30", "20300130", date(2030, 1, 30))),
        *((each, datetime(2030, 1, 30, 22)) for each in ("22:00", "10pm", "yesterday 22:00", "2030-01-30 10 PM")),
        *((each, datetime(2030, 1, 3, 4, tzinfo=UTC)) for each in ("2030-01-03T05:00+01:00", "2030-01-03 04:00 UTC")),
        *((each, NOW) for each in ("now", NOW, NOW.timestamp(), str(NOW.timestamp()), "2030-01-31T09:00")),
    ],
)
def test_times_are_read_as_people_type_them(given, meant):
    assert parse_moment("since", given, NOW.timestamp()) == meant.timestamp()


def test_a_day_ends_at_its_midnight_and_a_doubtful_time_is_refused():
    assert parse_moment("until", "yesterday", NOW.timestamp(), end_of_day=True) == datetime(2030, 1, 31).timestamp()
    for given in ("5", "2030", "25:00", "13pm", "2030-02-30", "1893456000000", "9" * 30 + "d", float("nan"), [1]):
        with pytest.raises(UsageError, match="is not a time"):
            parse_moment("since", given, NOW.timestamp())
