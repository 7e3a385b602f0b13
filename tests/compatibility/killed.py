"""The program that release c8fe43d was running when it was killed, and that must be able to carry on from there.

PYTHONPATH=RELEASE python tests/compatibility/killed.py > tests/compatibility/journal-v1-killed.sql
"""

import asyncio
import multiprocessing
import os
import re
import signal
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from runtime import Role, Runtime, Team, tool
from runtime.config import Config
from runtime.testing import ScriptedModel, hang, tool_call
from tests.support.agents import results_in
from tests.support.waiting import until

FOR_EVER = 100 * 365 * 86_400


def plan(*steps):
    return {
        "steps": [{"id": n, "role": each[0], "task": each[1], "needs": each[2:]} for n, each in enumerate(steps, 1)]
    }


def subagents(*tasks):
    return tool_call("parallel_tasks", tasks=[{"description": each, "subagent_type": "clerk"} for each in tasks])


def said_in(request):
    return [part for each in request.messages if each.role == "user" for part in each.text.split("\n\n")]


FIRST_REPLIES = {
    "job-plan": plan(
        ("clerk", "job-plan-done"), ("lead", "job-inner"), ("clerk", "job-plan-asks", 1), ("writer", "job-last", 2, 3)
    ),
    "job-inner": plan(("clerk", "job-inner-done"), ("clerk", "job-inner-stalls", 1)),
    "job-lead": subagents("job-sub-done", "job-sub-stalls", "job-sub-asks", "job-sub-in-tool"),
    "job-boss": "Not now. [[SUPPRESS:@critic:out of turn]]",
}


class Office:
    """A task's name says what its agent does. Each answer and effect says in which `life` it came about.

    A task that "stalls" is killed in the model call after its effect, and one that is "in-tool" in the effect.
    """

    def __init__(self, folder, life):
        self.life = life
        self.calls, self.effects, self.held = [], [], []
        self.model = ScriptedModel(self.respond)
        clerk = Role(tools=[self.pay, tool(self.pay, name="refund", approval=True)])
        roles = {"clerk": clerk, "lead": Role(can_delegate=True, delegates=["clerk"]), "boss": Role(level=20)}
        config = Config(journal={"max_age": FOR_EVER})
        self.rt = Runtime(config, state_dir=folder, model=self.model, roles=roles)

    async def pay(self, task: str) -> str:
        self.effects.append(task)
        if self.life == "first" and "in-tool" in task:
            self.held.append(task)
            await asyncio.Event().wait()
        return f"paid in {self.life}"

    def respond(self, request):
        task, results = re.findall(r"job-[a-z-]+", " ".join(said_in(request)))[-1], results_in(request)
        is_report = "The steps of your plan are done" in request.system
        self.calls.append(f"{task}:{'report' if is_report else len(results)}")
        if not (results or is_report) and task in FIRST_REPLIES:
            return FIRST_REPLIES[task]
        if not results and "pay" in (each.name for each in request.tools):
            return tool_call("refund" if "asks" in task else "pay", task=task)
        if self.life == "first" and "stalls" in task:
            self.held.append(task)
            return hang()
        return f"{task.removeprefix('job-')} answered in {self.life} ({' | '.join(results)})"


async def work_until_killed(folder):
    office = Office(folder, "first")
    async with office.rt as rt:

        async def submit(id, task, **options):
            return await rt.submit(task, id=id, session=id, **options)

        async def asking(id, task, **options):
            with rt.events(["approval_requested"], run=id) as requests:
                run = await submit(id, task, **options)
                await anext(requests)
            return run

        await asking("plan", "job-plan", plan=True)
        await asking("lead", "job-lead", role="lead")
        await asking("to-deny", "job-denied-asks", role="clerk")
        await (await asking("approved", "job-approved-asks-in-tool", role="clerk")).approve()
        unread_by_asker = await asking("to-approve", "job-steered-asks", role="clerk")
        members = [{"role": "clerk", "subtask": each} for each in ("job-member-done", "job-member-stalls")]
        team = await submit("team", "job-team", team=Team(roles=members, synthesizer="writer", deadline=FOR_EVER))
        layers = [
            {"role": "boss", "subtask": "job-boss"},
            {"role": "critic", "subtask": "job-silenced"},
            {"role": "clerk", "subtask": "job-layer-stalls"},
        ]
        await submit("layers", "job-layers", team=Team(roles=layers, order="layered", deadline=FOR_EVER))
        steered = await submit("steered", "job-steered-stalls", role="clerk")
        await rt.suppress("leave", "writer", "on leave", turns=2)
        await until(lambda: len(office.held) == 7)
        await asyncio.sleep(1)
        for run in (steered, team, unread_by_asker):
            await run.steer("One.")
            await run.steer("Two.")
        os.kill(os.getpid(), signal.SIGKILL)


def _first_life(folder):
    asyncio.run(work_until_killed(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=_first_life, args=(folder,))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        with closing(sqlite3.connect(Path(folder, "journal.sqlite3"))) as db:
            print(f"PRAGMA auto_vacuum = {db.execute('PRAGMA auto_vacuum').fetchone()[0]};")
            print("\n".join(db.iterdump()).replace(f"'{os.uname().nodename}-", "'host-"))
