"""An operator acts within a few turns of the loop of a crash, before it or after."""

import asyncio
import itertools
import random
import re
import sqlite3
from collections import Counter
from contextlib import closing, contextmanager

import pytest
from structlog.testing import capture_logs

from registry import Key
from runtime import BeamtreeError, Limits, Role, Runtime, Team, ToolContext, UsageError, tool
from runtime.journal import Put
from runtime.sessions import _messages
from runtime.testing import ScriptedModel, crash, tool_call
from tests.support.agents import assert_valid, results_in, task_of, tools_in
from tests.support.waiting import until

RUNS = 12
PATIENCE = 20  # less than an operator's request waits for its session
VICTIMS = ["_session", "_state", "_agents", "_coordinator", "_sessions", "_resumer", "_journal", "clerk", "lead"]
_KILLED = re.compile(r"killed|shutdown: failed_to_start_child \(\S+ failed to start \(killed\)\)")
CASHIER = {"cashier": Role(tools=[tool(lambda: None, name="refund", approval=True)])}


def respond(request):
    if results_in(request) or not request.tools:
        return f"Done: {task_of(request)}"
    if "task" in tools_in(request):
        return tool_call("task", description=f"Part of {task_of(request)}", subagent_type="clerk")
    return tool_call(request.tools[0].name)


class Scene:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.effects = Counter()
        self.model = ScriptedModel(respond)
        roles = {
            "clerk": Role(tools=[self.send]),
            "cashier": Role(tools=[tool(self.send, approval=True)]),
            "lead": Role(can_delegate=True, delegates=["clerk"]),
        }
        self.rt = Runtime(model=self.model, roles=roles, limits=Limits(session_idle=0))

    async def send(self, context: ToolContext) -> None:
        self.effects[context.run, context.call_id] += 1
        await self.dawdle(5)

    async def dawdle(self, most_turns):
        for _ in range(self.random.randrange(most_turns)):
            await asyncio.sleep(0)

    async def submit(self, name, **options):
        return await self.rt.submit(name, id=name, session=name, **options)

    async def kill(self, role):
        """Twice, so that the second can land in the recovery from the first."""
        for most_turns in (100, 20):
            await self.dawdle(most_turns)
            for each in list(self.rt.registry.snapshots()):
                if each.key.role == role and (victim := self.rt.registry.lookup(each.key)):
                    victim.kill()

    async def steer(self, name):
        run = await self.submit(name, role="clerk")
        await self.dawdle(60)
        try:
            await run.steer(last := f"More on {name}")
        except UsageError:
            last = name
        assert (await run.result()).output == f"Done: {last}"

    async def cancel(self, name):
        run = await self.submit(name, role="cashier")
        await self.dawdle(60)
        assert (await run.cancel()).status == "cancelled"

    async def approve(self, name):
        run = await self.submit(name, role="cashier")
        turns = itertools.count()
        while (await self.rt._tree.sessions.result(name)).status != "waiting":
            await asyncio.sleep(0 if next(turns) < 200 else 0.002)  # spinning starves the journal's thread
        await run.approve()
        assert (await run.result()).status == "completed"

    async def team(self, name):
        run = await self.submit(name, team=Team(roles=["clerk", "lead"], policy="all"))
        assert (await run.result()).status == "completed"
        assert len((await run.report()).agents) == 3

    async def converse(self, name):
        for turn in range(3):
            assert (await self.rt.run(f"{name}.{turn}", role="clerk", session=name)).status == "completed"
        last = next(request for request in reversed(self.model.requests) if task_of(request) == f"{name}.2")
        assert [each.text for each in last.messages if each.role == "user"] == [f"{name}.{n}" for n in range(3)]

    async def suppress(self, name):
        await self.dawdle(60)
        await self.rt.suppress(name, "clerk", "for a test", turns=1)
        assert (await (await self.submit(name, role="clerk")).result()).status == "suppressed"
        await self.rt.release(name, "clerk")


@contextmanager
def storage_held_up(state_dir):
    with closing(sqlite3.connect(state_dir / "journal.sqlite3")) as other_writer:
        other_writer.execute("BEGIN IMMEDIATE")
        yield


async def play(seed, act, victim):
    scene = Scene(seed)
    with capture_logs() as logs:
        async with scene.rt as rt, asyncio.timeout(PATIENCE):
            await asyncio.gather(scene.kill(victim), *(act(scene, f"run-{n}") for n in range(RUNS)))
            await until(lambda: all(each.key.session == "_runtime" for each in rt.registry.snapshots()))
    assert max(scene.effects.values(), default=1) == 1
    # A victim that was still starting takes its supervisor's start with it.
    errors = [line for line in logs if line["log_level"] == "error" and not _KILLED.fullmatch(line.get("reason", ""))]
    assert not errors, errors[0]
    if scene.model.requests:
        assert_valid(scene.model.requests)


@pytest.mark.parametrize("act", [Scene.steer, Scene.cancel, Scene.approve, Scene.team, Scene.converse, Scene.suppress])
@pytest.mark.slow
async def test_what_an_operator_was_promised_holds_whoever_dies_around_it(act):
    for victim in VICTIMS:
        await play(f"{act.__name__} {victim}", act, victim)


@pytest.mark.parametrize("turns", range(6))
async def test_an_approval_counts_though_the_session_restarts_while_its_run_is_read_back(tmp_path, turns):
    async with Runtime(state_dir=tmp_path, model=ScriptedModel(respond), roles=CASHIER) as rt:
        with rt.events(["approval_requested"]) as requests:
            await rt.submit("Refund.", role="cashier", session="s", id="r")
            await anext(requests)
    restarted = Runtime(state_dir=tmp_path, model=ScriptedModel(respond), roles=CASHIER, resume=False)
    async with restarted as rt, asyncio.timeout(PATIENCE):
        run = await rt.attach("r")
        approving = asyncio.create_task(run.approve())
        while not ((state := rt.registry.snapshot(Key("s", "_state", 0))) and "turns" in state.extras):
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        with storage_held_up(tmp_path):
            rt._tree.services.journal.commit(None, Put("s", "anything", "1"))
            await crash(rt.registry, "s/_agents/0")
            await until(lambda: rt.registry.lookup(Key("s", "_coordinator", 0)))
            await asyncio.sleep(0.01)
        await approving
        assert (await run.result()).status == "completed"


async def test_an_approval_that_storage_keeps_waiting_is_not_passed_off_as_refused(tmp_path, monkeypatch):
    async with Runtime(state_dir=tmp_path, model=ScriptedModel(respond), roles=CASHIER) as rt:
        with rt.events(["approval_requested"]) as requests:
            run = await rt.submit("Refund.", role="cashier")
            await anext(requests)
        monkeypatch.setattr(_messages, "_TIMEOUT", 0.01)
        with storage_held_up(tmp_path), pytest.raises(BeamtreeError, match="may yet take effect"):
            await run.approve()
        assert (await run.result()).status == "completed"
