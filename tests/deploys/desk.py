"""An application in two versions, with a run of every kind left unfinished by the first."""

import asyncio
from collections import Counter

from pydantic import BaseModel

from registry import Key
from runtime import Context, DurableActor, Limits, Middleware, ProviderSettings, Role, Runtime, Team, tool
from runtime.config import Config
from runtime.testing import ScriptedModel, hang, tool_call

effects = Counter()
CART = Key("alice", "cart", 0)


async def charge(amount: int) -> str:
    effects["charge"] += 1
    return "charged"


async def bill(amount: int) -> str:
    effects["bill"] += 1
    return "billed"


@tool(idempotent=True)
async def look() -> str:
    effects["look"] += 1
    return "seen"


@tool(approval=True)
async def mail(to: str) -> str:
    effects["mail"] += 1
    return "sent"


@tool(approval=True, name="mail")
async def mail_with_subject(to: str, subject: str) -> str:
    return "sent"


async def plain(task: str) -> str:
    effects["body"] += 1
    await asyncio.Event().wait()


class Audit(Middleware):
    async def tool(self, ctx, call, next):
        effects["middleware"] += 1
        return await next(call)


def flow_of(change):
    async def flow(task: str, ctx: Context) -> str:
        if change == "new look":
            await ctx.step(look)
        await ctx.step(bill if change == "renamed" else charge, 11 if change == "argument" else 10)
        if change == "raises":
            raise KeyError("oops")
        return await ctx.receive("go", prompt="Go on?")

    return flow


def refund_of(change):
    async def refund(ctx: Context) -> str:
        """Refunds."""
        await ctx.step(bill if change == "tool step" else charge, 5)
        if change == "tool raises":
            raise KeyError("oops")
        return await ctx.receive("ok", prompt="Refund?")

    return refund


class Items(BaseModel):
    items: list[str] = []


class Counts(BaseModel):
    counts: dict[str, int] = {}


def cart_of(change):
    class Cart(DurableActor[Counts if change == "state" else Items]):
        async def add(self, item: str) -> None:
            self.state.items.append(item)

        async def pay(self) -> None:
            await self.ctx.step(bill if change == "handler step" else charge, 7)
            await self.ctx.receive("paid", prompt="Paid?")

        async def clear(self) -> None:
            self.state.items.clear()

    if change == "handler gone":
        del Cart.clear
    return Cart


def respond(request):
    effects["model"] += 1
    offered = {each.name for each in request.tools}
    if any(message.role == "tool" for message in request.messages):
        return hang()
    if "mail" in offered:
        return tool_call("mail", to="bob")
    return tool_call("refund") if "refund" in offered else hang()


def runtime(place, change=None, **options):
    mails = {"tool gone": [], "tool arguments": [mail_with_subject]}.get(change, [mail])
    roles = {
        "flow": Role(body=flow_of(change)),
        "mailer": Role(prompt="Mail.", tools=mails),
        "refunder": Role(prompt="Refund.", tools=[refund_of(change)]),
        "member": Role(prompt="Think.", model="other/m"),
        "plain": Role(body=plain),
        "later": Role(prompt="Wait your turn."),
    }
    teams = {"pair": Team(roles=["member", "flow"])}
    if change in ("member", "later"):
        del roles[change]
        teams = {"pair": Team(roles=["flow"])}
    model = ScriptedModel(respond)
    keyless = ProviderSettings(api="openai-chat", base_url="http://127.0.0.1:9/v1", api_key_env="NO_SUCH_KEY")
    return Runtime(
        Config(runtime={"drain": 0}, journal=place.settings()),
        state_dir=place.folder,
        model=model,
        providers={"other": keyless if change == "key" else ProviderSettings(wire=model)},
        roles=roles,
        teams=teams,
        actors={} if change == "class gone" else {"cart": cart_of(change)},
        middleware=[Audit()],
        limits=Limits(time_per_run=0.001) if change == "time" else None,
        **options,
    )


async def fill(rt):
    """Returns the ids."""
    for role in ("flow", "mailer", "refunder", "plain"):
        await rt.submit("go", role=role, id=role, session=role)
    await rt.submit("go", team="pair", id="team")
    await rt.submit("go", plan=True, id="plan")
    await rt.submit("go", role="later", id="queued", session="flow", on_busy="queue")
    cls = rt._tree.application.durable["cart"]
    await rt.actor(CART, cls).call(cls.add, "tea")
    await rt.actor(CART, cls).cast(cls.pay)
    await rt.actor(CART, cls).cast(cls.clear)
