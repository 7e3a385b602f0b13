"""What the page shows is true now, or it says how old it is."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from runtime import Role, tool
from runtime.model import Message, Reply, Usage
from runtime.providers import Fault, ProviderSettings
from runtime.testing import ScriptedModel, hang, tool_call
from tests.dashboard.harness import serving

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]


async def test_a_slow_or_frozen_runtime_shows_as_the_age_of_the_data(page, visit):
    await page.clock.install()
    await visit()
    held = asyncio.Queue()
    await page.route("**/api/dump", held.put_nowait)
    first = await held.get()
    await page.clock.pause_at(await page.evaluate("Date.now() / 1000") + 600)  # from here on, only we move it
    await first.abort()
    await expect(page.locator("#banner")).to_contain_text("does not answer")

    async def next_request():
        while held.empty():
            await page.clock.run_for(1000)
        return held.get_nowait()

    await (await next_request()).continue_()
    await expect(page.locator("#banner")).to_be_hidden()
    frozen = await next_request()
    await page.clock.run_for(3000)
    await expect(page.locator("#connection")).not_to_have_text("live")
    await expect(page.locator("#age")).to_have_text(re.compile(r"^\d+s old$"))
    await page.clock.run_for(3000)
    await expect(page.locator("#banner")).to_contain_text("the runtime has not answered for")

    await frozen.continue_()  # an answer is as old as its request
    await expect(page.locator("#connection")).to_have_text("stale")
    await page.unroute_all(behavior="ignoreErrors")
    await page.clock.resume()
    await page.clock.fast_forward(30_000)
    await expect(page.locator("#connection")).to_have_text("live")
    await expect(page.locator("#age")).to_be_empty()


async def test_a_providers_trouble_is_told_whole_with_its_time_until_it_is_back(page, visit):
    cause = f"HTTP 503: {'the service is down for repairs, ' * 12}the end"

    class Service:
        is_down = True

        async def send(self, model, request, listener):
            if self.is_down:
                raise Fault("server_error", cause, retry_after=0.5, down=True)
            return Reply(message=Message(role="assistant", text="Back"), stop="end", usage=Usage(), model=model)

    service = Service()
    site = await visit(providers={"main": ProviderSettings(wire=service, max_attempts=1000)}, model="main/m")
    run = await site.rt.submit("Write", role="writer")

    fault = page.get_by_label("Provider main").locator(".fault")
    await expect(fault).to_have_text(re.compile(rf"^Last error at \d\d:\d\d:\d\d, .+ ago: {cause}$"))
    assert await fault.evaluate("x => x.scrollWidth <= x.clientWidth && x.scrollHeight <= x.clientHeight")
    await expect(page.locator(".notice")).to_contain_text(re.compile(rf"writer/0 waits for provider main: .*{cause}"))

    service.is_down = False
    assert (await run.result()).output == "Back"
    await expect(fault).to_have_count(0)
    await expect(page.locator(".notice")).to_have_count(0)


async def test_usage_that_is_not_known_is_no_zero_and_labels_in_the_graph_keep_apart(page, visit):
    site = await visit(model=ScriptedModel([hang()]))
    run = await site.rt.submit("Write", role="writer")
    await expect(page.locator(".node")).to_have_text("writer/0calling")
    await expect(page.locator("#run-head .summary")).to_contain_text("Tokensnone reported")
    await expect(page.locator("#run-head .summary")).not_to_contain_text("$0")

    async def with_long_labels(route):
        report = await (await route.fetch()).json()
        agent = report["agents"][0] | {"id": "other", "status": "outcome_unknown"}
        agent["usage"] = agent["usage"] | {"input_tokens": 123_400}
        await route.fulfill(json=report | {"agents": [agent]})

    await page.route("**/api/show", with_long_labels)
    await expect(page.locator(".node")).to_contain_text("123.4K tok")
    status, tokens = [await each.bounding_box() for each in await page.locator(".node .line > *").all()]
    assert tokens["x"] >= status["x"] + status["width"] + 4 or tokens["y"] >= status["y"] + status["height"]
    await page.unroute_all(behavior="ignoreErrors")
    await run.cancel()


async def test_a_total_that_is_partly_unknown_says_so(page, visit):
    look = tool_call("look")
    wire = ScriptedModel([tool_call("task", subagent_type="clerk", description="Look"), look, "Seen", hang()])
    site = await visit(
        providers={"main": ProviderSettings(wire=wire, models={"m": {"output_price": 1000}})},
        model="main/m",
        roles={"clerk": Role(model="main/unpriced", tools=[tool(lambda: "sky", name="look")])},
    )
    run = await site.rt.submit("Lead", role="coordinator")
    summary = page.locator("#run-head .summary")
    await expect(summary).to_contain_text(re.compile(r"Tokens[\d,]+ so farCost\S+ so far, and 2 calls with no price"))
    await expect(page.locator(".node .status")).to_have_text(["calling", "completed"])

    await run.cancel()

    await expect(summary).to_contain_text(re.compile(r"Tokensat least [\d,]+Costat least \$"))
    await expect(page.locator(".node .quiet")).to_have_text([re.compile(r"^≥\d"), re.compile(r"^\d")])


async def test_a_link_with_a_token_opens_its_run_and_back_leaves_a_missing_one(page, tmp_path):
    async with serving(tmp_path, model=ScriptedModel(lambda _: "Fine")) as site:
        for id in ("the first", "latest"):
            await site.rt.run(f"Task {id}", role="writer", id=id)
        await page.goto(f"{site.url}/#token={site.token}&run=the+first")
        await expect(page.locator("#run-head h2")).to_have_text("Task the first")
        assert page.url == f"{site.url}/#run=the+first"

        await page.goto(f"{site.url}/#")
        await page.goto(f"{site.url}/#run=missing")
        await expect(page.locator("#run-head .error")).to_contain_text("missing")
        await page.go_back()
        await expect(page.locator("#run-head h2")).to_have_text("Task latest")
        await expect(page.locator("#run-head .error")).to_have_count(0)


async def test_a_new_task_does_not_inherit_the_last_ones_session(page, visit):
    await visit(model=ScriptedModel(lambda _: "Fine"))
    await page.keyboard.press("n")
    await page.keyboard.type("Hello")
    await page.locator("#task-dialog [name=session]").fill("desk")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#task-dialog")).to_be_hidden()
    await page.get_by_role("button", name="New task").click()
    await expect(page.locator("#task-dialog [name=session]")).to_have_value("")
