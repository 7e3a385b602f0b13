"""Retries and forks over HTTP, on a cluster's workers, on PostgreSQL, and of runs that format 1 recorded."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from runtime import Attachment, Role
from runtime.config import Config
from runtime.control import operations as ops
from runtime.errors import UsageError
from runtime.testing import ScriptedModel, fault
from tests.compatibility import killed
from tests.reruns.shop import Shop, before, failed, needs
from tests.support.agents import assert_valid
from tests.support.deployments import deployed
from tests.support.media import png


async def test_two_operators_get_one_retry_and_a_fork_asks_before_it_charges(deployment, tmp_path):
    shop, ledger = Shop(broke=before("cy")), tmp_path / "ledger"

    def charge(customer: str) -> None:  # in a file, since it may run on a worker
        with ledger.open("a") as file:
            file.write(f"{customer} ")

    async with deployed(model=shop.model, roles={"clerk": Role(tools=[charge])}) as rt:
        perform = rt._tree.operations.perform
        await failed(rt, "ann bo cy", role="clerk", id="first")
        shop.pay_up()
        one, other = await asyncio.gather(perform(ops.Retry("first")), perform(ops.Retry("first")))
        assert one["id"] == other["id"]
        assert ((await perform(ops.Wait(one["id"])))["status"], ledger.read_text()) == ("completed", "ann bo cy ")

        fork = await rt.attach((await perform(ops.Fork(one["id"], "0:4")))["id"])
        assert [call.name for call in (await needs(fork)).approvals] == ["charge"]
        assert (await perform(ops.Show(fork.id)))["origin"]["run"] == one["id"]
        assert ((await fork.cancel()).status, ledger.read_text()) == ("cancelled", "ann bo cy ")


@pytest.mark.postgres
async def test_on_postgresql_blobs_are_shared_lineage_is_stored_and_forget_follows_it(database):
    image, model = Attachment(png(), "image/png"), ScriptedModel(["Hello.", fault("out_of_money"), "Done.", "Forked."])
    async with deployed(Config(journal=database.settings()), model=model) as rt:
        await rt.run("hi", role="writer", session="s", attachments=[image], account="acme")
        run = await failed(rt, "more", role="writer", session="s", attachments=[image], account="acme")
        await (retry := await run.retry()).result()
        await (fork := await retry.fork("0:0")).result()
        assert [x.run for x in (await retry.report()).reruns] == [fork.id]
        assert database.sql("SELECT origin_run, origin_kind, origin_step FROM runs ORDER BY n")[2:] == [
            (run.id, "retry", None),
            (retry.id, "fork", "0:0"),
        ]
        assert [x.data for each in model.requests[-1].messages for x in each.attachments] == [image.data] * 2
        assert database.sql("SELECT count(*) FROM session_blobs") == [(2,)]
        await rt.forget("s")
    assert database.sql("SELECT (SELECT count(*) FROM runs), (SELECT count(*) FROM blobs)") == [(0, 0)]


@pytest.mark.slow
async def test_runs_that_format_1_recorded_are_retried_and_forked(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript(Path(killed.__file__).with_name("journal-v1-killed.sql").read_text())
    office = killed.Office(tmp_path, "second")
    office.model.faults = {"out_of_money": 1}
    async with office.rt as rt:
        originals = [await rt.attach(id) for id in ("plan", "lead", "team")]
        await asyncio.gather(*(run.cancel() for run in originals))
        office.model.faults = {}
        retries = [await run.retry() for run in originals]
        for run in retries[:2]:
            await needs(run)
            await run.approve()
        plan, lead, team = results = [await run.result() for run in retries]
        assert [(each.status, each.warnings) for each in results] == [("completed", ())] * 3
        assert plan.members[0].output == "plan-done answered in first (paid in first)"
        assert "sub-stalls answered in second (paid in first)" in lead.output
        assert team.members[1].output == "member-stalls answered in second (paid in first)"

        with pytest.raises(UsageError, match=r"fork at round1\.clerk\.0:2 or"):
            await originals[2].fork("round1.clerk.0:3")
        fork = await originals[2].fork("round1.clerk.0:1")
        assert {call.name for call in (await needs(fork)).approvals} == {"pay"}
    assert sorted(office.effects) == ["job-plan-asks", "job-sub-asks"]
    assert_valid(office.model.requests)
