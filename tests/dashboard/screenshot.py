"""Draws the dashboard of a scripted incident: `python -m tests.dashboard.screenshot FOLDER`."""

import asyncio
import random
import sys
import tempfile
from pathlib import Path

from actors import Actor
from registry import Key
from runtime import tool
from runtime.agents import Role
from runtime.providers import ProviderSettings
from runtime.testing import ScriptedModel, tool_call
from supervisors import ChildSpec
from tests.dashboard.harness import chromium, serving

INCIDENT = "Find out why checkout got slow last night, and put it right"
EARLIER = ("Check the backups", "Triage new issues", "Summarise the tickets", "Draft the release notes")
FINDINGS = (
    "The slow requests all pass through one query on order_items. Release 4.18 changed its filter from order_id to a "
    "join on customer_id, which has no index, so each checkout now scans about 2.1 million rows. That fits the graph: "
    "p95 rose from 180 ms to 2.4 s at 23:10, four minutes after the deploy, and database CPU rose with it. "
)


def delegate(*tasks):
    return tool_call("parallel_tasks", tasks=[{"subagent_type": role, "description": task} for role, task in tasks])


FIRST_REPLIES = {
    INCIDENT: delegate(("researcher", "Trace the slow requests"), ("deployer", "Roll back if a release is at fault")),
    "Trace the slow requests": delegate(("analyzer", "Explain the slow query"), ("logs", "Search the gateway's logs")),
    "Explain the slow query": delegate(("critic", "Check the plan against the schema"), ("writer", "Write it up")),
    "Check the plan against the schema": "The plan matches the schema: order_items has no index on customer_id.",
    "Search the gateway's logs": tool_call("search_logs", query="checkout"),
    "Roll back if a release is at fault": tool_call("roll_back", service="checkout", to="4.17.2"),
    "Write it up": FINDINGS * 2,
}


class Unhurried(ScriptedModel):
    """The long reply comes a word at a time."""

    async def send(self, model, request, listener):
        class Paced:
            async def text(self, word):
                await asyncio.sleep(0.42 if request.messages[0].text == "Write it up" else 0.15)
                await listener.text(word)

        return await super().send(model, request, Paced())


class Inbox(Actor):
    async def take(self):
        await asyncio.sleep(0.2)


async def search_logs(query: str) -> str:
    await asyncio.Event().wait()


@tool(approval=True)
async def roll_back(service: str, to: str) -> str:
    return "done"


def provider(**limits):
    wire = Unhurried(lambda request: FIRST_REPLIES.get(request.messages[0].text, "Nothing here needs a person."))
    prices = {name: {"input_price": 3, "output_price": 15} for name in ("large", "small")}
    return ProviderSettings(wire=wire, models=prices, **limits)


async def background_work(rt):
    inbox = await rt.start_child(ChildSpec(Inbox, Key("support", "inbox", 0)))
    chance = random.Random(4)
    while True:
        for _ in range(chance.choice([0, 0, 2, 4, 16])):
            inbox.cast_nowait(Inbox.take)
        await asyncio.sleep(1)
        for _ in range(chance.choice([0, 1, 2, 5])):
            asyncio.ensure_future(rt.complete("Triage", model="main/small")).add_done_callback(_ignore)


def _ignore(call):
    call.cancelled() or call.exception()


async def main(folder):
    roles = {
        "researcher": Role(can_delegate=True),
        "analyzer": Role(can_delegate=True),
        "logs": Role(tools=[search_logs]),
        "deployer": Role(tools=[roll_back]),
    }
    options = {"providers": {"main": provider(max_concurrent=4)}, "model": "main/large", "roles": roles}
    with tempfile.TemporaryDirectory() as state:
        async with serving(Path(state), **options) as site, chromium() as browser:
            rt = site.rt
            for task in EARLIER:
                await rt.run(task, role="writer", session="reports")
            page = await browser.new_page(viewport={"width": 1440, "height": 860}, device_scale_factor=1.5)
            await page.goto(f"{site.url}/#token={site.token}")
            await page.wait_for_selector(".row")
            async with page.expect_response(
                lambda answer: "r-7c41e09b" in (answer.request.post_data or "") and answer.ok
            ):
                await page.goto(f"{site.url}/#run=r-7c41e09b")
            await rt.submit(INCIDENT, role="coordinator", session="incident-214", id="r-7c41e09b")
            work = asyncio.create_task(background_work(rt))
            await asyncio.sleep(16)
            await rt.suppress("reports", "writer", "new tone guide")
            await asyncio.sleep(8)
            for scheme in ("dark", "light"):
                await page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
                await page.screenshot(path=folder / f"{scheme}.png")
            await page.hover(".node:has-text('analyzer')")
            await page.screenshot(path=folder / "hover.png")
            await page.click(".row:has-text('coordinator/0') >> nth=0")
            await page.wait_for_selector(".cause")
            await page.screenshot(path=folder / "why.png")
            work.cancel()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
