import asyncio
import re
import threading
from concurrent.futures import Future

import pytest
from playwright.async_api import expect

from actors import Actor
from registry import Key
from runtime import Limits, Role, tool
from runtime.providers import ProviderSettings
from runtime.testing import ScriptedModel, hang, tool_call
from supervisors import ChildSpec, RestartBudget
from tests.dashboard.harness import row, serving, sign_in

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]


class Clerk(Actor):
    async def hang(self):
        await asyncio.Event().wait()

    async def block(self, until):
        until.acquire(timeout=120)


async def test_a_hung_tool_is_stuck_and_a_click_says_why_and_kills_its_agent(page, visit):
    async def lookup() -> str:
        await asyncio.Event().wait()

    await page.route("**/api/dump", lambda route: route.continue_(post_data={"stuck_after": 0.5}))
    script = [tool_call("task", subagent_type="clerk", description="Look"), tool_call("lookup"), "Lost", "Done"]
    site = await visit(model=ScriptedModel(script), roles={"clerk": Role(tools=[lookup])})
    run = await site.rt.submit("Lead", role="coordinator", session="s")

    await expect(page.locator("#attention .name")).to_have_text(["s/clerk/0"])
    await expect(row(page, "s/clerk/0")).to_contain_text("tool lookup")
    await page.get_by_label("Show only").select_option("stuck")
    await expect(page.locator(".row .agent")).to_have_text(["clerk/0"])
    await page.get_by_label("Show only").select_option("all")

    await row(page, "s/coordinator/0").click()
    await expect(page.locator(".cause")).to_contain_text("s/clerk/0 waits on tool lookup")
    await expect(page.locator("#inspector pre")).to_contain_text("<locals>.lookup")
    await page.locator(".chain").get_by_role("button", name="clerk/0").click()
    await page.get_by_role("button", name="Kill").click()
    await page.locator("dialog").get_by_role("button", name="Kill").click()

    assert (await run.result()).output == "Done"
    await expect(page.locator("#inspector")).to_contain_text("This actor has ended.")


async def test_ten_thousand_actors_are_scrolled_folded_and_filtered_from_the_keyboard(page, tmp_path):
    async with serving(tmp_path) as site:
        for index in range(10_000):
            await site.rt.start_child(ChildSpec(Clerk, Key("office", "clerk", index)))
        await page.goto(f"{site.url}/#token={site.token}")
        await expect(page.locator("#shown")).to_contain_text("10,0")
        assert await page.locator(".row").count() < 60

        await page.locator("#tree").evaluate("tree => tree.scrollTop = tree.scrollHeight / 2")
        await expect(row(page, "office/clerk/5000")).to_be_attached()
        assert await page.locator(".row").count() < 60

        await page.keyboard.press("/")
        await page.keyboard.type("CLERK/987")
        await expect(page.locator("#shown")).to_contain_text("11 of 10,0")
        for key in ("ArrowDown", "End", "ArrowUp", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator("#inspector h2")).to_have_text("office/clerk/9878")
        for key in ("Escape", "ArrowLeft", "ArrowLeft"):
            await page.keyboard.press(key)
        await expect(page.locator(".row")).to_contain_text(["_root", "_children10,000 actors"])
        await expect(page.locator(".row")).to_have_count(2)


async def test_the_charts_follow_mailboxes_and_a_providers_queue(page, visit):
    providers = {"main": ProviderSettings(wire=ScriptedModel(lambda _: hang()), max_concurrent=2)}
    site = await visit(providers=providers, model="main/m")
    for index, messages in enumerate((4, 8)):
        clerk = await site.rt.start_child(ChildSpec(Clerk, Key("office", "clerk", index), shutdown="brutal_kill"))
        for _ in range(messages):
            clerk.cast_nowait(Clerk.hang)
    for _ in range(5):
        await site.rt.submit("Wait", role="writer")

    await expect(page.get_by_label("Mailboxes").locator(".legend")).to_have_text(["10 messages", "7 deepest"])
    await expect(page.get_by_label("Provider main").locator(".legend")).to_have_text(["2 in flight", "3 queued"])
    line = await page.get_by_label("Mailboxes").locator(".line").first.get_attribute("d")
    heights = [float(point.split()[1]) for point in line.removeprefix("M").split("L")]
    assert heights[-1] < heights[0]  # it has risen, since y grows downwards


async def test_actors_with_one_key_on_two_workers_are_told_apart(page, visit):
    async def on_two_workers(route):
        dump = await (await route.fetch()).json()
        actors = [actor | {"worker": name} for name in ("w1", "w2") for actor in dump["actors"]]
        await route.fulfill(json=dump | {"actors": actors})

    await page.route("**/api/dump", on_two_workers)
    await visit()

    await page.get_by_label("Filter actors").fill("_journal")
    await expect(page.locator(".row")).to_contain_text(["_root", "_journal", "_root", "_journal"])
    await expect(page.locator(".row .worker")).to_have_text(["w1", "w1", "w2", "w2"])
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_clusters_workers_stand_under_its_head_which_is_no_worker(page, visit):
    async def with_a_worker(route):
        dump = await (await route.fetch()).json()
        root = dump["actors"][0]
        member = root | {"key": "_runtime/_worker/1", "role": "_worker", "parent": root["key"], "worker": "worker-1"}
        await route.fulfill(json=dump | {"actors": [root | {"worker": "head"}, member]})

    await page.route("**/api/dump", with_a_worker)
    await visit()

    await page.get_by_label("Filter actors").fill("_worker/1")
    await expect(page.locator(".row .worker")).to_have_text(["head", "worker-1"])
    await expect(page.locator("#totals")).to_contain_text(re.compile(r"worker(?!s)"))
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_blocked_loop_is_named_while_it_is_blocked(page, tmp_path):
    started, signed_in, done, unseen = Future(), threading.Event(), threading.Event(), threading.Lock()

    async def serve():  # on a loop of its own, since this one drives the browser
        async with serving(tmp_path) as site:
            clerk = await site.rt.start_child(ChildSpec(Clerk, Key("office", "clerk", 0)))
            started.set_result(site)
            await asyncio.to_thread(signed_in.wait, 120)
            await clerk.call(Clerk.block, unseen, timeout=None)
            await asyncio.to_thread(done.wait, 120)

    server, banner = asyncio.create_task(asyncio.to_thread(asyncio.run, serve())), page.locator("#banner")
    try:
        with unseen:
            site = await asyncio.wait_for(asyncio.wrap_future(started), 60)
            await sign_in(page, site.url, site.token)
            await expect(row(page, "office/clerk/0")).to_be_visible()
            signed_in.set()
            await expect(banner).to_contain_text(re.compile("^office/clerk/0 has blocked the event loop"))
            await expect(banner).to_contain_text(f"test_actors.py:{Clerk.block.__code__.co_firstlineno + 1}")
        await expect(banner).to_be_hidden()
    finally:
        signed_in.set()
        done.set()
        await server


async def test_a_dropped_actor_without_a_key_raises_the_banner_until_it_is_restarted(page, visit):
    site = await visit()
    (await site.rt.start_child(ChildSpec(Clerk, budget=RestartBudget(0, 5)))).kill()
    await expect(page.locator("#banner")).to_contain_text(
        re.compile(r"^_unnamed/Clerk/\d+ ran out of restarts \(killed")
    )
    await expect(page.locator("#attention .status")).to_have_text(["dropped"])
    await page.locator(".row", has_text="Clerk/").click()
    await page.get_by_role("button", name="Restart").click()
    await page.locator("dialog").get_by_role("button", name="Restart").click()
    await expect(page.locator("#banner")).to_be_hidden()


async def test_a_parked_run_is_counted_nested_and_can_be_approved(page, visit):
    async def pay() -> str:
        return "paid"

    script = [tool_call("task", subagent_type="cashier", description="Pay"), tool_call("pay"), "Hi", "Paid", "Done"]
    roles = {"cashier": Role(tools=[tool(pay, approval=True)])}
    site = await visit(model=ScriptedModel(script), roles=roles, limits=Limits(active_runs=1))
    async with page.expect_response("**/api/follow"):  # following a run that is already parked would wake it
        run = await site.rt.submit("Lead", role="coordinator", session="s")
    await expect(page.locator("#attention .name")).to_have_text(["s/cashier/0"])
    await site.rt.ask("writer", "This needs the only place")

    await expect(row(page, "s/cashier/0")).to_contain_text("parked")
    await expect(row(page, "s/cashier/0")).to_have_attribute("aria-level", "2")
    await expect(row(page, "s/coordinator/0")).to_contain_text("s/coordinator/0")
    await expect(page.locator("#totals")).to_contain_text("parked run1")
    await page.locator("#attention .item").click()
    await page.get_by_role("button", name="Approve").click()
    assert (await run.result()).output == "Done"
