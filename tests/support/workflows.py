"""Workflows for an operator to meet. A task names a folder, where steps leave their effects, or is what it says."""

import asyncio
import json
from pathlib import Path

from pydantic import BaseModel

from registry import Key
from runtime import Context


async def pay(folder: str, amount: int) -> int:
    """Stays in the step, after its effect, while the file `hold` exists."""
    with Path(folder, "paid").open("a") as file:
        file.write(f"{amount}\n")
    while Path(folder, "hold").exists():
        await asyncio.sleep(0.02)
    return amount


def paid(folder):
    file = Path(folder, "paid")
    return [int(line) for line in file.read_text().split()] if file.exists() else []


async def payer(folder: str, ctx: Context) -> str:
    return f"paid {await ctx.step(pay, folder, 7)}"


async def changing(folder: str, ctx: Context) -> str:
    """Its call changes once the file `changed` exists, as it might with a new release."""
    amount = await ctx.step(pay, folder, 8 if Path(folder, "changed").exists() else 7)
    await ctx.receive("go")
    return f"paid {amount}"


async def asker(prompt: str, ctx: Context) -> str:
    return json.dumps(await ctx.receive("manager", prompt=prompt))


async def plain_asker(prompt: str, ctx: Context) -> str:
    return json.dumps(await ctx.receive(prompt=prompt))


async def two_questions(task: str, ctx: Context) -> str:
    return json.dumps(await asyncio.gather(*(ctx.receive("manager", prompt=f"Pay {who}?") for who in ("Ann", "Bo"))))


async def collector(count: str, ctx: Context) -> str:
    return json.dumps([await ctx.receive("in") for _ in range(int(count))])


async def sleeper(seconds: str, ctx: Context) -> str:
    await ctx.sleep(float(seconds))
    return "awake"


async def boss(prompt: str, ctx: Context) -> str:
    return await ctx.ask("asker", prompt)


async def partner(other: str, ctx: Context) -> str:
    """Once it is told to, it sends to another run, or to a key, which does the same."""

    class Numbered(BaseModel):  # which cannot be pickled
        n: int

    await ctx.receive("go")
    for number in range(3):
        await ctx.send(Key.parse(other) if "/" in other else other, Numbered(n=number), topic="in")
    return json.dumps([(await ctx.receive("in"))["n"] for _ in range(3)])


async def refund(task: str, ctx: Context) -> str:
    folder, amount, ledger = json.loads(task)
    opinion = await ctx.ask("critic", f"Judge {amount}")
    await ctx.send(ledger, await ctx.step(pay, folder, amount), topic="in")
    if not await ctx.receive("manager", prompt=f"Keep {amount}?"):
        return "refused"
    await ctx.sleep(6)
    await ctx.send(ledger, -amount, topic="in")
    return opinion


BODIES = (payer, changing, asker, plain_asker, two_questions, collector, sleeper, boss, partner, refund)


def roles():
    from runtime import Role

    return {body.__name__: Role(body=f"{__name__}:{body.__name__}") for body in BODIES}


def install(project):
    """Copies this module into a project, and returns its roles as TOML."""
    project.write("flows.py", Path(__file__).read_text())
    return "\n".join(f'[roles.{body.__name__}]\nbody = "flows:{body.__name__}"' for body in BODIES)
