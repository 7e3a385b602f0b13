import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from playwright.async_api import expect

from runtime import tool
from runtime.agents import Role
from runtime.testing import ScriptedModel, fault, tool_call
from tests.dashboard.harness import button

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]


async def test_runs_are_searched_filtered_and_paged(page, visit):
    model = ScriptedModel(lambda request: fault("bad_request") if "<b>" in request.messages[0].text else "Fine")
    site = await visit(model=model)
    bad = await site.rt.submit("Bill <b>Ann", role="critic", account="acme")
    kind = (await bad.result()).error.kind
    for number in range(51):
        await site.rt.run(f"Job {number}", role="writer")
    tasks, filters = page.locator("#run-list .name"), page.locator("#run-filters")

    await expect(tasks).to_have_text([f"Job {number}" for number in range(50, 0, -1)])
    await button(page, "Older").click()
    await expect(tasks).to_have_text(["Job 0", "Bill <b>Ann"])
    await expect(button(page, "Older")).to_be_disabled()
    began = datetime.fromtimestamp((await bad.report()).accepted_at)
    await expect(page.locator("#run-list .item").last).to_contain_text(f"{began:%Y, %H:%M:%S}")
    await expect(page.locator("#run-list .failure")).to_contain_text(kind)
    await button(page, "Newer").click()
    await expect(tasks).to_have_count(50)

    await filters.get_by_label("Search runs").fill("job 17")
    await expect(tasks).to_have_text(["Job 17"])
    await filters.get_by_label("Status").select_option(label="Failed")
    await expect(page.locator("#run-list")).to_have_text("No run matches.")
    await button(page, "Clear").click()
    await expect(tasks).to_have_count(50)

    await filters.locator("summary").click()
    for label, value in (("Role", "critic"), ("Account", "acme"), ("Error kind", kind)):
        await filters.get_by_label(label).fill(value)
    await filters.get_by_label("From").fill(f"{began:%Y-%m-%dT%H:%M}")
    await expect(filters.locator("summary")).to_have_text("Filters (4)")
    await tasks.click()
    await expect(page.locator("#run-head h2")).to_have_text("Bill <b>Ann")
    await filters.get_by_label("From").fill(f"{began + timedelta(days=1):%Y-%m-%dT%H:%M}")
    await expect(page.locator("#run-list")).to_have_text("No run matches.")
    await filters.get_by_label("Team").fill("default")
    await expect(page.locator("#run-list .error")).to_contain_text("team")


async def test_the_filters_outlast_a_reload_and_back_and_do_not_hide_the_latest_run(page, visit):
    site = await visit(model=ScriptedModel(lambda _: "Fine"))
    for task in ("Bill A&B", "Write"):
        await site.rt.run(task, role="writer")
    tasks, title = page.locator("#run-list .name"), page.locator("#run-head h2")
    await page.get_by_label("Search runs").fill("a&b")
    await expect(page).to_have_url(f"{site.url}/#text=a%26b")
    await page.reload()
    await expect(tasks).to_have_text(["Bill A&B"])
    await expect(title).to_have_text("Write")

    await page.goto(f"{site.url}/#run=missing&status=failed")
    await expect(page.locator("#run-head .error")).to_contain_text("missing")
    await expect(page.locator("#run-list")).to_have_text("No run matches.")
    await page.go_back()
    await expect(title).to_have_text("Write")

    await tasks.click()
    await page.reload()
    await expect(title).to_have_text("Bill A&B")
    await expect(page.get_by_label("Search runs")).to_have_value("a&b")


async def test_an_open_run_that_has_ended_shows_anothers_retry_and_goes_when_it_is_erased(page, visit):
    await page.clock.install()
    site = await visit(model=ScriptedModel([fault("bad_request"), "Fine"]))
    run = await site.rt.submit("A secret", role="writer", session="s")
    await expect(button(page, "Retry…")).to_be_visible()

    await (retry := await run.retry()).result()
    await page.clock.fast_forward(5000)
    await expect(page.locator(".lineage")).to_have_text(f"Retried as {retry.id}")

    await site.rt.forget("s")
    await page.clock.fast_forward(5000)
    await expect(page.locator("#run-head .error")).to_contain_text(run.id)
    await expect(page.locator("body")).not_to_contain_text("A secret")


async def test_a_failed_run_is_retried_and_each_links_to_the_other(page, visit):
    charged = []

    async def charge(who: str) -> None:
        charged.append(who)

    first, second, third = (tool_call("charge", who=who) for who in ("Ann", "Bo", "Cy"))
    model = ScriptedModel([first, second, fault("bad_request"), third, "All charged"])
    site = await visit(model=model, roles={"clerk": Role(tools=[charge])})
    await site.rt.run("Charge them", role="clerk", id="<b>night")

    await button(page, "Retry…").click()
    await button(page, "Retry").click()
    await expect(page.locator(".result .text")).to_have_text("All charged")
    assert charged == ["Ann", "Bo", "Cy"]
    await expect(page.locator(".step[data-kind=tool]")).to_contain_text(charged)
    await expect(page.locator(".step[data-kind=tool]:has(.kept)")).to_contain_text(["Ann", "Bo"])
    await expect(page.locator(".step[data-kind=tool] .kept")).to_have_count(2)
    await expect(page.locator(".lineage")).to_have_text("Retry of <b>night")
    await expect(page.locator("#run-list .item").first).to_contain_text("retry")

    await button(page, "<b>night").click()
    await expect(page.locator(".result .status")).to_have_text("failed")
    await expect(button(page, "Retry…")).to_have_count(0)
    await page.locator(".lineage button").click()
    await expect(page.locator(".result .text")).to_have_text("All charged")


async def test_a_forks_card_warns_of_a_repeat_and_a_phone_is_taken_to_it(page, visit):
    model = ScriptedModel([tool_call("charge"), "Charged"])
    site = await visit(model=model, roles={"clerk": Role(tools=[tool(lambda: "done", name="charge")])})
    await page.set_viewport_size({"width": 375, "height": 500})
    run = await site.rt.submit("Charge", role="clerk")
    await run.result()
    await run.fork(next(step.id for step in await run.steps() if step.kind == "tool"))

    await expect(page.locator("#attention-count")).to_have_text("1")
    await page.locator("#attention .item").click()
    await expect(page.locator(".approval .warning")).to_contain_text("A related run has already run charge")
    await expect(page.locator("#run-head h2")).to_be_in_viewport()


async def test_a_run_is_forked_at_a_step_and_exported(page, visit):
    model = ScriptedModel([tool_call("look", number=12345678901234567891), "Blue", "Bleu"])

    async def look(number: int) -> str:
        return "<b>the sky"

    site = await visit(model=model, roles={"clerk": Role(tools=[look])})
    await site.rt.run("What colour?", role="clerk", id="sky")
    reply = page.locator(".step[data-kind=model]", has_text="Blue")
    step, dialog = await reply.get_attribute("data-id"), page.locator("#fork-dialog")

    await button(reply, "Fork…").click()
    await dialog.get_by_label("Message").fill("In French")
    await dialog.get_by_label("Prompt").fill("Be brief.")
    await dialog.get_by_label("Model").fill("nowhere/none")
    await button(dialog, "Fork").click()
    await expect(dialog.locator(".error")).to_contain_text("nowhere")
    await dialog.get_by_label("Model").fill("")
    await button(dialog, "Fork").click()

    await expect(page.locator(".result .text")).to_have_text("Bleu")
    await expect(page.locator(".lineage")).to_have_text(f"Fork of sky at step {step}")
    assert "Be brief." in model.requests[2].system
    assert "In French" in model.requests[2].messages[-1].text

    await button(page, "sky").click()
    await expect(page.locator(".lineage")).to_contain_text("Forked as")
    async with page.expect_download() as started:
        await button(page, "Export").click()
    download = await started.value
    exported = Path(await download.path()).read_text()
    assert download.suggested_filename == "sky.json"
    assert all(part in json.dumps(json.loads(exported)) for part in ("12345678901234567891", "<b>the sky", "Blue"))
