import pytest
from playwright.async_api import expect

from registry import Key
from tests.dashboard.harness import button
from tests.support import workflows
from tests.support.waiting import until

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]


async def fill(page, text):
    await page.locator("#value-dialog textarea").fill(text)
    await page.keyboard.press("Control+Enter")


async def test_each_answer_goes_to_its_own_question(page, visit):
    site = await visit(roles=workflows.roles())
    run = await site.rt.submit("Pay them", role="two_questions")
    await expect(page.locator("#attention .status")).to_have_text("question")

    await button(page.locator(".approval", has_text="Bo"), "No").click()
    await expect(page.locator("#toast")).to_contain_text("sent false")
    await expect(page.locator(".approval")).to_have_count(1)
    await button(page, "No").dispatch_event("click", {"detail": 2})  # the rest of a double click
    await button(page, "Answer…").click()
    await fill(page, "no, too much")
    await expect(page.locator("#value-dialog .error")).to_contain_text("would count as true")
    await page.get_by_label("It is JSON").check()
    await fill(page, '{"most": 12345678901234567891}')

    assert (await run.result()).output == '[{"most": 12345678901234567891}, false]'


async def test_an_answer_to_a_question_that_has_closed_reaches_no_other(page, visit):
    site = await visit(roles=workflows.roles())
    run = await site.rt.submit("Pay them", role="two_questions")
    await button(page.locator(".approval", has_text="Ann"), "Answer…").click()
    await run.send("elsewhere", topic="manager")
    await expect(page.locator(".approval")).to_have_count(1)
    await fill(page, "yes")
    await expect(page.locator("#value-dialog .error")).not_to_be_empty()
    assert [each.prompt for each in (await run.report()).waiting_for] == ["Pay Bo?"]


async def test_a_bodys_child_is_in_the_graph_and_its_prompt_is_only_text(page, visit):
    site = await visit(roles=workflows.roles())
    await site.rt.submit("<img src=x onerror=alert(1)><b>Pay?\x1b[2J\u202e", role="boss")
    shown = "<img src=x onerror=alert(1)><b>Pay?\\x1b[2J\\u202e"
    await expect(page.locator(".approval pre")).to_have_text(shown)
    await expect(page.locator(".node .name")).to_have_text(["boss/0", "asker/0"])
    await expect(page.locator("#graph path")).to_have_count(1)
    await button(page, "Answer…").click()
    await expect(page.locator("#value-dialog pre")).to_have_text(shown)
    await fill(page, "<b>so</b>")
    await expect(page.locator(".result .text")).to_have_text('"<b>so</b>"')
    await expect(page.locator("a, b, img:not(h1 img)")).to_have_count(0)


async def test_an_unknown_outcome_is_given_its_result(page, visit, tmp_path):
    (folder := tmp_path / "<b>").mkdir()
    (folder / "hold").touch()
    site = await visit(roles=workflows.roles())
    run = await site.rt.submit(str(folder), role="payer", session="s")
    await until(lambda: workflows.paid(folder))
    site.rt.registry.lookup(Key("s", "payer", 0)).kill()
    await expect(page.locator("#attention .status")).to_have_text("outcome unknown")
    await button(page, "Give its result…").click()
    for wrong, complaint in (("seven", "not JSON"), ('"seven"', "integer")):
        await fill(page, wrong)
        await expect(page.locator("#value-dialog .error")).to_contain_text(complaint)
    await expect(page.locator("b")).to_have_count(0)
    await fill(page, "70")
    assert ((await run.result()).output, workflows.paid(folder)) == ("paid 70", [7])


@pytest.mark.parametrize(
    ("choice", "verb", "payments"), [("Reuse its result…", "Reuse", [7]), ("Forget it…", "Forget it", [7, 8])]
)
async def test_a_divergence_shows_both_calls_and_is_decided(page, visit, tmp_path, choice, verb, payments):
    site = await visit(roles=workflows.roles())
    run = await site.rt.submit(str(tmp_path), role="changing", session="s")
    await expect(page.locator(".node .status")).to_have_text("receiving")
    await expect(page.locator("#attention")).to_contain_text("Nothing is stuck")
    (tmp_path / "changed").touch()
    site.rt.registry.lookup(Key("s", "changing", 0)).kill()
    await expect(page.locator(".approval pre")).to_contain_text(["7)", "8)"])
    await button(page, choice).click()
    await button(page, verb).click()
    await run.send("now", topic="go")
    assert ((await run.result()).output, workflows.paid(tmp_path)) == (f"paid {payments[-1]}", payments)
