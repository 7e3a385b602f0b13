"""The program that wrote journal-v1.sql, and that must be able to carry on from it.

python -m tests.compatibility.stored > FILE.sql
"""

import asyncio
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from runtime import Limits, Role, Runtime, Team, tool
from runtime.config import Config
from runtime.testing import ScriptedModel, crash, fault, hang, tool_call
from tests.support.agents import results_in, task_of
from tests.support.waiting import until

FOR_EVER = 100 * 365 * 86_400


def runtime(folder, *, first_life):
    effects = []

    async def send(to: str):
        effects.append(to)
        if first_life and to == "hangs":
            await asyncio.Event().wait()
        return "long " * 100

    def respond(request):
        task, results = task_of(request), results_in(request)
        if request.system.startswith("Summarise"):
            return "in short"
        if task == "overflow" and "in short" not in request.messages[0].text:
            return fault("context_overflow")
        if task == "slow" and first_life:
            return hang()
        if request.messages[-1].role == "tool":
            return " | ".join(results)
        lead_calls = [
            tool_call("write_todos", todos=["delegate"]),
            tool_call(
                "parallel_tasks", tasks=[{"description": each, "subagent_type": "critic"} for each in ("wordy", "slow")]
            ),
        ]
        replies = {
            "keep": [tool_call("write_file", path="f", content="kept"), tool_call("remember", note="a note")],
            "recall": tool_call("read_file", path="f"),
            "lead": lead_calls,
            "wordy": "word " * 30,
            "empty": "",
        }
        if task.startswith("send "):
            return tool_call(*task.split()[1:2], to=task.split()[2])
        return replies.get(task, f"did {task}")

    model = ScriptedModel(respond)
    clerk = Role(tools=[send, tool(send, name="guarded", approval=True)], files=True, memory=True)
    limits = Limits(summary_words=20, tool_output_chars=400, tokens_per_session=10**6)
    config = Config(journal={"max_age": FOR_EVER})
    return Runtime(config, state_dir=folder, model=model, roles={"clerk": clerk}, limits=limits), model, effects


async def write(folder):
    rt, model, effects = runtime(folder, first_life=True)
    async with rt:
        await rt.ask("clerk", "keep", session="kept", id="finished")
        await rt.ask("clerk", "overflow", session="kept")
        await rt.ask("writer", "empty")
        await rt.suppress("kept", "writer", "on leave")
        approved = await rt.submit("send guarded early", role="clerk")
        await anext(approved.events(["approval_requested"]))
        await approved.approve()
        await approved.result()
        await rt.submit("send guarded boss", role="clerk", id="parked")
        await rt.submit("send send hangs", role="clerk", id="mid-tool")
        await rt.submit("lead", role="coordinator", id="delegating")
        team = Team(roles=["writer", {"role": "critic", "subtask": "slow"}], deadline=FOR_EVER)
        await rt.submit("team", team=team, id="team")
        steered = await rt.submit("slow", role="writer", session="steered", id="steered")
        await until(lambda: sum(task_of(each) == "slow" for each in model.requests) == 3 and "hangs" in effects)
        await steered.steer("slow")
        await crash(rt.registry, "steered/_session/0")
        await crash(rt.registry, "steered/writer/0")
        await asyncio.sleep(1)
        await rt.drain(0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(write(folder))
        with closing(sqlite3.connect(Path(folder, "journal.sqlite3"))) as db:
            print(f"PRAGMA auto_vacuum = {db.execute('PRAGMA auto_vacuum').fetchone()[0]};")
            print("\n".join(db.iterdump()))
