"""A real process, in which a producer feeds an agent through a small mailbox, is killed with -9 again and again."""

import json
import random
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.forks import python

MESSAGES = 80
KILLS = 4

HOST = """
import asyncio, json, sys
from registry import Key
from runtime import Role, Runtime
from runtime.testing import ScriptedModel, tool_call

READER, folder, first, end = Key("s", "reader", 0), sys.argv[1], int(sys.argv[2]), int(sys.argv[3])

def report(**fact):
    print(json.dumps(fact), flush=True)

def respond(request):
    heard = [int(part) for each in request.messages[1:] if each.role == "user" for part in each.text.split()]
    report(heard=heard)
    return "Done." if end - 1 in heard else tool_call("note", step=len(request.messages))

async def note(step: int) -> int:
    return step

async def main():
    roles = {"reader": Role(mailbox=3, tools=[note])}
    async with Runtime(state_dir=folder, model=ScriptedModel(respond, delay=0.02), roles=roles) as rt:
        run = await rt.submit("Read.", role="reader", session="s", id="r")
        while READER not in rt.registry:
            await asyncio.sleep(0)
        for n in range(first, end):
            await rt.send(READER, str(n), id=f"message-{n}", timeout=None)
            report(acknowledged=n)
        assert (await run.result()).output == "Done."

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_after_kill_9_each_acknowledged_message_is_read_exactly_once_and_in_order(tmp_path, seed):
    chance, acknowledged, requests, unread_at_kills = random.Random(seed), [], [], 0

    def note(line):
        fact = json.loads(line)
        requests.append(fact["heard"]) if "heard" in fact else acknowledged.append(fact["acknowledged"])

    for life in range(KILLS + 1):
        # Every other producer sends its last acknowledged message again. The rest leave a lost one lost.
        first = acknowledged[-1] + life % 2 if acknowledged else 0
        command = ["-c", HOST, tmp_path, first, MESSAGES]
        with python(*command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as host:
            try:
                if life < KILLS:
                    fatal = first + chance.randrange(2, 10)
                    while fatal not in acknowledged:
                        note(host.stdout.readline())
                    time.sleep(chance.choice([0, 0.001, 0.005, 0.02]))
                    host.kill()
                for line in host.stdout:
                    note(line)
                assert host.wait() == (-9 if life < KILLS else 0)
            finally:
                host.kill()
        unread_at_kills += len(set(acknowledged) - set(requests[-1] if requests else ()))

    assert requests[-1] == list(range(MESSAGES))
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(requests))
    assert unread_at_kills >= KILLS // 2, "too few kills found a message in the mailbox"
