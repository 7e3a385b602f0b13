"""Finding runs by filters, in Python, over HTTP and from a dead runtime's journal."""

import pytest

from runtime import UsageError
from runtime.control import OfflineOperations
from runtime.control import operations as ops
from runtime.journal import JournalSettings
from tests.control.harness import serving
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")

FOUND = [
    ({}, "asks hangs team bad good"),
    ({"status": "waiting"}, "asks"),
    ({"status": "running"}, "hangs"),
    ({"status": "failed,waiting"}, "asks bad"),
    ({"role": "critic"}, "bad good"),
    ({"team": "default"}, "team"),
    ({"role": "default"}, ""),
    ({"account": "acme"}, "good"),
    ({"error": "bad_request"}, "bad"),
    ({"text": "ÉTÉ 100%"}, "good"),
    ({"text": "Fail", "role": "critic", "since": "1h"}, "bad"),
    ({"until": "1h ago"}, ""),
    ({"text": "", "status": "", "since": "", "account": "acme"}, "good"),
]


async def test_each_way_in_finds_the_same_runs_and_pages_through_them(tmp_path):
    async with serving(tmp_path) as live:
        rt = live.rt
        await rt.run("un été 100% sec", role="critic", id="good", account="acme")
        await rt.run("fail", role="critic", id="bad")
        await (await rt.submit("hang", id="team")).cancel()
        await rt.submit("go", role="hanger", id="hangs")
        await rt.submit("go", role="mailer", id="asks")
        await until(lambda: rt.runs(status="waiting"))

        async def over_http(**query):
            async with live.http.get("/api/runs", params=query) as response:
                return await response.json()

        for filters, ids in FOUND:
            assert [run.id for run in await rt.runs(**filters)] == ids.split(), filters
            assert [run["id"] for run in (await over_http(**filters))["runs"]] == ids.split(), filters
        assert len((await over_http(status=["failed", "completed"]))["runs"]) == 2

        first = await rt.runs(limit=2)
        await rt.run("a newcomer shifts no page", role="researcher")
        second = await over_http(limit=2, cursor=first.next)
        third = await rt.runs(limit=1, cursor=second["next"])
        assert ([run["id"] for run in second["runs"]], third[0].id, third.next) == (["team", "bad"], "good", None)
        offline = OfflineOperations(JournalSettings(), tmp_path)
        for filters, ids in FOUND[1:]:
            assert [run["id"] for run in (await offline.perform(ops.Runs(**filters)))["runs"]] == ids.split(), filters

        for filters, words in [
            ({"status": "faild"}, "did you mean 'failed'"),
            ({"since": "teatime"}, "is not a time"),
            ({"since": "1h", "until": "2h"}, "swap them"),
            ({"role": "a", "team": "b"}, "never both"),
            ({"account": ""}, "account is empty"),
            ({"cursor": "x"}, "not a cursor"),
            ({"text": "x" * 1001}, "at most 1,000"),
            ({"rol": "a"}, "did you mean 'role'"),
        ]:
            with pytest.raises(UsageError, match=words):
                await rt.runs(**filters)
            assert words in (await over_http(**filters))["error"]["message"]
