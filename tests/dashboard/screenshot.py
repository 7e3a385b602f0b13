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
from runtime.providers import Fault, ProviderSettings
from runtime.testing import ScriptedModel, tool_call
from supervisors import ChildSpec
from tests.dashboard.harness import chromium, serving

INCIDENT = "Find out why checkout got slow last night, and put it right"
BILLING = "Charge Ann, Bo and Cy for December"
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
BILLING_REPLIES = (
    ["I will start with Ann.", tool_call("charge", customer="Ann", cents=4900)],
    tool_call("charge", customer="Bo", cents=12900),
    Fault("bad_request", "402 Payment Required: the account is out of credit"),
)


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


async def charge(customer: str, cents: int) -> str:
    return f"charged {customer}, receipt {cents * 7}"


def reply(request):
    task = request.messages[0].text
    if task == BILLING:
        return BILLING_REPLIES[len(request.messages) // 2]
    return FIRST_REPLIES.get(task, "Nothing here needs a person.")


def provider(**limits):
    wire = Unhurried(reply)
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


async def in_both_themes(page, name, **options):
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
        await page.screenshot(path=f"{name}-{scheme}.png", **options)


async def main(folder):
    roles = {
        "researcher": Role(can_delegate=True),
        "analyzer": Role(can_delegate=True),
        "logs": Role(tools=[search_logs]),
        "deployer": Role(tools=[roll_back]),
        "clerk": Role(prompt="You charge each customer once.", tools=[charge]),
    }
    options = {"providers": {"main": provider(max_concurrent=4)}, "model": "main/large", "roles": roles}
    with tempfile.TemporaryDirectory() as state:
        async with serving(Path(state), **options) as site, chromium() as browser:
            rt = site.rt
            for task in EARLIER:
                await rt.run(task, role="writer", session="reports")
            await rt.run(BILLING, role="clerk", session="billing", account="acme", id="r-52d0a6f3")
            page = await browser.new_page(viewport={"width": 1600, "height": 1000}, device_scale_factor=1.35)
            await page.goto(f"{site.url}/#token={site.token}")
            await page.wait_for_selector(".row")
            await rt.submit(INCIDENT, role="coordinator", session="incident-214", id="r-7c41e09b")
            await page.goto(f"{site.url}/#run=r-7c41e09b")
            work = asyncio.create_task(background_work(rt))
            await asyncio.sleep(16)
            await rt.suppress("reports", "writer", "new tone guide")
            await asyncio.sleep(8)
            await in_both_themes(page, folder / "live")
            await page.hover(".node:has-text('analyzer')")
            await page.screenshot(path=folder / "hover.png")
            await page.click(".row:has-text('coordinator/0') >> nth=0")
            await page.wait_for_selector(".cause")
            await page.screenshot(path=folder / "why.png")
            await page.keyboard.press("Escape")
            await page.goto(f"{site.url}/#run=r-52d0a6f3")
            await page.wait_for_selector(".result")
            await in_both_themes(page, folder / "failed")
            await page.click(".step button:text('Request') >> nth=-1")
            await page.wait_for_selector(".request")
            await in_both_themes(page, folder / "request")
            await page.keyboard.press("Escape")
            await page.set_viewport_size({"width": 390, "height": 800})
            await in_both_themes(page, folder / "phone", full_page=True)
            work.cancel()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
