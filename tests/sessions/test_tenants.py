"""Two tenants' runs, interleaved in one process. Nothing that one's code, model or readers get is the other's."""

import asyncio
import random
import re
from collections import Counter
from itertools import pairwise

import pytest

from runtime import Attachment, Context, Middleware, Role, Runtime, Team, ToolContext, tool
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import results_in
from tests.support.faults import kill
from tests.support.media import png

TENANTS = ("acme", "globex")
MARK = re.compile("|".join(TENANTS))


def owners(*things):
    return set(MARK.findall(repr(things)))


class Desk(Middleware):
    """Every run has the same task and tool call ids, so that whatever is shared or cached by those would show."""

    streams = True

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seen = []
        self.scripted = ScriptedModel(self.respond)

        def on_a_thread(ctx: ToolContext) -> str:
            return self.note("thread", ctx)

        async def on_the_loop(ctx: ToolContext) -> str:
            await self.pause()
            return f"{self.note('async', ctx)} " * 3000  # long enough to be stored aside

        @tool(approval=True)
        async def guarded(ctx: Context) -> str:
            await ctx.sleep(60)  # long enough to be parked
            return await ctx.step(tool(on_a_thread, idempotent=True))

        async def prompt(ctx: ToolContext) -> str:
            await self.pause()
            return f"You are {ctx.key.role}, for {self.note('prompt', ctx)}."

        async def workflow(task: str, ctx: Context) -> str:
            return f"{self.note('body', ctx)} {await ctx.ask('clerk', task)}"

        self.roles = {
            "lead": Role(prompt=prompt, can_delegate=True, tools=[guarded], memory="session", files=True),
            "clerk": Role(prompt=prompt, tools=[on_a_thread, on_the_loop], cacheable=True),
            "workflow": Role(body=workflow),
        }

    def note(self, place, ctx, *more):
        orders = ctx.deps[ctx.data["tenant"]]
        self.seen.append((place, owners(ctx.session, ctx.account, ctx.data, ctx.attachments, orders, *more)))
        return orders

    async def pause(self):
        await asyncio.sleep(self.random.random())

    async def model(self, ctx, request, next):
        self.note("model", ctx, request)
        return await next(request)

    async def tool(self, ctx, call, next):
        result = await next(call)
        self.note("tool", ctx, call, result)
        return result

    async def respond(self, request):
        await self.pause()
        [tenant] = owners(request.system)
        if request.messages[-1].role == "tool":
            return f"For {tenant}: {[each[:40] for each in results_in(request)]}"
        calls = [tool_call("on_a_thread"), tool_call("on_the_loop")]
        if "You are lead" in request.system:
            calls = [
                tool_call("task", description="Look it up.", subagent_type="clerk"),
                tool_call("guarded"),
                tool_call("remember", note=f"A note of {tenant}."),
                tool_call("read_file", path="orders.txt"),
            ]
        return [each.model_copy(update={"id": f"call_{n}"}) for n, each in enumerate(calls)]


async def converse(rt, tenant, customer):
    """Everything that this customer's readers get."""
    session, got = f"{tenant}/{customer}", []
    given = {
        "session": session,
        "account": tenant,
        "on_busy": "queue",
        "data": {"tenant": tenant},
        "instructions": f"Sign as {tenant}.",
        "files": {"orders.txt": f"The orders of {tenant}."},
        "attachments": [Attachment(png(tenant), "image/png", name=f"{tenant}.png")],
    }
    with rt.events(session=session, max_queue=10_000) as live:
        whom = [{"role": "lead"}, {"team": Team(roles=["lead", "workflow"], policy="all")}]
        for run in [await rt.submit("Where is my order?", **each, **given) for each in whom]:
            async for event in run.events(after=0):
                got.append(event)
                if event.type == "approval_requested":
                    await run.approve(event.data["call_id"])
            got.append(result := await run.result())
            assert result.status == "completed"
        while sum(getattr(each, "type", None) == "run_finished" for each in got) < 2 * len(whom):
            got.append(await anext(live))
    return [*got, await rt.transcript(session), await rt.memory("lead", session), await rt.files(session)]


@pytest.mark.virtual_time
@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_no_tool_prompt_event_or_stream_gets_the_other_tenants_data(seed):
    desk, deps = Desk(seed), {tenant: f"the orders of {tenant}" for tenant in TENANTS}
    customers = [(tenant, customer) for customer in ("ann", "bob") for tenant in TENANTS]
    async with Runtime(model=desk.scripted, roles=desk.roles, deps=deps, middleware=[desk]) as rt:
        talking = asyncio.gather(*(converse(rt, *each) for each in customers))
        await asyncio.sleep(2.5)
        kill(rt, "clerk")
        received = await talking
    assert [owners(each) for each in received] == [{tenant} for tenant, _ in customers]
    assert [(place, each) for place, each in desk.seen if len(each) != 1] == []
    assert {place for place, _ in desk.seen} == {"thread", "async", "prompt", "body", "model", "tool"}
    order = [
        owners(each, [x.data for message in each.messages for x in message.attachments])
        for each in desk.scripted.requests
    ]
    assert Counter(map(len, order)).keys() == {1}
    assert sum(one != other for one, other in pairwise(order)) > 10, "the tenants did not take turns"
