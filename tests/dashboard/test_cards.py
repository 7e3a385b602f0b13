"""A decision reaches the call that was read, or nothing."""

import asyncio

import pytest
from playwright.async_api import expect

from runtime import Role, tool
from runtime.model import ToolCall
from runtime.testing import ScriptedModel, tool_call
from tests.dashboard.harness import button

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]


class Till:
    """A run whose calls of `pay` wait for approval. The call of 9000 asks only once the gate is open."""

    def __init__(self):
        self.paid, self.gate = [], asyncio.Event()

    async def open(self, visit, *amounts):
        @tool(approval=True)
        async def pay(amount: int) -> None:
            self.paid.append(amount)

        async def respond(request):
            task = request.messages[0].text
            if request.messages[-1].role == "tool":
                return "Done"
            if task == "Lead":
                return [tool_call("task", subagent_type="clerk", description=str(each)) for each in amounts]
            if task == "9000":
                await self.gate.wait()
            return tool_call("pay", amount=int(task))

        site = await visit(model=ScriptedModel(respond), roles={"clerk": Role(tools=[pay])})
        self.run = await site.rt.submit("Lead", role="coordinator", session="s")

    async def call_of(self, amount):
        return next(each.id for each in (await self.run.report()).approvals if f":{amount}}}" in each.arguments)


def card(page, amount):
    return page.locator(".approval").filter(has=page.get_by_text(str(amount), exact=True))


async def click_where_it_rests(page):
    await page.mouse.down()
    await page.mouse.up()


async def test_a_card_that_arrives_does_not_take_the_place_of_the_one_under_the_pointer(page, visit):
    await (till := Till()).open(visit, 9000, 10)
    await button(card(page, 10), "Approve").hover()
    till.gate.set()
    await expect(page.locator(".approval")).to_have_count(2)

    await click_where_it_rests(page)

    await expect(page.locator(".approval dd")).to_have_text(["9000"])
    await till.run.deny(await till.call_of(9000))
    await till.run.result()
    assert till.paid == [10]


async def test_a_card_that_somebody_else_decides_keeps_its_place_under_the_pointer(page, visit):
    await (till := Till()).open(visit, 10, 9000)
    await button(card(page, 10), "Approve").hover()
    till.gate.set()
    await expect(page.locator(".approval")).to_have_count(2)
    await till.run.deny(await till.call_of(10))
    await expect(page.locator(".card.closed")).to_contain_text("No longer waits")
    sent = []
    page.on("request", lambda request: request.url.endswith("/approve") and sent.append(request))

    await click_where_it_rests(page)

    await page.mouse.move(0, 0)
    await expect(page.locator(".card")).to_have_count(1)
    assert sent == []


async def test_a_card_that_the_page_pushes_under_the_pointer_takes_a_second_click(page, visit):
    await (till := Till()).open(visit, 10, 20)
    await expect(page.locator(".approval")).to_have_count(2)
    upper, lower = [await each.bounding_box() for each in await page.locator(".approval").all()]
    await button(page, "Approve").last.hover()
    await page.locator("#run-head").evaluate(
        "(head, by) => head.style.translate = `0 ${by}px`", lower["y"] - upper["y"]
    )

    await click_where_it_rests(page)
    await expect(page.locator("#toast")).to_contain_text("Nothing was sent")
    assert len((await till.run.report()).approvals) == 2
    await click_where_it_rests(page)
    await expect(page.locator(".card").first).to_contain_text("No longer waits")


async def test_denying_a_call_that_was_just_approved_says_so(page, visit):
    await (till := Till()).open(visit, 10, 20)
    await expect(page.locator(".approval")).to_have_count(2)
    await button(card(page, 10), "Deny").click()
    await till.run.approve(await till.call_of(10))
    await button(page.locator("dialog"), "Deny").click()
    await expect(page.locator("#toast")).to_contain_text("Already approved")


async def test_five_calls_are_counted_and_each_names_its_agent_and_is_in_view(page, visit):
    await Till().open(visit, 1, 2, 3, 4, 5)
    await expect(page.locator(".approvals h3")).to_have_text("5 calls wait for approval")
    for index in range(5):
        await expect(card(page, index + 1)).to_contain_text(f"pay needs approval for clerk/{index}")
        await expect(card(page, index + 1)).to_be_in_viewport(ratio=1)


async def test_arguments_are_readable_and_lose_nothing(page, visit):
    def note(to: str, sum: int, code: str, rows: list):
        pass

    arguments = (
        '{"to":"Ann\\nLee <b>","sum":12345678901234567891,"code":"10","to":"",'
        f'"rows":[{{"a":[],"b":"x, y"}},"{"z" * 60}"]}}'
    )
    guarded = tool(note, approval=True)
    site = await visit(
        model=ScriptedModel([ToolCall(id="", name="note", arguments=arguments)]), roles={"clerk": Role(tools=[guarded])}
    )
    await site.rt.submit("Note", role="clerk")
    await expect(page.locator(".arguments dt")).to_have_text(["to", "sum", "code", "to", "rows"])
    rows = f'[\n  {{\n    "a": [],\n    "b": "x, y"\n  }},\n  "{"z" * 60}"\n]'
    shown = await page.locator(".arguments dd").all_text_contents()
    assert shown == ["Ann\nLee <b>", "12345678901234567891", '"10"', '""', rows]


async def test_a_finger_does_not_decide_a_card_that_has_only_just_moved(page, visit):
    await page.clock.set_fixed_time(1000)
    await (till := Till()).open(visit, 10)
    approve = button(card(page, 10), "Approve")
    await approve.dispatch_event("pointerdown", {"pointerType": "touch"})
    await page.locator("#run-head").evaluate("head => head.style.paddingTop = '90px'")
    await page.evaluate("async () => (await import('/dashboard/aim.js')).notePlaces()")

    await approve.dispatch_event("click", {"detail": 1})
    await expect(page.locator("#toast")).to_contain_text("Nothing was sent")
    await page.clock.set_fixed_time(1001)
    await approve.dispatch_event("click", {"detail": 1})

    await till.run.result()
    assert till.paid == [10]
