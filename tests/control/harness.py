"""A real runtime with its socket and its HTTP port, and a model whose conduct the task chooses."""

import asyncio
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from actors import Actor
from runtime import Runtime
from runtime.agents import Role
from runtime.config import Config, HttpSettings
from runtime.control import Client
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, fault, hang, tool_call
from runtime.tools import tool
from tests.support.deployments import deployed
from tests.support.waiting import until


async def wait_for_ever() -> str:
    """Never returns."""
    await asyncio.Event().wait()
    return "unreachable"


@tool(approval=True)
async def send_mail() -> str:
    """Needs approval."""
    return "mail sent"


def respond(request):
    task, last = request.messages[0].text, request.messages[-1]
    offered = {schema.name for schema in request.tools}
    if results := [message.text for message in request.messages if message.role == "tool"]:
        return f"the tool said: {results[-1]}"
    if "task" in offered and task.startswith("delegate"):
        return tool_call("task", description="use a tool", subagent_type="hanger")
    for name in offered & {"wait_for_ever", "send_mail"}:
        return tool_call(name)
    if task.startswith("hang"):
        return hang(after="thinking ")
    if task.startswith("fail"):
        return fault("bad_request", after="half an ans")
    return f"answer to {last.text}"


ROLES = {
    "hanger": Role(prompt="Use the tool.", tools=[wait_for_ever]),
    "mailer": Role(prompt="Use the tool.", tools=[f"{__name__}:send_mail"]),
    "boss": Role(prompt="Delegate.", can_delegate=True),
}


class Blocker(Actor):
    async def block(self, entered: threading.Event, release: threading.Event) -> None:
        entered.set()
        release.wait(60)  # the line that blocks


@dataclass
class Live:
    rt: Runtime
    model: ScriptedModel
    state_dir: Path
    client: Client
    url: str
    token: str
    http: aiohttp.ClientSession

    async def perform(self, operation):
        return await self.client.perform(operation)

    async def actor(self, key, **expected):
        """The dump's row for `key`, once it has the expected fields."""

        async def look():
            rows = (await self.perform(ops.Dump()))["actors"]
            return next((row for row in rows if row["key"] == key and expected.items() <= row.items()), None)

        return await until(look)

    async def hanging(self, key, **expected):
        """As `actor`, once it is inside `wait_for_ever`. Its status is "tool" before the call begins."""

        async def is_inside():
            return any("wait_for_ever" in frame for frame in (await self.perform(ops.Why(key)))["stack"])

        row = await self.actor(key, status="tool", **expected)
        await until(is_inside)
        return row


@asynccontextmanager
async def serving(state_dir, *, script=respond, http=None, roles=None, lease=15, **options):
    model = ScriptedModel(script)
    config = Config(
        runtime={"drain": 0}, journal={"lease": lease}, http=HttpSettings(enabled=True, port=0, **(http or {}))
    )
    async with (
        deployed(config, state_dir=state_dir, model=model, roles=ROLES | (roles or {}), **options) as rt,
        Client(state_dir) as client,
    ):
        url = (await client.perform(ops.Health()))["url"]
        stored = state_dir / "http-token"
        token = stored.read_text().strip() if stored.exists() else ""
        async with aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {token}"}) as session:
            yield Live(rt, model, state_dir, client, url, token, session)
