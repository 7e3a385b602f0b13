"""Attachments through the control API and the OpenAI-compatible endpoint."""

import aiohttp
import openai
import pytest

from runtime import Role, tool
from runtime.control import operations as ops
from runtime.testing import tool_call
from tests.control.harness import serving
from tests.support.media import base64_of, image, names_in, pdf, uploads

pytestmark = pytest.mark.usefixtures("deployment")

SHOT, BILL = image(), pdf()


@tool(approval=True)
async def refund() -> str:
    return "Refunded."


def respond(request):
    return tool_call("refund") if request.messages[-1].text == "Refund" else ",".join(names_in(request))


async def test_tasks_histories_and_messages_take_base64(tmp_path):
    async with (
        serving(tmp_path, script=respond, roles={"desk": Role(tools=[refund])}) as live,
        aiohttp.ClientSession(live.url, headers={"Authorization": f"Bearer {live.token}"}) as http,
    ):

        async def post(name, **body):
            async with http.post(f"/api/{name}", json=body) as response:
                return response.status, await response.json()

        good = uploads([SHOT])[0]
        for bad in ({"data": "é"}, {"data": "aGk="}, {"media_type": "text/html"}, {"path": "x"}, {"data": 1}):
            status, answer = await post("submit", task="Look", role="desk", attachments=[good | bad])
            assert status == 400, answer
        assert (await post("submit", task="Look", role="desk", attachments=[{"name": "x"}]))[0] == 400
        history = [["user", "Before", uploads([BILL])], ["assistant", "Noted."]]
        async with live.client.follow(ops.Events(types=["approval_requested"])) as events:
            _, run = await post("submit", task="Refund", role="desk", id="r", history=history, attachments=[good])
            await anext(events)
        await post("steer", id="r", text="One", attachments=uploads([image("1")]))
        await post("send", session=run["session"], text="Two", attachments=uploads([image("2")]))
        await post("send", run="r", id="m", text="", attachments=uploads([image("3")]))
        told = [await live.perform(each) for each in (ops.Dump(prompts=True), ops.Show("r"), ops.Events())]
        assert "bytes of" not in str(told)
        assert base64_of(SHOT)[:40] not in str(told)
        await post("approve", id="r")
        assert (await post("wait", id="r"))[1]["output"] == "bill.pdf,shot.png,1.png,2.png,3.png"


async def test_the_openai_client_sends_images_and_files_but_no_address(tmp_path):
    def user(*content):
        return {"role": "user", "content": list(content)}

    shot = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64_of(SHOT)}", "detail": "low"}}
    file = {"filename": "bill.pdf", "file_data": f"data:application/pdf;base64,{base64_of(BILL)}"}
    messages = [user(shot), {"role": "assistant", "content": "Yes?"}, user({"type": "file", "file": file})]
    async with (
        serving(tmp_path, script=respond) as live,
        openai.AsyncOpenAI(base_url=f"{live.url}/v1", api_key=live.token) as client,
    ):
        await client.chat.completions.create(model="writer", messages=messages)
        for message, words in (
            (user({"type": "image_url", "image_url": {"url": f"{live.url}/shot.png"}}), "not fetched"),
            (user({"type": "file", "file": {"file_id": "file-1"}}), "not fetched"),
            (user({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}), "not supported"),
            ({"role": "system", "content": [shot]}, "only text"),
        ):
            with pytest.raises(openai.BadRequestError, match=words):
                await client.chat.completions.create(model="writer", messages=[message, user(shot)])
    [request] = live.model.requests
    assert [[x.data for x in each.attachments] for each in request.messages] == [[SHOT.data], [], [BILL.data]]
