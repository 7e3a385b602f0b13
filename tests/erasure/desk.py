"""A support desk that leaves a customer's words in every place that it can."""

import subprocess

from pydantic import BaseModel

from actors import Refusal
from registry import Key
from runtime import Attachment, Context, DurableActor, Limits, Member, Role, Team, ask_user, tool
from runtime.testing import ScriptedModel, hang, tool_call
from tests.support.agents import task_of, waiting


def found_in(folder, marker):
    """The files that hold it. Read by another process, since closing a file drops this one's locks on it."""
    search = subprocess.run(
        ["grep", "-rlaF", "-D", "skip", "--", marker, str(folder)], capture_output=True, check=False
    )
    assert search.returncode in (0, 1), search.stderr
    return search.stdout.decode().split()


def pdf(text):
    return Attachment(b"%PDF-1.4\n" + text.encode(), "application/pdf", f"{text}.pdf")


@tool
def fetch(about: str) -> str:
    """Gives more than fits in a history."""
    return f"{about} " * 5000


@tool(approval=True)
def refund(about: str) -> str:
    return "refunded"


def respond(request):
    """A task is a verb and what it is about."""
    verb, _, about = task_of(request).splitlines()[-1].partition(" ")
    if request.messages[-1].role == "tool":
        return f"did {verb} {about}"
    calls = {
        "fetch": tool_call("fetch", about=about),
        "refund": tool_call("refund", about=about),
        "write": tool_call("write_file", path=f"{about}.txt", content=about),
        "remember": tool_call("remember", note=about),
        "ask": tool_call("ask_user", question=f"which {about}?"),
        "hang": hang(),
    }
    return calls.get(verb, f"re: {task_of(request)}")


async def notify(task: str, ctx: Context) -> str:
    await ctx.send(task, "hello", topic="news")
    return "sent"


async def listen(task: str, ctx: Context) -> str:
    return await ctx.receive("never", prompt="For the manager: may I?")


class Items(BaseModel):
    items: list[str] = []


class Cart(DurableActor[Items]):
    async def add(self, item: str) -> list[str]:
        self.state.items.append(item)
        self.send_after(3600, Cart.add, f"{item} again")
        return self.state.items

    async def refuse(self, why: str) -> None:
        raise Refusal(why)

    async def crash(self, why: str) -> None:
        raise ValueError(why)

    async def tell(self, session: str) -> None:
        self.cast(Key(session, "cart", 0), Cart.add, "a gift")

    async def look(self) -> list[str]:
        return self.state.items

    async def wait(self) -> None:
        await self.ctx.receive("never")


def desk(**limits):
    """The arguments of a Runtime."""
    return {
        "model": ScriptedModel(respond),
        "roles": {
            "clerk": Role(tools=[fetch, refund, ask_user], files=True, memory="session"),
            "notify": Role(body=notify),
            "listen": Role(body=listen),
        },
        "teams": {"pair": Team(roles=[Member(role="clerk"), Member(role="clerk")], policy="all")},
        "actors": {"cart": Cart},
        "limits": Limits(**limits),
    }


async def fill(rt, session, secret):
    """Returns the runs that are left unfinished."""
    for verb in ("say", "fetch", "write", "remember"):
        result = await rt.run(f"{verb} {secret}", role="clerk", session=session, id=f"{secret}-{verb}")
        assert result.status == "completed"
    await rt.run(
        f"say {secret}",
        team="pair",
        session=session,
        files={"given.txt": secret},
        attachments=[pdf(secret)],
        data={"who": secret},
        instructions=secret,
    )
    await rt.suppress(session, "critic", secret, turns=100)
    tasks = [await rt.submit(f"{verb} {secret}", role="clerk", session=session) for verb in ("refund", "ask", "hang")]
    await waiting(tasks[0])
    await waiting(tasks[1])
    await tasks[0].send(secret, id=secret, attachments=[pdf(f"later-{secret}")])
    for on_busy in ("queue", "steer"):
        tasks.append(await rt.submit(f"say {secret}", role="clerk", session=session, on_busy=on_busy))
    return tasks
