"""Kill, restart, suppress and cancel reach the agent that was on show, and say what follows."""

import asyncio
import threading

import pytest
from playwright.async_api import expect

from runtime import Role, tool
from runtime.testing import ScriptedModel, tool_call
from tests.dashboard.harness import button

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]


def row(page, key="s/clerk/0"):
    return page.locator(f".row[data-key='{key}']")


async def lookup() -> str:
    await asyncio.Event().wait()


async def start(visit, function, **options):
    def respond(request):
        return "Done" if request.messages[-1].role == "tool" else tool_call(function.__name__)

    site = await visit(model=ScriptedModel(respond), roles={"clerk": Role(tools=[tool(function, **options)])})
    return site, await site.rt.submit("Work", role="clerk", session="s", id="job")


async def open_dialog(page, verb, doing="tool lookup"):
    await expect(row(page)).to_contain_text(doing)
    await row(page).click()
    await button(page.locator("#inspector"), verb).click()
    return page.locator("#confirm-dialog")


async def test_a_dialog_that_outlasts_its_agent_leaves_the_next_one_alone(page, visit):
    site, run = await start(visit, lookup)
    await expect(row(page)).to_contain_text("tool lookup")
    await row(page).click()
    for verb in ("Kill", "Restart", "Suppress"):
        await button(page.locator("#inspector"), verb).click()
        await run.cancel()
        run = await site.rt.submit("More", role="clerk", session="s", id=f"after-{verb}")
        await expect(page.locator("#inspector")).to_contain_text("Show the one")

        async with page.expect_response(f"**/api/{verb.lower()}") as refused:
            await button(page.locator("dialog"), verb).click()

        assert not (await refused.value).ok
        await expect(page.locator("#toast")).to_contain_text("That agent has ended")
        await button(page, "Show the one that has its key now").click()
        await expect(page.locator("#inspector .facts")).to_contain_text("Statustool")
        await expect(page.locator("#inspector .facts")).to_contain_text(f"Restarts0Run{run.id}")


async def test_an_agent_suppressed_in_a_long_call_is_marked_so_and_goes_on_if_released_in_time(page, visit):
    returns = asyncio.Event()

    async def lookup() -> None:
        await returns.wait()

    await page.route("**/api/dump", lambda route: route.continue_(post_data={"stuck_after": 0}))
    _, run = await start(visit, lookup)
    dialog = await open_dialog(page, "Suppress")
    await expect(dialog).to_contain_text("Release before then lets it carry on")
    await button(dialog, "Suppress").click()

    await expect(row(page).locator(".status")).to_have_text("suppressed")
    await expect(page.locator(".node .status")).to_have_text("suppressed")
    await button(page.locator("#inspector"), "Release").click()
    await expect(page.locator("#toast")).to_contain_text("released")
    returns.set()
    assert (await run.result()).output == "Done"


async def test_an_agent_suppressed_while_it_waits_for_approval_keeps_a_row_that_says_so(page, visit):
    _, run = await start(visit, lookup, approval=True)
    dialog = await open_dialog(page, "Suppress", doing="approval")
    await expect(dialog).to_contain_text("its task ends now, as suppressed, and what it asks is withdrawn")
    await expect(dialog).to_contain_text("Release will not resume that task")
    await button(dialog, "Suppress").click()

    assert (await run.result()).status == "suppressed"
    await expect(row(page)).to_have_text("clerk/0by operator: paused by an operatorsuppressed")
    await expect(page.locator("#inspector")).to_contain_text("resumes none that has ended")
    await button(page.locator("#inspector"), "Release").click()
    await expect(row(page)).to_have_count(0)


async def test_a_cancelled_run_says_that_its_tools_thread_is_still_at_work(page, visit):
    began, release = threading.Event(), threading.Event()

    def write() -> None:
        began.set()
        release.wait(120)

    await start(visit, write)
    await asyncio.to_thread(began.wait, 60)
    await button(page, "Cancel run").click()
    await expect(page.locator("#confirm-dialog")).to_contain_text("cannot be stopped")
    await button(page.locator("dialog"), "Cancel run").click()

    await expect(page.locator(".notice")).to_contain_text("Tool write is still at work")
    await page.locator(".row", has_text="tool write of run job").click()
    await expect(page.locator("#inspector .buttons button")).to_have_text(["Show run"])
    release.set()
    await expect(page.locator(".notice")).to_have_count(0)
    await expect(page.locator(".result .warning")).to_contain_text("tool write was still at work")


async def test_killing_an_agent_in_an_idempotent_call_warns_and_offers_to_cancel(page, visit):
    _, run = await start(visit, lookup, idempotent=True)
    dialog = await open_dialog(page, "Kill")
    await expect(dialog).to_contain_text("run tool lookup again")
    await button(dialog, "Kill").click()
    await expect(page.locator("#inspector .facts")).to_contain_text("Restarts1")
    await expect(page.locator("#inspector .cause")).to_contain_text("tool lookup")

    await button(page.locator("#inspector"), "Kill").click()
    await button(dialog, "Cancel the run…").click()
    await button(dialog, "Cancel run").click()

    assert (await run.result()).status == "cancelled"
    await expect(row(page)).to_have_count(0)
    await expect(page.locator("#totals")).to_contain_text("restart1")  # though its agent has gone
