import pytest
from playwright.async_api import expect

from runtime import tool
from runtime.agents import Role
from runtime.coordination import Team
from runtime.providers import ProviderSettings
from runtime.testing import ScriptedModel, fault, hang, tool_call
from tests.support.media import pdf

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_a_task_is_started_from_the_keyboard_and_its_answer_shown(page, visit):
    model = ScriptedModel(["It is noon."])
    site = await visit(model=model)

    await page.keyboard.press("n")
    await page.keyboard.type("What time is it?")
    await page.get_by_label("Give it to").select_option(label="writer")
    await page.locator("#task-dialog [name=session]").fill("desk")
    await page.keyboard.press("Control+Enter")

    await expect(page.locator(".result .text")).to_have_text("It is noon.")
    result = await (await site.rt.attach(page.url.partition("#run=")[2])).result()
    assert (result.session, model.requests[0].messages[0].text) == ("desk", "What time is it?")
    await expect(page.locator(".node")).to_contain_text(["writer/0"])


async def test_a_refused_task_says_why_and_stays_in_the_form(page, visit):
    site = await visit(model=ScriptedModel([]))
    await site.rt.drain(0)

    await page.keyboard.press("n")
    await page.keyboard.type("A long task")
    await button(page, "Start").click()

    await expect(page.locator("#task-dialog .error")).to_contain_text("the runtime is stopping")
    await expect(page.locator("#task-dialog textarea")).to_have_value("A long task")


async def test_the_graph_is_coloured_by_depth_and_tells_parent_task_depth_and_cost(page, visit):
    roles = {name: Role(can_delegate=True) for name in ("lead", "one", "two", "three")}
    calls = [tool_call("task", subagent_type=role, description=f"Job {role}") for role in ("one", "two", "three")]
    wire = ScriptedModel([*calls, "Forty characters make ten tokens, a cent", "b", "c", "d"])
    providers = {"main": ProviderSettings(wire=wire, models={"m": {"output_price": 1000}})}
    site = await visit(providers=providers, model="main/m", roles=roles)
    await site.rt.run("Go deep", role="lead")

    await expect(page.locator(".node .name")).to_have_text(["lead/0", "one/0", "two/0", "three/0"])
    await expect(page.locator(".result")).to_be_visible()
    colours = await page.locator(".node .name").evaluate_all("names => names.map(x => getComputedStyle(x).color)")
    assert len(set(colours)) == 4
    await expect(page.locator("#graph path")).to_have_count(3)

    await page.locator(".node").last.hover()
    await expect(page.locator("#tooltip div")).to_contain_text(["Job three", "Parent taskJob two", "Depth3", "$0.0100"])
    await page.mouse.move(0, 0)
    await expect(page.locator("#tooltip")).to_be_hidden()
    await page.locator(".node").nth(2).focus()
    await expect(page.locator("#tooltip")).to_contain_text("Parent taskJob one")
    await page.keyboard.press("Enter")
    await expect(page.locator("#timeline .text")).to_have_text(["Job two", "b"])


async def test_a_team_shows_every_member_and_what_its_answer_lacks(page, visit):
    team = Team(roles=["writer", "critic", "researcher"] * 2, policy="merge")
    site = await visit(model=ScriptedModel([fault("bad_request"), *["Fine"] * 5]), teams={"review": team})
    result = await site.rt.run("Review it", team="review")

    await expect(page.locator(".result .warning")).to_have_text(list(result.warnings))
    await expect(page.locator(".node", has_text="failed")).to_have_count(1)
    await expect(page.locator(".node", has_text="completed")).to_have_count(5)
    await page.locator("#graph").evaluate("graph => graph.scrollIntoView()")
    await expect(page.locator(".node").last).to_be_in_viewport(ratio=1)


async def test_a_call_is_approved_with_other_arguments(page, visit):
    paid = []

    @tool(approval=True)
    async def pay(amount: int) -> None:
        paid.append(amount)

    site = await visit(model=ScriptedModel([tool_call("pay", amount=100), "Done"]), roles={"clerk": Role(tools=[pay])})
    run = await site.rt.submit("Pay", role="clerk", attachments=[pdf("<b>bill")])
    await expect(page.locator("#run-head .summary")).to_contain_text("<b>bill.pdf (application/pdf")
    await button(page, "Change…").click()
    await expect(text := page.locator("#value-dialog textarea")).to_have_value('{"amount":100}')
    await text.fill('{"amount": "lots"}')
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#value-dialog .error")).to_contain_text("amount: Input should be a valid integer")
    await expect(page.locator("#value-dialog pre")).to_contain_text('pay({"amount":100})')
    await text.fill('{"amount": 12345678901234567891}')
    await page.keyboard.press("Control+Enter")
    assert ((await run.result()).output, paid) == ("Done", [12345678901234567891])


async def test_each_approval_goes_to_its_own_call(page, visit):
    paid = []

    @tool(approval=True)
    async def pay(to: str) -> str:
        paid.append(to)
        return "paid"

    model = ScriptedModel([[tool_call("pay", to="Ann"), tool_call("pay", to="Bo")], "Done"])
    site = await visit(model=model, roles={"clerk": Role(tools=[pay])})
    run = await site.rt.submit("Pay them", role="clerk")
    await expect(page.locator("#attention")).to_contain_text("approval of pay")

    await button(page.locator(".approval", has_text="Bo"), "Approve").click()
    await expect(page.locator(".approval")).to_have_count(1)
    await button(page, "Approve").dispatch_event("click", {"detail": 2})  # the rest of a double click
    await button(page.locator(".approval", has_text="Ann"), "Deny").click()
    await page.get_by_label("Reason").fill("she was paid on Monday")
    await page.keyboard.press("Enter")

    assert (await run.result()).output == "Done"
    assert paid == ["Bo"]
    assert any("she was paid on Monday" in message.text for message in model.requests[1].messages)


async def test_a_message_to_a_run_is_shown_as_text_on_its_approvals_card(page, visit):
    refund = tool(lambda: "done", name="refund", approval=True)
    site = await visit(model=ScriptedModel([tool_call("refund")]), roles={"clerk": Role(tools=[refund])})
    await site.rt.submit("Refund me", role="clerk", session="s")
    await expect(page.locator(".approval")).to_contain_text("refund needs approval")
    await site.rt.submit("<b>Cancel</b> that", role="clerk", session="s", on_busy="queue")
    await page.locator("#attention .item").click()
    await expect(page.locator(".approval .unread")).to_have_text("<b>Cancel</b> that")


async def test_cancelling_asks_first(page, visit):
    site = await visit(model=ScriptedModel([hang()]))
    run = await site.rt.submit("Wait", role="writer")
    posted = []
    page.on("request", lambda request: request.url.endswith("/cancel") and posted.append(request))

    await button(page, "Cancel run").click()
    await page.keyboard.press("Escape")
    await button(page.locator("#run"), "Cancel run").click()
    await button(page.locator("dialog"), "Cancel run").click()

    assert (await run.result()).status == "cancelled"
    await expect(page.locator(".result .status")).to_have_text("cancelled")
    assert len(posted) == 1


async def test_a_suppression_is_listed_and_can_be_released(page, visit):
    site = await visit(model=ScriptedModel(lambda _: "Fine"))
    await site.rt.suppress("desk", "writer", "new tone guide", turns=2)

    await expect(page.locator("#suppressions")).to_contain_text("desk/writer")
    await expect(page.locator("#suppressions")).to_contain_text("2 turns left · by operator: new tone guide")
    await button(page, "Release").click()

    await expect(page.locator("#suppressions")).not_to_contain_text("desk/writer")
    assert await site.rt.ask("writer", "Hello", session="desk") == "Fine"


async def test_markup_links_and_escape_codes_show_as_text(page, visit):
    markup = "<img src=x onerror=alert(1)><b>[go](javascript:alert(1))"
    hostile, shown = f"{markup}\x1b[2J\u202e", f"{markup}\\x1b[2J\\u202e"

    @tool(approval=True)
    async def note(text: str) -> str:
        return text

    model = ScriptedModel([[hostile, tool_call("note", text=markup)], hostile])
    site = await visit(model=model, roles={"clerk": Role(tools=[note])})
    await site.rt.suppress(hostile, "writer", markup)
    await site.rt.submit(hostile, role="clerk", session=hostile, id="job")

    for place in ("#run-head h2", "#timeline", "#run-list", "#tree", "#attention", "#suppressions"):
        await expect(page.locator(place)).to_contain_text(shown)
    await expect(page.locator(".approval")).to_contain_text(markup)
    await page.locator(".node").hover()
    await expect(page.locator("#tooltip")).to_contain_text(shown)
    await page.locator(".row", has_text="clerk/0").filter(has=page.locator(".agent")).click()
    await expect(page.locator("#inspector .text")).to_have_text(shown)
    await expect(page.locator("a, b, img:not(h1 img)")).to_have_count(0)
    await page.keyboard.press("Escape")
    await button(page, "Approve").click()
    await expect(page.locator(".result .text")).to_have_text(shown)
    await expect(page.locator("a, b, img:not(h1 img)")).to_have_count(0)
