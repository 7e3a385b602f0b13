"""Files and notes through `kill -9`, at whatever moment it falls."""

import json
import signal

import pytest

from tests.support.forks import run_python

PROGRAM = """
import asyncio, json, os, signal, sys
from runtime import Role, Runtime
from runtime.testing import ScriptedModel, tool_call

calls = 0

def respond(request):
    global calls
    if (calls := calls + 1) == 90:
        os.kill(os.getpid(), signal.SIGKILL)
    task, done = request.messages[0].text, sum(each.role == "assistant" for each in request.messages)
    if task == "lead":
        tasks = [{"description": f"w{n}", "subagent_type": "worker"} for n in range(20)]
        return "ok" if done else tool_call("parallel_tasks", tasks=tasks)
    line = f"{task}.{done}"
    calls_to_make = [tool_call("append_file", path="log", content=f"{line} "), tool_call("remember", note=line)]
    return calls_to_make if done < 10 else "ok"

async def main():
    roles = {"worker": Role(files=True, memory=True)}
    async with Runtime(state_dir=sys.argv[1], model=ScriptedModel(respond, delay=0.002), roles=roles) as rt:
        await rt.ask("coordinator", "lead", session="s", id="r", files={"log": "given "})
        print(json.dumps([(await rt.files("s"))["log"].split(), list((await rt.memory("worker")).values())]))

asyncio.run(main())
"""


@pytest.mark.slow
def test_each_append_and_note_takes_effect_once(tmp_path):
    kills = 0
    while (life := run_python("-c", PROGRAM, tmp_path)).returncode:
        assert life.returncode == -signal.SIGKILL, life.stderr
        kills += 1
    log, notes = json.loads(life.stdout)
    lines = sorted(f"w{worker}.{step}" for worker in range(20) for step in range(10))
    assert kills >= 2
    assert (log[0], sorted(log[1:]), sorted(notes)) == ("given", lines, lines)
