import pytest

from tests.control.harness import serving

pytestmark = pytest.mark.usefixtures("deployment")


async def test_accounts_limits_and_spending_over_http(tmp_path):
    async with serving(tmp_path) as live:

        async def post(path, **body):
            async with live.http.post(path, json=body) as response:
                return response.status, await response.json()

        acme = {"account": "acme", "limits": {"steps_per_day": 1, "time_per_run": "5m"}}
        await post("/api/submit", task="go", role="writer", id="r", session="s", **acme)
        assert (await post("/api/wait", id="r"))[1]["status"] == "completed"
        chat = {"model": "writer", "messages": [{"role": "user", "content": "go"}]}
        status, refused = await post("/v1/chat/completions", **chat, **acme)
        assert (status, refused["error"]["code"]) == (502, "budget_exceeded")

        for body, kind in (
            ({"session": "s", "account": "beta"}, "session_taken"),
            ({"id": "r"}, "id_taken"),
            ({"limits": {"active_runs": 1}}, "bad_request"),
        ):
            status, refused = await post("/api/submit", task="go", role="writer", **body)
            assert (status, refused["error"]["kind"]) == (400, kind)

        assert {each["account"] for each in (await post("/api/runs"))[1]["runs"]} == {"acme"}
        async with live.http.get("/api/spending?account=acme&days=2") as response:
            assert sum(each["steps"] for each in (await response.json())["spending"]) == 1
        assert (await post("/api/spending", until="soon"))[0] == 400
