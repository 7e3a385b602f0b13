"""A session loses its lease around an operator's command, which must take effect or say that it did not."""

import asyncio
import itertools

import pytest

from registry import Key
from runtime import BeamtreeError, Limits, Role, tool
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import results_in
from tests.support.faults import FaultyJournal, kill, runtime_on, storage

pytestmark = pytest.mark.virtual_time

ROLES = {"cashier": Role(tools=[tool(lambda: "paid", name="pay", approval=True)])}
DENIED = "pay was not run: an operator denied it: "
IDLE = 10

# Each command, and how the run ends if it took effect. A run that still waits afterwards is denied, as "left".
COMMANDS = {
    "approve": (lambda rt, id: rt.tree.operations.perform(ops.Approve(id)), "go paid"),
    "deny": (lambda rt, id: rt.tree.operations.perform(ops.Deny(id, reason="no")), f"go {DENIED}no"),
    "cancel": (lambda rt, id: rt.tree.operations.perform(ops.Cancel(id)), "cancelled"),
    "send": (lambda rt, id: rt.tree.operations.perform(ops.Send("hello", id)), f"go {DENIED}left hello"),
    "steer": (lambda rt, id: rt.tree.operations.perform(ops.Steer(id, "hello")), f"go {DENIED}left hello"),
    "send to a key": (lambda rt, id: rt.send(Key(id, "cashier", 0), "hello"), f"go {DENIED}left hello"),
}


def respond(request):
    heard = (each.text for each in request.messages if each.role != "assistant")
    return " ".join(heard) if results_in(request) else tool_call("pay")


async def kill_state(rt, journal, session):
    kill(rt, "_state")


async def replace_lease(rt, journal, session):
    """As a new `_state` does, but unknown to the old one, whose next commit is then sure to be fenced."""
    if owner := await journal.owner(session):
        await journal.open_session(session, owner)


async def after(turns, act, *args):
    for _ in range(turns):
        await asyncio.sleep(0)
    return await act(*args)


async def ending_of(run):
    await asyncio.sleep(IDLE / 2)
    if (await run.report()).status == "waiting":
        await run.deny(reason="left")
    result = await run.result()
    was_in_the_tool = "outcome unknown" in (result.output or "")  # so it had been approved
    return "go paid" if was_in_the_tool else result.output or result.status


@pytest.mark.parametrize("mishap", [kill_state, replace_lease])
@pytest.mark.parametrize(
    ("waited", "stride"),
    [(1, 7), pytest.param(1, 1, marks=pytest.mark.slow), pytest.param(2 * IDLE, 1, marks=pytest.mark.slow)],
    ids=["a sample", "in memory", "parked"],
)
@pytest.mark.parametrize("name", COMMANDS)
async def test_a_command_is_never_answered_with_fenced_and_takes_effect_once(name, waited, stride, mishap):
    command, ending = COMMANDS[name]
    options = {"model": ScriptedModel(respond), "roles": ROLES, "limits": Limits(session_idle=IDLE)}
    async with storage() as journal, runtime_on(FaultyJournal(journal), **options) as rt:
        for lead in itertools.count(-15, stride):  # the command's, over the mishap, in turns of the loop
            run = await rt.submit("go", role="cashier", id=f"r{lead}", session=f"r{lead}")
            await asyncio.sleep(waited)
            commanding = asyncio.create_task(after(-lead, command, rt, run.id))
            await after(lead, asyncio.sleep, 0)
            came_too_late = commanding.done()
            await mishap(rt, journal, run.session)
            try:
                await commanding
            except BeamtreeError as error:
                pytest.fail(f"with a lead of {lead} turns it was answered {error.kind}: {error.message}")
            assert await ending_of(run) == ending, f"with a lead of {lead} turns"
            if came_too_late:
                break
    assert lead > 0
