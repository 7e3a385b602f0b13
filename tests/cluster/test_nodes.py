"""Two Ray nodes and PostgreSQL, and each thing that can happen to them."""

import asyncio
import contextlib
import os
import re
import signal
import time

import pytest

from runtime.control import Client
from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from runtime.tools._threads import ThreadPool
from tests.cluster.rig import KEY, LEASE, all_answered, configure, environment, serving
from tests.support.cli import Project
from tests.support.faultline import answer
from tests.support.postgres import PASSWORD
from tests.support.processes import survivors
from tests.support.ray import end_all, family_of
from tests.support.waiting import until

pytestmark = [pytest.mark.ray, pytest.mark.timeout(180)]

RUNS = [f"{'held' if n % 3 == 0 else 'free'}-{n}" for n in range(200)]
THREADED = '[roles.threaded]\ntools = ["desk:pay_on_a_thread"]'


async def worker_on(node, served):
    workers = await served.workers()
    [found] = [(name, pid) for name, pid in workers.items() if pid in node.pids]
    assert len(workers) == 2
    return found


async def test_a_worker_paused_until_its_sessions_have_moved_commits_nothing(project, faultline, ray, database):
    import psycopg

    def journal():
        with psycopg.connect(database) as connection:
            tables = ("entries", "runs", "session_values")
            return [sorted(connection.execute(f"SELECT * FROM beamtree.{table}")) for table in tables]

    configure(project, faultline, ray=ray, database=database)
    async with serving(project) as served:
        name, pid = await worker_on(ray.second, served)
        served.hold()
        results = served.start([f"held-{n}" for n in range(20)])
        await until(lambda: len(served.noted()) == 20)
        its_runs = {run for run, by in served.noted() if by == pid}
        os.kill(pid, signal.SIGSTOP)
        try:
            served.let_go()
            began = time.monotonic()
            seen = await served.dump()
            assert time.monotonic() - began < LEASE
            assert [row["status"] for row in seen["actors"] if row["worker"] == name] == ["silent"]
            assert seen["unanswered"] == [name]
            assert all_answered(await results)
            before, asked = journal(), faultline.stats()["requests"]
        finally:
            with contextlib.suppress(ProcessLookupError):  # Ray may have killed it by now
                os.kill(pid, signal.SIGCONT)

        assert survivors(pid, within=40) == []
        assert its_runs
        assert (journal(), faultline.stats()["requests"]) == (before, asked)
        assert served.repeated_effects() == []


async def test_while_postgres_is_away_work_waits_new_work_is_refused_and_nothing_is_lost(
    project, faultline, ray, postgres, database
):
    configure(project, faultline, ray=ray, database=database)
    async with serving(project) as served:
        workers = await served.workers()
        served.hold()
        results = served.start([f"held-{n}" for n in range(40)])
        await until(lambda: len(served.noted()) == 40)
        postgres.stop("immediate")
        served.let_go()

        for session in (None, "named"):
            with pytest.raises(BeamtreeError, match="check that PostgreSQL is running") as refusal:
                await served.submit("late", session=session)
            assert refusal.value.kind == "storage_unavailable"
        await asyncio.sleep(LEASE + 1)  # every lease runs out
        assert len(await served.agents()) == 40
        assert not (await served.client.perform(ops.Health()))["ready"]
        postgres.start()

        assert all_answered(await results)
        assert len(served.noted()) == 40
        assert "unknown" not in str([request["body"]["messages"] for request in faultline.requests()])
        assert await served.workers() == workers

        async def ready():
            return (await served.client.perform(ops.Health()))["ready"]

        await until(ready)
        assert len((await served.client.perform(ops.Runs()))["runs"]) == 40


async def test_two_workers_keep_to_one_rate_limit_and_keys_stay_out_of_ray(project, faultline, ray, database):
    faultline.control(rps=50)
    configure(project, faultline, ray=ray, database=database, requests_per_minute=3000)
    async with serving(project) as served:
        assert all_answered(await served.start([f"run-{n}" for n in range(250)]))
        stats = faultline.stats()
        assert stats["by_status"].get("429", 0) < 0.02 * stats["requests"]
        assert {by for _, by in served.noted()} == set((await served.workers()).values())
        assert KEY in str(faultline.requests()[-1]["headers"])

    logs = [file for file in ray.folder.rglob("*") if file.is_file()]
    assert any(b"BeamtreeWorker" in file.read_bytes() for file in logs)
    assert [file for file in logs for secret in (KEY, PASSWORD) if secret.encode() in file.read_bytes()] == []


@pytest.mark.parametrize("private", [False, True], ids=["joined", "private"])
async def test_workers_begin_nothing_after_the_head_has_died_and_the_next_head_finishes_their_runs(
    private, project, faultline, ray, database
):
    """They could, since they reach PostgreSQL without it."""
    configure(project, faultline, ray=None if private else ray, database=database, more=THREADED)
    ids = [f"held-{n}" for n in range(ThreadPool.size + 10)]
    async with serving(project) as served:
        workers = await served.workers()
        await served.client.perform(ops.Suppress("ops", "clerk", "a freeze"))
        served.hold()
        await asyncio.gather(*(served.submit(id, role="threaded", session="shop") for id in ids))

        async def ten_queue():
            return [row for row in (await served.dump(role="_tool_threads"))["actors"] if row["queued"] == 10]

        await until(ten_queue)
        await until(lambda: len(served.noted()) == ThreadPool.size)
        ray_and_all = family_of(served.daemon.popen.pid)
        served.daemon.popen.kill()
        served.daemon.popen.wait()
        await asyncio.sleep(0.1 if private else 2)  # what the manual allows
        served.let_go()
        assert survivors(*workers.values(), within=30) == []
        assert len(served.noted()) == ThreadPool.size
        end_all(ray_and_all)

    async with serving(project) as served:

        async def resumed_unasked():
            return not (await served.client.perform(ops.Runs(unfinished=True)))["runs"]

        async def suppression_shown():
            return "a freeze" in str(await served.dump(session="ops"))

        await until(resumed_unasked)
        await until(suppression_shown)
        assert {result["status"] for result in await served.start(ids)} == {"completed"}
        assert sorted(run for run, _ in served.noted()) == sorted(ids)


async def test_a_head_finishes_the_runs_of_one_that_is_killed_and_hands_its_own_to_a_plain_runtime(
    project, faultline, ray, database
):
    (folder := project.folder / "second").mkdir()
    for each in (project, second := Project(folder)):
        configure(each, faultline, ray=ray, database=database, max_concurrent=100)
    second.write("desk.py", (project.folder / "desk.py").read_text())  # so that all effects are noted in one place

    async def hold_twelve(head, name):
        doomed.hold()
        ids = [f"{name}-{n}" for n in range(12)]
        await asyncio.gather(*(head.submit(id, session=id) for id in ids))
        await until(lambda: {run for run, _ in doomed.noted()} >= set(ids))
        return ids

    async def all_ended():  # waiting for a run might be what wakes it
        return not (await survivor.client.perform(ops.Runs(unfinished=True)))["runs"]

    async with serving(project) as doomed, serving(second) as survivor:
        small = {"account": "acme", "limits": {"steps_per_day": 5}}
        await asyncio.gather(*(head.run(f"acme-{n}", **small) for n, head in enumerate([doomed, survivor] * 4)))
        assert (faultline.stats()["requests"], (await survivor.dump())["providers"][0]["shared_among"]) == (5, 2)

        ids, workers = await hold_twelve(doomed, "held"), (await doomed.workers()).values()
        steered, cancelled, killed, *_ = (run for run, by in doomed.noted() if by in workers and run in ids)
        [agent] = (await survivor.dump(session=steered, role="clerk"))["actors"]
        assert "pay" in (await survivor.client.perform(ops.Why(agent["key"])))["cause"]
        await survivor.client.perform(ops.Kill(f"{killed}/clerk/0"))
        await survivor.client.perform(ops.Send("Hurry", run=steered))
        async with survivor.client.follow(ops.Events(run=cancelled)) as feed:
            assert (await survivor.client.perform(ops.Cancel(cancelled)))["status"] == "cancelled"
            assert [event["type"] async for event in feed][-1] == "run_finished"
        assert (await survivor.run("beside", session=steered))["status"] == "completed"
        assert dict(doomed.noted())["beside"] == dict(doomed.noted())[steered]

        doomed.daemon.popen.kill()
        assert survivors(*workers, within=30) == []
        doomed.let_go()
        await survivor.submit("queued", session=steered, on_busy="queue")
        await until(all_ended)
        assert all_answered(await survivor.start(sorted({*ids, "queued"} - {steered, cancelled})))
        assert (await survivor.run(steered))["output"] == answer("Hurry")

        configure(project, faultline, database=database)
        with project.daemon("serve", env=environment()) as plain:
            ids = await hold_twelve(survivor, "held-again")
            survivor.daemon.popen.terminate()
            survivor.daemon.wait_log("daemon.draining")
            assert all_answered(await survivor.start(["late"]))
            assert dict(doomed.noted())["late"] == plain.popen.pid
            doomed.let_go()
            assert survivor.daemon.wait().status == 0
            async with Client(project.state_dir) as client:
                assert all_answered([await client.perform(ops.Wait(id)) for id in ids])
        assert {run for run, _ in doomed.noted("returns")} >= set(ids), "the drain let every call finish"
        assert doomed.repeated_effects() == []


def test_a_worker_that_cannot_import_a_tool_says_so_at_the_start(project, faultline, ray):
    configure(project, faultline, ray=ray)
    (elsewhere := project.folder / "only-the-head-has-this").mkdir()
    (elsewhere / "installed.py").touch()
    project.write("desk.py", "import installed\nasync def pay() -> str: ...")
    with project.start("serve", "--workers", 1, env=environment() | {"PYTHONPATH": str(elsewhere)}) as daemon:
        ended = daemon.wait()
    assert ended.status == 2
    assert re.search("worker-1 could not start: on .*roles.clerk.tools.*'installed'", ended.err)


# Last, since Ray goes on placing workers on a lost node for a while, and their replacements are not spread.
@pytest.mark.parametrize("loss", ["worker", "node"])
async def test_all_of_200_runs_complete_and_no_effect_repeats_after_the_loss_of_a(
    loss, project, faultline, ray, database
):
    faultline.control(latency=0.3)
    configure(project, faultline, ray=ray, database=database, max_concurrent=30)
    async with serving(project) as served:
        name, pid = await worker_on(ray.second, served)
        (project.folder / "desk.py").unlink()  # so its replacement is like one on a machine without the file
        served.hold()
        results = served.start(RUNS)
        await until(lambda: sum(run.startswith("held") and by == pid for run, by in served.noted()) >= 5)
        assert len(served.noted()) < len(RUNS)
        os.kill(pid, signal.SIGKILL) if loss == "worker" else ray.second.pull_the_plug()
        served.let_go()

        assert all_answered(await results)
        assert served.repeated_effects() == []
        told = [message["content"] for request in faultline.requests() for message in request["body"]["messages"]]
        assert sum("unknown" in (text or "") for text in told) >= 5
        assert faultline.stats()["invalid"] == 0
        assert (await served.dump())["providers"][0]["in_flight"] == 0

        async def replaced():
            workers = await served.workers()
            return len(workers) == 2 and pid not in workers.values()

        await until(replaced)
        assert all_answered(await served.start([f"later-{n}" for n in range(30)]))
        assert (await served.workers())[name] in {by for _, by in served.noted()}
