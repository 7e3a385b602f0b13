"""`serve --workers 2` with nothing set up: a private Ray, and the head's SQLite.

Ray takes seconds to start, so checks that leave it in order share one.
"""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from runtime.control import operations as ops
from runtime.errors import BeamtreeError, UsageError
from tests.cluster.rig import all_answered, configure, environment, serving
from tests.support.faultline import answer
from tests.support.processes import survivors
from tests.support.ray import end_all, family_of
from tests.support.waiting import until

pytestmark = [pytest.mark.ray, pytest.mark.timeout(180)]


async def test_an_operator_sees_and_steers_the_whole_cluster_and_nothing_outlives_its_raylet(project, faultline):
    configure(project, faultline, lease=60)
    project.write("actors.py", "raise SystemExit('a module of the user shadowed ours')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONSAFEPATH", "1")  # as under the console script
        async with serving(project) as served:
            await check_commands(served)
            await check_streaming(served)
            await check_one_session_has_one_worker(served)
            await check_looking(served)
            await check_a_blocked_worker(served)
            await check_reload(served, faultline)
            await check_a_worker_whose_root_dies(served)
            await check_restarting_a_worker(served)
            assert served.daemon.out == ""
            await check_no_process_outlives("raylet", served)


async def test_the_head_has_the_configs_actors_and_the_shared_notes_and_no_worker_outlives_it(project, faultline):
    pool = '[actors.pool]\nstart = "supervisors:DynamicSupervisor"'
    configure(project, faultline, lease=60, more=f"{pool}\n[roles.scribe]\nmemory = true\nfiles = true")
    faultline.control(tool="remember")
    async with serving(project) as served:
        await check_the_configs_actors_run_once_and_any_actor_can_be_inspected(served)
        await check_workers_share_notes_and_the_head_gives_out_files(served)
        await check_no_process_outlives("head", served)


async def test_the_head_fires_a_schedule_and_workers_run_it_through_the_loss_of_one(project, faultline):
    tick = 'tick = {every = 1, role = "clerk", task = "Go.", overlap = "allow", missed = "all"}'
    held = 'held = {cron = "0 0 29 2 *", role = "clerk", task = "Go.", overlap = "cancel"}'
    configure(project, faultline, more=f"[schedules]\n{tick}\n{held}")
    async with serving(project) as served:
        perform = served.client.perform
        await until(served.noted)
        workers = await served.workers()
        assert served.noted()[0][1] in workers.values()
        os.kill(workers["worker-1"], signal.SIGKILL)
        await until(lambda: len(served.noted()) >= 5)
        ids = [run["id"] for run in (await perform(ops.Runs()))["runs"]]
        seconds = sorted(datetime.fromisoformat(id.removeprefix("tick@")).timestamp() for id in ids)
        assert (seconds, served.repeated_effects()) == ([seconds[0] + n for n in range(len(ids))], [])

        served.hold()
        first, second = await perform(ops.Fire("held")), await perform(ops.Fire("held"))
        _, row = (await perform(ops.Schedules()))["schedules"]
        assert (row["last"]["run"], row["last"]["status"], row["running"]) == (first["id"], "cancelled", [second["id"]])
        assert [each["worker"] for each in (await served.dump(role="_schedule.tick"))["actors"]] == ["head"]


async def check_commands(served):
    def command(*arguments):
        program = [sys.executable, "-m", "runtime", *arguments]
        return subprocess.run(program, cwd=served.project.folder, capture_output=True, text=True, check=True).stdout

    assert command("run", "Hello", "--role", "clerk").strip() == answer("Hello")
    served.project.write("tasks.txt", "\n".join(f"task {n}" for n in range(20)))
    assert command("batch", "tasks.txt", "--role", "clerk").count('"completed"') == 20
    assert {by for _, by in served.noted()} == set((await served.workers()).values())
    assert "worker-2" in command("dump")
    for mistake in (ops.Submit("x", role="nobody"), ops.Submit("x", session="_x"), ops.Wait("no"), ops.Kill("?")):
        with pytest.raises(UsageError):
            await served.client.perform(mistake)


async def check_streaming(served):
    async with served.client.follow(ops.Events(run="streamed")) as feed:
        await served.submit("streamed")
        events = [event async for event in feed]
    assert "".join(event["data"]["text"] for event in events if event["type"] == "text") == answer("task streamed")
    assert (events[0]["type"], events[-1]["type"]) == ("run_accepted", "run_finished")
    assert {event["data"]["worker"] for event in events} < {"worker-1", "worker-2"}


async def check_one_session_has_one_worker(served):
    results = await asyncio.gather(*(served.run(f"turn-{n}", session="talk") for n in range(6)))
    assert {result["status"] for result in results} == {"completed"}
    assert len({row["worker"] for row in (await served.dump(session="talk"))["actors"]}) == 1
    assert "suppressed" in (await served.client.perform(ops.Suppress("talk", "clerk")))["message"]
    assert (await served.run("refused", session="talk"))["status"] == "suppressed"


async def check_looking(served):
    perform = served.client.perform
    ids, results = await served.hold_six("held")
    agents, rows = await served.agents(), (await served.dump())["actors"]
    workers = await served.workers()
    assert {(run, workers[agents[run]["worker"]]) for run in ids} <= set(served.noted())
    assert {agents[run]["worker"] for run in ids} == {"worker-1", "worker-2"}
    keys = [row["key"] for row in rows]
    assert len(set(keys)) == len(keys)
    assert [row["key"] for row in rows if row["parent"] not in keys] == ["_runtime/_root/0"]
    for agent in agents.values():
        why = await perform(ops.Why(agent["key"]))
        assert ("pay" in why["cause"], why["chain"][0]["worker"]) == (True, agent["worker"])
    assert (await perform(ops.Wait("held-0", timeout=0.1)))["status"] == "running"

    assert (await perform(ops.Cancel("held-0")))["status"] == "cancelled"
    await perform(ops.Kill(agents["held-1"]["key"]))
    await perform(ops.Restart("_worker-2/_resumer/0"))
    served.let_go()
    assert all_answered((await results)[1:])
    assert served.daemon.wait_log("actor.crashed")["worker"] == agents["held-1"]["worker"]

    metrics = (await perform(ops.Metrics()))["text"]
    assert 'beamtree_runs_finished_total{status="cancelled"} 1.0' in metrics
    assert all(f'process_cpu_seconds_total{{worker="{name}"}}' in metrics for name in ("head", *workers))
    assert (await perform(ops.Events(run="held-0")))["events"][-1]["type"] == "run_finished"


async def check_a_blocked_worker(served):
    served.hold()
    result = served.start(["blocking"])

    async def blamed():
        tree = await served.dump()
        return tree["blocked"] and any(row["status"] == "silent" for row in tree["actors"]) and tree["blocked"]

    assert (await until(blamed))["function"] == "pay"
    with pytest.raises(BeamtreeError, match="nothing was done"):
        await served.client.perform(ops.Kill((await served.agents())["blocking"]["key"]))
    assert all_answered(await served.start([f"beside-{n}" for n in range(4)]))
    served.let_go()
    assert all_answered(await result)


async def check_reload(served, faultline):
    configure(served.project, faultline, lease=60, more='[roles.newcomer]\ntools = ["desk:pay"]')
    await served.client.perform(ops.Reload())
    assert all_answered(await asyncio.gather(*(served.run(f"new-{n}", role="newcomer") for n in range(10))))
    assert len({by for run, by in served.noted() if run.startswith("new")}) == 2
    configure(served.project, faultline, more="[roles.broken]\nlevel = 'high'")
    with pytest.raises(UsageError, match="level"):
        await served.client.perform(ops.Reload())


async def check_restarting_a_worker(served):
    ids, results = await served.hold_six("held-again")
    before = await served.workers()
    restart = asyncio.ensure_future(served.client.perform(ops.Restart("_runtime/_worker/1")))

    async def leaving():
        return "worker-1" not in {agent["worker"] for agent in (await served.agents()).values()}

    await until(leaving)
    served.let_go()
    await restart
    assert all_answered(await results)
    assert {run for run, by in served.noted("returns") if by == before["worker-1"]} & set(ids), "it finished its steps"
    assert survivors(before["worker-1"]) == []
    assert served.repeated_effects() == []


async def check_a_worker_whose_root_dies(served):
    pid = (await served.workers())["worker-2"]
    _, results = await served.hold_six("held-to-the-end")

    async def given_up():
        with contextlib.suppress(BeamtreeError):
            await served.client.perform(ops.Kill("_worker-2/_children/0"))
        return "its root supervisor has died" in served.daemon.err

    await until(given_up)
    served.let_go()
    assert all_answered(await results)
    assert (survivors(pid), served.repeated_effects()) == ([], [])


async def check_the_configs_actors_run_once_and_any_actor_can_be_inspected(served):
    perform = served.client.perform
    assert [(row["key"], row["worker"]) for row in (await served.dump(session="app"))["actors"]] == [
        ("app/pool/0", "head")
    ]
    async with served.client.trace(ops.Trace("app/pool/0")) as messages:
        await perform(ops.Kill("app/pool/0"))
        assert [each async for each in messages] == []
    await until(lambda: "app/pool/0" in served.daemon.err)
    await perform(ops.Restart("app/pool/0"))
    assert [row["key"] for row in (await served.dump(top="restarts"))["actors"]] == ["app/pool/0"]
    assert (await perform(ops.Inspect("app/pool/0")))["links"] == ["_runtime/_actors/0"]
    found = await perform(ops.Inspect("_worker-1/_actors/0"))
    assert (found["actor"]["worker"], found["links"]) == ("worker-1", ["_worker-1/_root/0"])
    with pytest.raises(UsageError, match="only the head's actors"):
        async with served.client.trace(ops.Trace("_worker-1/_root/0")):
            pass


async def check_workers_share_notes_and_the_head_gives_out_files(served):
    perform = served.client.perform
    await asyncio.gather(*(served.run(f"r{n}", role="scribe", session=f"s{n}") for n in range(40)))
    events = (await perform(ops.Events(types=["tool_finished"])))["events"]
    assert {event["data"]["worker"] for event in events} == {"worker-1", "worker-2"}
    first, *rest = (await perform(ops.Memory("scribe")))["notes"]
    await perform(ops.DeleteNote("scribe", first["id"]))
    assert (len(rest), (await perform(ops.Memory("scribe")))["notes"]) == (39, rest)

    await served.submit("given", role="scribe", session="s0", files={"./a.md": "text"})
    assert await perform(ops.Files("s0")) == {"files": {"a.md": "text"}}


async def check_no_process_outlives(victim, served):
    """The lease must be long, so that it is not for the head's silence that they end."""

    async def both_workers():
        return len(workers := await served.workers()) == 2 and workers

    head, workers = served.daemon.popen.pid, await until(both_workers)
    ray_and_all = family_of(head)
    [raylet] = [pid for pid in ray_and_all if Path(f"/proc/{pid}/comm").read_text() == "raylet\n"]
    try:
        os.kill(head if victim == "head" else raylet, signal.SIGKILL)
        assert served.daemon.wait().status == (-signal.SIGKILL if victim == "head" else 1)
        assert survivors(*workers.values(), raylet, within=30) == []
    finally:
        end_all(ray_and_all)


async def test_workers_end_themselves_under_a_paused_head_and_its_clients_still_get_their_answers(project, faultline):
    configure(project, faultline, lease=2)
    async with serving(project) as served:
        _, results = await served.hold_six("held")
        served.daemon.popen.send_signal(signal.SIGSTOP)
        try:
            served.let_go()
            assert survivors(*{by for _, by in served.noted()}, within=30) == []
        finally:
            served.daemon.popen.send_signal(signal.SIGCONT)
        assert all_answered(await results)
        assert served.repeated_effects() == []


async def test_dead_workers_are_charged_for_what_they_sent_and_their_suppressions_stay_in_view(project, faultline):
    configure(project, faultline, more="[limits]\nsteps_per_day = 10", max_concurrent=4)
    faultline.control(latency=600, tool_rounds=0)
    async with serving(project) as served:
        await served.client.perform(ops.Suppress("ops", "clerk", "a freeze"))
        results = served.start([f"run-{n}" for n in range(16)])
        await until(lambda: faultline.stats()["in_flight"] == 4)
        faultline.control(latency=0)
        workers = (await served.workers()).values()
        for how in (signal.SIGSTOP, signal.SIGKILL):  # so that neither sends with the other's permits
            for pid in workers:
                os.kill(pid, how)

        endings = [result["error"] and result["error"]["kind"] for result in await results]
        assert (endings.count(None), endings.count("budget_exceeded"), faultline.stats()["requests"]) == (6, 10, 10)
        assert (await served.dump())["providers"][0]["in_flight"] == 0

        async def shown():
            return "a freeze" in str(await served.dump(session="ops"))

        await until(shown)
        assert served.daemon.out == ""


async def test_a_worker_that_is_blocked_past_its_lease_begins_no_call_that_it_had_in_hand(project, faultline):
    configure(project, faultline)
    ids = [f"blocking-{n}" for n in range(8)]
    async with serving(project) as served:
        served.hold()
        results = asyncio.gather(*(served.run(id, session="shop") for id in ids))
        [(_, pid)] = await until(served.noted)
        await until(lambda: "was silent for journal.lease" in served.daemon.err)
        assert survivors(pid) == []
        served.let_go()
        assert all_answered(await results)
        assert ([by for _, by in served.noted()].count(pid), served.repeated_effects()) == (1, [])
        assert re.search(r"was silent .* has blocked the event loop .*desk.py:\d+ in pay", served.daemon.err)


async def test_a_stop_lets_the_steps_on_every_worker_finish_and_leaves_no_process(project, faultline):
    configure(project, faultline)
    ids = [f"held-{n}" for n in range(6)]
    async with serving(project) as served:
        served.hold()
        await asyncio.gather(*map(served.submit, ids))
        await until(lambda: len(served.noted()) == 6)
        ray_and_all = family_of(served.daemon.popen.pid)
        served.daemon.popen.terminate()
        served.daemon.wait_log("daemon.draining")
        with pytest.raises(BeamtreeError, match="stopping"):
            await served.submit("late")
        served.let_go()
        assert served.daemon.wait().status == 0
        assert survivors(*ray_and_all) == []
        assert faultline.stats()["requests"] == 6

    async with serving(project) as served:
        assert all_answered(await served.start(ids))
    assert [request["body"]["messages"][-1]["content"] for request in faultline.requests()[6:]] == ["paid"] * 6


@pytest.mark.parametrize(("address", "status", "cause"), [("127.0.0.1:1", 1, "no Ray answers"), ("x", 2, "HOST:PORT")])
def test_an_address_that_leads_nowhere_is_refused_at_once(project, address, status, cause):
    project.configure(more=f'[cluster]\naddress = "{address}"')
    with project.start("serve", env=environment()) as daemon:
        ended = daemon.wait()
    assert (ended.status, cause in ended.err, "Traceback" in ended.err) == (status, True, False)
