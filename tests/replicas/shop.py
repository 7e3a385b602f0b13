"""An application for replicas. `ctx.deps` is the name of the one that runs the code."""

import asyncio

from pydantic import BaseModel

from runtime import Context, DurableActor, Role, ToolContext, tool
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import Gate, task_of


class Shop:
    """What the replicas' code did, in order."""

    def __init__(self):
        self.effects = []
        self.gate = Gate()
        self.requests = []

    def options(self, name, without=()):
        @tool(approval=True)
        async def refund(amount: int, ctx: ToolContext) -> str:
            self.effects.append((ctx.deps, amount))
            return f"refunded {amount}"

        async def slow(ctx: ToolContext) -> str:
            self.effects.append((ctx.deps, "slow"))
            await self.gate()
            return "slow done"

        async def pay(what: str) -> str:
            self.effects.append((name, what))
            return what

        async def collect(task: str, ctx: Context) -> str:
            got = [await ctx.receive("item") for _ in range(int(task))]
            return await ctx.step(pay, ",".join(map(str, got)))

        async def nap(task: str, ctx: Context) -> str:
            await ctx.step(pay, "before")
            await ctx.sleep(float(task))
            return await ctx.step(pay, "after")

        def respond(request):
            self.requests.append((name, request))
            task, results = task_of(request), [each.text for each in request.messages if each.role == "tool"]
            if task == "refund twice":
                return tool_call("refund", amount=len(results) + 1) if len(results) < 2 else "both refunded"
            if task.startswith("slow") and request.messages[-1].role != "tool":
                return tool_call("slow")
            return f"{name}: {task}"

        roles = {
            "clerk": Role(tools=[refund, slow]),
            "extra": Role(prompt="New in this version."),
            "collect": Role(body=collect),
            "nap": Role(body=nap),
        }
        return {
            "model": ScriptedModel(respond),
            "deps": name,
            "roles": {role: each for role, each in roles.items() if role not in without},
            "actors": {} if "cart" in without else {"cart": Cart},
        }


class Items(BaseModel):
    items: list[str] = []


class Cart(DurableActor[Items]):
    async def add(self, item: str) -> list[str]:
        self.state.items.append(item)
        return self.state.items

    async def add_slowly(self, item: str, seconds: float) -> str:
        await self.ctx.sleep(seconds)
        self.state.items.append(item)
        return self.ctx.deps

    async def add_later(self, item: str, seconds: float) -> None:
        self.send_after(seconds, Cart.add, item)

    async def where(self) -> str:
        return self.ctx.deps


async def start(fleet, shop, *names, **options):
    return [await fleet.start(**shop.options(name), **options) for name in names]


def now():
    return asyncio.get_running_loop().time()
