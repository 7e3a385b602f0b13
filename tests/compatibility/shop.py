"""The program that wrote journal-v2.sql in its first life, and that must carry on from it in a second."""

import asyncio
import json
import re
import time
from contextlib import suppress
from itertools import takewhile
from unittest import mock

from pydantic import BaseModel

from actors import Refusal
from registry import Key
from runtime import (
    Context,
    DurableActor,
    Limits,
    Middleware,
    Role,
    Runtime,
    Schedule,
    Team,
    ToolContext,
    ask_user,
    tool,
)
from runtime.coordination import format_specialist_message, generate_unified_response
from runtime.testing import ScriptedModel, fault, hang, tool_call
from tests.support.agents import results_in
from tests.support.media import image

BEGINNING = 1_767_268_800  # 2026-01-01, at noon UTC


def clock_at(moment):
    """Moves the wall clock, so that the same things are due whatever today's date is."""
    ahead = moment - time.time()
    return mock.patch("time.time", lambda real=time.time: real() + ahead)


# Tools and steps. What a task or an argument says decides where the first life stops.


async def pay(what: str, ctx: ToolContext) -> str:
    ctx.deps.effects.append(what)
    if "hangs" in what:
        await ctx.deps.hold(what)
    return f"{what} paid in {ctx.deps.life}"


async def decline(what: str, ctx: ToolContext) -> str:
    ctx.deps.effects.append(what)
    if ctx.deps.life == "first":
        raise ValueError("declined")
    return "accepted"


@tool(idempotent=True)
async def quote(ctx: ToolContext) -> str:
    return f"quoted in {ctx.deps.life}"


async def ledger():
    return "row " * 150


async def photo():
    return image("photo")


async def gossip():
    return "unspeakable"


async def transfer(ctx: Context) -> str:
    return f"{await ctx.step(pay, 'transfer')}, {await ctx.receive('bank')}"


refund = tool(pay, name="refund", approval=True)

# Workflows


async def order(task: str, ctx: Context) -> str:
    said = [await ctx.step(quote), await ctx.step(pay, "order"), await ctx.ask("writer", "job-receipt")]
    try:
        await ctx.step(decline, "card")
    except ValueError as error:
        said.append(str(error))
    with suppress(TimeoutError):
        await ctx.receive("nobody", prompt="Anybody?", timeout=0.01)
    await asyncio.sleep(0.01)
    began = await ctx.now()
    await ctx.send("question", {"total": 7}, topic="early")
    await ctx.sleep("1h")
    return " | ".join([*said, f"{began:%F %H}", await ctx.step(pay, "shipping")])


async def question(task: str, ctx: Context) -> str:
    answer = await ctx.receive("manager", prompt="Go ahead?", timeout="2d")
    return f"{answer} {await ctx.receive('early')} {await ctx.receive('hook')}"


async def payment(task: str, ctx: Context) -> str:
    return await ctx.step(refund if "asks" in task else pay, task)


async def charge(task: str, ctx: Context) -> str:
    return await ctx.step(tool(decline, approval=True), "charge")


async def changing(task: str, ctx: Context) -> str:
    """Its code changes when the first life adds its task to `changed`."""
    paid = await ctx.step(pay, f"{task} in euros" if task in ctx.deps.changed else task)
    return f"{paid}, {await ctx.receive('go')}"


async def booking(task: str, ctx: Context) -> None:
    try:
        await ctx.step(pay, "booking")
        await ctx.receive("never")
    finally:
        await ctx.step(pay, "unbooking")
        await ctx.step(tool(pay, name="notify", idempotent=True), "notice-hangs")


# Foreign agents


async def complete(ctx, messages):
    tools = [{"type": "function", "function": {"name": "pay", "parameters": {"type": "object"}}}]
    answer = await ctx.openai_client().chat.completions.create(model="m", messages=messages, tools=tools)
    messages.append(answer.choices[0].message.model_dump(exclude_none=True))
    return answer.choices[0].message


async def foreign(task: str, ctx: ToolContext) -> str:
    messages = [{"role": "user", "content": task}]
    while (reply := await complete(ctx, messages)).tool_calls:
        for call in reply.tool_calls:
            result = await pay(json.loads(call.function.arguments)["what"], ctx)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.content


async def reordering(task: str, ctx: ToolContext) -> str:
    """It begins a second conversation in a tool of the first, crashes, and then has that one alone."""
    if task not in ctx.deps.changed:
        await complete(ctx, [{"role": "user", "content": "job-outer"}])
    inner = await complete(ctx, [{"role": "user", "content": "job-inner"}])
    if task not in ctx.deps.changed:
        ctx.deps.changed.add(task)
        raise RuntimeError("a bug")
    return inner.content


# Durable actors


class Items(BaseModel):
    items: list[str] = []


class SoldOut(Refusal):
    pass


class Cart(DurableActor[Items]):
    async def add(self, item: str) -> int:
        if item == "caviar":
            raise SoldOut(item)
        self.state.items.append(item)
        return len(self.state.items)

    async def add_later(self, item: str) -> None:
        self.send_after("1h", Cart.add, item, name="later")

    async def give(self, session: str, item: str) -> None:
        self.cast(Key(session, "cart", 0), Cart.add, item)

    async def buy(self) -> None:
        self.state.items.append(await self.ctx.step(pay, "cart"))
        self.state.items.append(await self.ctx.ask("writer", "job-thanks-stalls"))

    async def review(self) -> None:
        self.state.items.append(await self.ctx.ask("writer", "job-review"))

    async def listed(self) -> list[str]:
        return self.state.items


# The model


def report(title, against=None):
    conflicts = [{"domain": against, "description": "Not yet", "severity": "high"}] if against else []
    advice = [{"title": title, "priority": 5}]
    return {"analysis": "Looked.", "recommendations": advice, "conflicts_with_other_domains": conflicts}


def subagents(*tasks):
    return tool_call("parallel_tasks", tasks=[{"description": task, "subagent_type": role} for role, task in tasks])


ROUNDS = {  # of tool calls, before a task's answer
    "job-keep": [
        [
            tool_call("write_file", path="given.txt", content="unread"),
            tool_call("read_file", path="given.txt"),
            tool_call("append_file", path="log.txt", content="once"),
            tool_call("remember", note="a note"),
            tool_call("ledger"),
            tool_call("photo"),
        ]
    ],
    "job-note": [tool_call("remember", note="a shared note")],
    "job-gossip": [tool_call("gossip")],
    "job-lead": [
        [tool_call("write_todos", todos=["delegate"]), subagents(("expert", "job-wordy"), ("nobody", "job-lost"))],
        subagents(("deputy", "job-deputy"), ("writer", "job-sub-stalls")),
    ],
    "job-deputy": [subagents(("expert", "job-wordy"))],
    "job-coach-stalls": [
        tool_call("format_specialist_message", specialist_name="critic", **report("Rest")),
        tool_call("format_specialist_message", specialist_name="critic", **report("Sleep")),
        tool_call("generate_unified_response"),
    ],
    "job-tool-hangs": [tool_call("pay", what="tool-hangs")],
    "job-asks": [tool_call("refund", what="asked")],
    "job-amended": [tool_call("refund", what="too much")],
    "job-transfer": [tool_call("transfer")],
    "job-user": [tool_call("ask_user", question="Which size?")],
    "job-fails-stalls": [tool_call("pay", what="before failing")],
    "job-original": [tool_call("pay", what="original")],
    "job-foreign": [tool_call("pay", what="foreign"), tool_call("pay", what="foreign-hangs")],
    "job-outer": [tool_call("pay", what="outer")],
}
PLAN = {
    "steps": [
        {"id": 1, "role": "writer", "task": "job-step"},
        {"id": 2, "role": "critic", "task": "job-step-stalls", "needs": [1]},
    ]
}


class Passing(Middleware):
    async def model(self, ctx, request, next):
        return await next(request)


class Shop:
    """Each answer and effect says in which `life` it came about. A task that "stalls" gets no answer in the first."""

    def __init__(self, folder, life):
        self.life = life
        self.calls, self.effects, self.held = [], [], set()
        self.changed = set() if life == "first" else {"reconciled"}  # the other change is rolled back
        self.model = ScriptedModel(self.respond)
        self.go_on = asyncio.Event()
        bodies = (order, question, payment, charge, changing, booking, foreign, reordering)
        roles = {body.__name__: Role(body=body) for body in bodies} | {
            "clerk": Role(tools=[pay, refund, gossip, transfer, ask_user], memory=True),
            "keeper": Role(
                prompt=lambda ctx: f"Serve {ctx.data.get('customer')} in {self.life}.",
                tools=[ledger, photo],
                files=True,
                memory="session",
                middleware=[Passing()],
            ),
            "lead": Role(can_delegate=True, delegates=["expert", "deputy", "writer"], tools=[]),
            "deputy": Role(can_delegate=True, delegates=["expert"], cacheable=True),
            "expert": Role(cacheable=True),
            "coach": Role(tools=[format_specialist_message, generate_unified_response]),
            "boss": Role(level=20),
        }
        self.rt = Runtime(
            state_dir=folder,
            model=self.model,
            roles=roles,
            teams={"panel": Team(roles=["analyzer", "critic"], policy="resolve", rounds=2, deadline="2d")},
            actors={"cart": Cart},
            schedules={"hourly": Schedule(cron="30 * * * *", role="writer", task="job-hourly-stalls", overlap="queue")},
            limits=Limits(summary_words=20, tool_output_chars=400, tokens_per_day=10**6, session_idle=0.2),
            deps=self,
        )

    async def hold(self, name):
        if self.life == "first":
            self.held.add(name)
            await asyncio.Event().wait()

    async def respond(self, request):
        if any("unspeakable" in each.text for each in request.messages):
            return fault("content_filter")
        if request.system.startswith("Summarise"):
            return "in short"
        said = " ".join(each.text for each in request.messages if each.role == "user")
        task, results = re.findall(r"job-[a-z-]+", said)[-1], results_in(request)
        turn = list(takewhile(lambda each: task not in each.text or each.role != "user", reversed(request.messages)))
        rounds = sum(bool(each.tool_calls) for each in turn)
        self.calls.append(task)
        if rounds < len(ROUNDS.get(task, ())):
            return ROUNDS[task][rounds]
        if reply := self.special_reply(task, request):
            return reply
        if task == "job-host":
            await self.go_on.wait()
        if self.life == "first" and ("stalls" in task or "Another go." in said):
            self.held.add(task)
            return hang()
        return f"{task.removeprefix('job-')} answered in {self.life} ({' | '.join(results)})"

    def special_reply(self, task, request):
        first_time = self.life == "first" and self.calls.count(task) == 1
        if task == "job-overflow" and first_time:
            return fault("context_overflow")
        if task == "job-empty" and first_time:
            return " "
        if task == "job-fails-stalls" and self.life == "first" and self.calls.count(task) == 2:
            return fault("bad_request")
        if task == "job-plan" and first_time:
            return PLAN
        if task == "job-panel":
            if self.life == "first" and self.calls.count(task) > 3:
                self.held.add(task)
                return hang()
            return report("Wait", against="analyzer") if "specialist critic" in request.system else report("Ship")
        return {"job-wordy": "word " * 30, "job-boss": "No. [[SUPPRESS:@critic:out of turn]]"}.get(task)
