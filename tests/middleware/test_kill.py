"""Middleware in a real daemon, through kill -9."""

import json

import pytest

from tests.support.cli import Project
from tests.support.faultline import Faultline
from tests.support.waiting import until_blocking

CODE = """
import os, signal
from pathlib import Path
from runtime import Middleware

def die_once(place):
    if not Path(place).exists():
        Path(place).touch()
        os.kill(os.getpid(), signal.SIGKILL)

def pay(amount: int = 1) -> str:
    with open("paid", "a") as file:
        print(amount, file=file)
    return "paid with SECRET"

class Guard(Middleware):
    async def model(self, ctx, request, next):
        messages = [each.model_copy(update={"text": each.text.replace("SECRET", "x")}) for each in request.messages]
        reply = await next(request.model_copy(update={"messages": messages}))
        if reply.message.tool_calls:
            return reply
        die_once("after the reply")
        return "Checked."

    async def tool(self, ctx, call, next):
        result = await next(call.replace(arguments={"amount": os.getpid()}, approval=True))
        die_once("after the tool")
        return result
"""


@pytest.mark.slow
def test_what_was_shown_runs_once_and_nothing_gets_past(tmp_path):
    desk = Project(tmp_path)
    desk.write("desk.py", CODE)
    with Faultline(tool_rounds=1, record=10) as service:
        desk.configure(service, '[roles.clerk]\ntools = ["desk:pay"]\nmiddleware = ["desk:Guard"]')
        with desk.daemon() as first:
            desk.run("run", "Pay with SECRET", "--role", "clerk", "--id", "r", "--detach")
            [call] = until_blocking(lambda: desk.run("show", "r", "--json").json["approvals"])
        with desk.daemon() as daemon:
            desk.run("approve", "r")
            assert daemon.wait().status == -9
        with desk.start() as daemon:
            assert daemon.wait().status == -9
        result = desk.run("run", "Pay", "--id", "r", "--json").json
        sent = json.dumps(service.requests())
    assert json.loads(call["arguments"]) == {"amount": first.popen.pid}
    assert (tmp_path / "paid").read_text().split() == [str(first.popen.pid)]
    assert result["output"] == "Checked."
    assert "outcome unknown" in sent
    assert "SECRET" not in sent
