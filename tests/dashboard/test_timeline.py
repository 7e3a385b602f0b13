import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from playwright.async_api import expect

from registry import Key
from runtime import Context, Middleware, tool
from runtime.agents import Role
from runtime.model import Message, Reply, Usage
from runtime.providers import Fault, ProviderSettings
from runtime.testing import ScriptedModel, tool_call
from tests.dashboard.harness import button, serving
from tests.support import workflows

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]

MARKUP = "<img src=x onerror=alert(1)><b>[go](javascript:alert(1))"
HOSTILE, SHOWN = f"{MARKUP}\x1b[2J\u202e", f"{MARKUP}\\x1b[2J\\u202e"


class Dictated:
    """A model that streams what the test puts in `words`. An exception breaks the stream, and None ends the reply."""

    def __init__(self):
        self.words = asyncio.Queue()

    async def send(self, model, request, listener):
        text = ""
        while (word := await self.words.get()) is not None:
            if isinstance(word, Exception):
                raise word
            text += word
            await listener.text(word)
        return Reply(message=Message(role="assistant", text=text), stop="end", usage=Usage(), model=model)


def steps(page, kind):
    return page.locator(f".step[data-kind={kind}]")


async def downloaded(page, control):
    async with page.expect_download() as download:
        await control.click()
    return Path(await (await download.value).path()).read_bytes().decode()


async def copied(page, control):
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await page.locator("#toast").evaluate("toast => toast.replaceChildren()")
    await control.click()
    await expect(page.locator("#toast")).to_contain_text("Copied")
    return await page.evaluate("navigator.clipboard.readText()")


async def test_the_timeline_is_the_same_live_after_a_reload_and_after_a_restart(page, tmp_path):
    @tool(approval=True)
    async def pay(amount: int) -> str:
        return f"paid {amount}"

    calls = [tool_call("pay", amount=amount) for amount in (10, 9000, 30)]
    wire = ScriptedModel([tool_call("task", subagent_type="clerk", description="Pay up"), calls, "Two paid", "Done"])
    options = {
        "providers": {"main": ProviderSettings(wire=wire, models={"m": {"output_price": 1000}})},
        "model": "main/m",
        "roles": {"lead": Role(can_delegate=True), "clerk": Role(tools=[pay])},
    }
    timeline = page.locator("#timeline")
    async with serving(tmp_path, **options) as site:
        run = await site.rt.submit("Settle the bills", role="lead", session="s")
        await page.goto(f"{site.url}/#token={site.token}")
        await expect(steps(page, "approval").locator(".status")).to_have_text(["waiting"] * 3)
        await site.rt.send(Key("s", "clerk", 0), "Mind the limit")
        site.rt.registry.lookup(Key("s", "clerk", 0)).kill()
        await expect(steps(page, "crash")).to_contain_text("clerk/0")
        small, large, other = (await run.report()).approvals
        await run.approve(small.id)
        await run.deny(large.id, reason="over the limit")
        await run.approve(other.id, arguments={"amount": 12345678901234567891})
        await expect(steps(page, "result")).to_have_count(2)
        await expect(page.locator(".result")).to_be_visible()

        await expect(steps(page, "task").locator(".text")).to_have_text(["Settle the bills", "Pay up"])
        await expect(steps(page, "approval").locator(".status")).to_have_text(["approved", "denied", "approved"])
        await expect(steps(page, "approval")).to_contain_text(["10", "over the limit", "12345678901234567891"])
        await expect(steps(page, "tool").filter(has_text="paid 10")).to_contain_text('{"amount":10}')
        await expect(steps(page, "message")).to_contain_text("Mind the limit")
        await expect(page.locator("#step-pages")).to_contain_text(f"${(await run.result()).usage.cost:.4f}")
        live = await timeline.text_content()
        await page.reload()
        await expect(timeline).to_have_text(live)

    async with serving(tmp_path, port=int(site.url.rpartition(":")[2]), **options):
        await page.reload()
        await expect(timeline).to_have_text(live)
        await button(steps(page, "crash"), "clerk/0").click()
        await expect(steps(page, "task").locator(".text")).to_have_text(["Pay up"])
        await page.get_by_label("Kind of step").select_option(label="What went wrong")
        await expect(steps(page, "approval")).to_contain_text(["over the limit"])
        await expect(steps(page, "model")).to_have_count(0)


async def test_a_reply_streams_from_its_first_word_whenever_the_page_joins(page, visit):
    model = Dictated()
    await visit(model=model)
    draft = page.locator(".draft .text")
    model.words.put_nowait("One, ")
    await page.keyboard.press("n")
    await page.keyboard.type("Count")
    await page.get_by_label("Give it to").select_option(label="writer")
    await page.keyboard.press("Control+Enter")
    await expect(draft).to_have_text(["One, "])

    await page.reload()
    model.words.put_nowait("too, ")
    await expect(draft).to_have_text(["One, too, "])
    for word in (Fault("broken_stream", "the line dropped"), "One, two"):
        model.words.put_nowait(word)
    await expect(draft).to_have_text(["One, two"])
    await expect(page.locator(".draft")).to_contain_text("its reply starts over")
    model.words.put_nowait(None)

    await expect(page.locator(".result .text")).to_have_text("One, two")
    await expect(page.locator("#timeline .text")).to_have_text(["Count", "One, two"])


async def test_a_request_is_shown_as_it_left_the_middleware_and_all_stays_text(page, visit):
    class Redact(Middleware):
        async def model(self, ctx, request, next):
            messages = [
                each.model_copy(update={"text": each.text.replace("4111", "[card]")}) for each in request.messages
            ]
            return await next(request.model_copy(update={"messages": tuple(messages)}))

    async def echo(text: str) -> str:
        return text

    model = ScriptedModel([[HOSTILE, tool_call("echo", text=HOSTILE), tool_call(MARKUP)], HOSTILE])
    site = await visit(model=model, roles={"clerk": Role(prompt=HOSTILE, tools=[echo])}, middleware=[Redact()])
    await site.rt.run(f"Charge 4111 {HOSTILE}", role="clerk")

    await expect(steps(page, "tool").filter(has_text="gave" + SHOWN)).to_have_count(1)
    await button(steps(page, "model").nth(1), "Request").click()
    request = page.locator("#reader .request")
    await expect(request.locator(".text")).to_contain_text([SHOWN, f"Charge [card] {SHOWN}", "echo(", SHOWN])
    await expect(page.locator("a, b, img:not(h1 img)")).to_have_count(0)
    sent = model.requests[1]
    assert type(sent).model_validate_json(await downloaded(page, button(request, "Download").first)) == sent


async def test_a_long_result_answer_and_task_can_be_read_copied_and_downloaded(page, visit):
    def text(name, length):
        return "".join(f"{name} {n:>90}\n" for n in range(length // 90))[: length - 5] + "🙂\x1bEND"

    task, result, answer = text("task", 900), text("row", 240_000), text("answer", 26_000)
    reply = Reply(message=Message(role="assistant", text=answer), stop="end", usage=Usage(), model="m")
    model = ScriptedModel([tool_call("fetch"), reply])
    site = await visit(model=model, roles={"clerk": Role(tools=[tool(lambda: result, name="fetch")])})
    await site.rt.run(task, role="clerk")

    await expect(page.locator(".result header")).to_be_in_viewport()
    assert await page.locator("#run").evaluate("panel => panel.scrollTop") == 0
    for whole, place in ((task, "#run-head .title"), (answer, ".result"), (result, ".step[data-kind=tool]")):
        await button(page.locator(place), f"Read all {len(whole):,} characters").click()
        passage = page.locator("#reader .passage", has_text="END")
        assert await passage.locator("p, pre").text_content() == whole.replace("\x1b", "\\x1b")
        assert await copied(page, button(passage, "Copy")) == whole
        assert await downloaded(page, button(passage, "Download")) == whole
        await page.keyboard.press("Escape")


async def test_the_reader_lays_out_a_huge_text_in_parts_and_splits_no_character(page, visit):
    await visit()
    script = """async () => {
        const huge = (await import('/dashboard/text.js')).passage('Result', `${'a'.repeat(499_999)}🙂b`, 'result.txt');
        const parts = () => [...huge.querySelectorAll('p')].map(part => part.textContent.slice(-3));
        const first = parts();
        huge.querySelector('button.link').click();
        return [first, parts()];
    }"""
    assert await page.evaluate(script) == [["aaa"], ["aaa", "🙂b"]]


async def test_a_run_of_thousands_of_steps_is_drawn_a_page_at_a_time(page, visit):
    squared = asyncio.Event()

    async def square(number: int) -> str:
        return f"square of {number}."

    async def body(task: str, ctx: Context) -> str:
        await asyncio.gather(*(ctx.step(square, number) for number in range(2000)))
        squared.set()
        while await ctx.receive("more"):
            await ctx.step(square, -1)
        return "Done"

    site = await visit(roles={"squares": Role(body=body)})
    run = await site.rt.submit("Square them", role="squares")
    await squared.wait()
    pages, rows = page.locator("#step-pages"), page.locator(".step")
    await expect(pages).to_contain_text("of 2,002 steps")
    await expect(rows).to_have_count(100)

    await button(pages, "First").click()
    await button(pages, "Later").click()
    await run.send(True, topic="more")
    await expect(pages).not_to_contain_text("of 2,002 steps")
    await expect(pages).to_contain_text("101\N{EN DASH}200 of")
    await button(pages, "Latest").click()
    await expect(rows.filter(has_text="square of -1.")).to_have_count(1)
    await run.send(True, topic="more")
    await expect(rows.filter(has_text="square of -1.").nth(1)).to_be_in_viewport()
    await run.send(False, topic="more")
    await expect(page.locator(".result")).to_be_in_viewport()

    await page.get_by_label("Filter steps").fill("SQUARE 1234.")
    await expect(rows).to_contain_text(["square of 1234."])
    await expect(rows).to_have_count(1)


async def test_a_question_is_answered_and_both_stay_on_record(page, visit):
    site = await visit(roles=workflows.roles())
    await site.rt.submit(HOSTILE, role="asker")
    await expect(steps(page, "question").locator(".status")).to_have_text("waiting")
    await button(page, "Answer…").click()
    await page.locator("#value-dialog textarea").fill(MARKUP)
    await page.keyboard.press("Control+Enter")

    await expect(page.locator(".result")).to_be_visible()
    await expect(steps(page, "question").locator(".field")).to_contain_text([SHOWN, MARKUP])
    await expect(page.locator("a, b, img:not(h1 img)")).to_have_count(0)


async def test_a_run_in_format_1_shows_its_compaction_and_says_what_it_lacks(page, visit, tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript((Path(__file__).parents[1] / "compatibility" / "journal-v1.sql").read_text())
    site = await visit(model=ScriptedModel(lambda _: "Fine"))
    await page.goto(f"{site.url}/#run=r-7mp2s4srky25")

    await expect(steps(page, "compaction").first).to_contain_text("in short")
    await expect(page.locator("#lacks")).to_contain_text("format 1")
    await button(steps(page, "model").first, "Request").click()
    await expect(page.locator("#reader")).to_contain_text("does not have this call's request")


async def test_no_view_is_wider_than_a_phone(page, visit):
    word = "w" * 300
    model = ScriptedModel([tool_call("echo", text=word), word])
    site = await visit(model=model, roles={"clerk": Role(tools=[tool(lambda text: text, name="echo")])})
    await page.set_viewport_size({"width": 375, "height": 700})
    await site.rt.run(word, role="clerk", session=word[:100])
    await page.locator("#run-filters summary").click()
    await button(steps(page, "model").nth(1), "Request").click()
    await expect(page.locator("#reader")).to_be_visible()

    script = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.id)"
    assert await page.locator("html, #run, #runs, #reader, #reader-body").evaluate_all(script) == []
