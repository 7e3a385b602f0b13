"""The support desk, as its customers and staff use it, while its server is killed again and again."""

import base64
import json
import re
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2 as httpx
import pytest

from tests.dashboard.harness import chromium
from tests.support.forks import python
from tests.support.media import png

ROOT = Path(__file__).parents[2]
SCREENSHOT = png("Ann's bank statement")


class Desk:
    def __init__(self, folder, listener):
        self.folder, self._listener = folder, listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._to_noon = 36 - time.time() / 3600 % 24  # so that no budget's day ends under the test

    @contextmanager
    def up(self, *stalls, hours=0):
        """Until it is killed, at the end of the block."""
        descriptor = self._listener.fileno()
        arguments = [self.folder, descriptor, self._to_noon + hours, *stalls]
        with python("-m", "tests.docs.desk_server", *arguments, cwd=ROOT, pass_fds=[descriptor]) as server:
            try:
                yield
            finally:
                server.kill()

    def request(self, method, path, key="acme-customers", **body):
        headers = {"cookie": f"key={key}"}
        return httpx.request(method, self.url + path, json=body or None, headers=headers, timeout=60, trust_env=False)

    def write(self, path, text, key="acme-customers", **more):
        assert self.request("PUT", path, key, text=text, **more).status_code == 202

    def read(self, path, until="run_finished", key="acme-customers", after=0):
        """The events up to the first of that type."""
        headers, events = {"cookie": f"key={key}", "last-event-id": str(after)}, []
        with httpx.stream("GET", f"{self.url}{path}/events", headers=headers, timeout=60, trust_env=False) as response:
            for line in response.iter_lines():
                if line.startswith("data:"):
                    events.append(json.loads(line.removeprefix("data:")))
                    if events[-1]["type"] == until:
                        return events
        raise AssertionError(f"no {until} in {events}")

    def answer(self, path, key="acme-customers"):
        return self.read(path, "agent_finished", key)[-1]["data"]["output"]

    def stored(self):
        return b"".join(path.read_bytes() for path in (self.folder / "state").rglob("*") if path.is_file())


@pytest.fixture
def desk(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Desk(tmp_path, listener)


def numbers(events):
    return [each["seq"] for each in events if each["seq"]]


def draft(events):
    """What a browser shows after these events."""
    text = ""
    for event in events:
        text = "" if event["type"] == "reset" else text + event["data"].get("text", "")
    return text


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_every_part_of_the_desk_outlives_kill_9(desk):
    with desk.up("Book", "See this"):
        desk.write("/ann/messages/1", "Book Monday")
        desk.write("/ann/messages/2", "No, Tuesday")
        desk.write("/ann/messages/3", "See this", screenshot=base64.b64encode(SCREENSHOT).decode())
        before = desk.read("/ann/messages/1", "text")
        desk.write("/bob/messages/1", "Refund order 7")
        asked = desk.read("/bob/messages/1", "approval_requested")[-1]
        for customer in ("cy", "dee"):
            desk.write(f"/{customer}/messages/1", "Exchange it")
            desk.read(f"/{customer}/messages/1", "question_asked")
        for number in (1, 2, 3):
            desk.write(f"/ann/messages/{number}", f"Hello {number}", "globex-customers")
        assert desk.answer("/ann/messages/3", "globex-customers").endswith("ann. / Hello 1 / Hello 2 / Hello 3")

    with desk.up("Refunded"):
        # A stream that reconnects.
        since = desk.read("/ann/messages/1", after=numbers(before)[-1])
        assert draft(before).startswith("One")
        assert draft(before + since) == "You are the support desk of acme, and you are talking to ann. / Book Monday"
        assert numbers(before + since) == numbers(desk.read("/ann/messages/1"))

        # A conversation, with a message that the browser sends twice, and a screenshot.
        desk.write("/ann/messages/2", "No, Tuesday")
        assert desk.answer("/ann/messages/3").endswith(
            f"/ Book Monday / No, Tuesday / See this / {SCREENSHOT[-20:].hex()}"
        )

        # One tenant's budget is spent, and the other's is not.
        desk.write("/eve/messages/1", "Hello", "globex-customers")
        assert desk.read("/eve/messages/1", key="globex-customers")[-1]["data"]["error"]["kind"] == "budget_exceeded"
        desk.write("/eve/messages/1", "Hello")
        assert desk.answer("/eve/messages/1").endswith("of acme, and you are talking to eve. / Hello")

        # A refund, approved with a lower amount.
        again = desk.read("/bob/messages/1", "approval_requested", after=asked["seq"])[-1]
        assert again["data"] == asked["data"]

        def approve(key, amount):
            decision = {"call_id": asked["data"]["call_id"], "arguments": {"order": 7, "amount": amount}}
            return desk.request("POST", "/bob/messages/1/approve", key, **decision).status_code

        tries = [("acme-customers", 30), ("globex-staff", 30), ("acme-staff", -30), ("acme-staff", 30)]
        assert [approve(*each) for each in tries] == [403, 404, 400, 200]
        desk.read("/bob/messages/1", "tool_finished")

    with desk.up(hours=47):
        assert desk.answer("/bob/messages/1").startswith("Noted: Refunded 30.")
        assert (desk.folder / "payments").read_text() == "acme refunds 30 to bob for order 7\n"

        # A question, answered within its two days; and a new day's budget.
        question = desk.read("/cy/messages/1", "question_asked")[-1]["data"]["id"]
        for _ in ("sent", "sent again"):
            assert desk.request("POST", "/cy/messages/1/answer", question_id=question, text="Large").status_code == 200
        desk.write("/eve/messages/2", "Hello again", "globex-customers")
        assert desk.answer("/eve/messages/2", "globex-customers").endswith("Hello again")

    with desk.up(hours=49):
        assert desk.answer("/cy/messages/1") == "Noted: Large"
        assert desk.answer("/dee/messages/1") == "Noted: The customer did not answer."
        said = [each["text"] for each in desk.request("GET", "/cy/messages").json()]
        assert said == ["Exchange it", "Which size?", "Large", "Noted: Large"]

        # Erasure.
        traces = [b"acme/ann", b"No, Tuesday", SCREENSHOT]
        assert all(each in desk.stored() for each in traces)
        desk.write("/ann/messages/4", "Forget me")
        assert desk.request("DELETE", "/ann", "acme-staff").status_code == 200
        assert desk.request("PUT", "/ann/messages/4", text="Forget me").status_code == 410

    assert [each for each in traces if each in desk.stored()] == []
    with desk.up(hours=49):
        assert desk.request("GET", "/ann/messages").json() == []
        assert desk.request("GET", "/ann/messages/1/events").status_code == 404
        assert len(desk.request("GET", "/ann/messages", "globex-customers").json()) == 6


@pytest.mark.browser
async def test_the_manuals_script_shows_a_browser_the_whole_reply_across_kill_9(desk):
    [script] = re.findall(r"^```js\n(.*?)^```", (ROOT / "docs/guides/conversations.md").read_text(), re.M | re.S)
    script = script.replace("/runs/${id}/events", "/ann/messages/1/events")
    keeping = "window.replies = []; const keepReply = (task, text) => replies.push(text);"
    async with chromium() as browser:
        page = await browser.new_page()
        await page.context.add_cookies([{"name": "key", "value": "acme-customers", "url": desk.url}])
        with desk.up("Book"):
            desk.write("/ann/messages/1", "Book Monday")
            await page.goto(f"{desk.url}/ann/messages")
            await page.evaluate(f"() => {{ {keeping} {script} Object.assign(window, {{ drafts, source }}); }}")
            await page.wait_for_function("[...drafts.values()][0] === 'One moment'")
        with desk.up():
            await page.wait_for_function("source.readyState === EventSource.CLOSED", timeout=50_000)
        replies = await page.evaluate("replies")
    assert replies == ["You are the support desk of acme, and you are talking to ann. / Book Monday"]
