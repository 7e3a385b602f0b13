from fastapi.testclient import TestClient

from examples import archive_research, fastapi_app
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import results_in, task_of, tools_in


async def test_the_archive_example_cites_rows_that_only_the_query_agent_saw(capsys):
    def respond(request):
        results, task = results_in(request), task_of(request)
        if "parallel_tasks" in tools_in(request):
            lookups = [{"description": year, "subagent_type": "query"} for year in ("2023", "2025")]
            if not results:
                return tool_call("parallel_tasks", tasks=lookups)
            return results[1] if results[1:] else tool_call("task", description=results[0], subagent_type="analysis")
        if not request.tools:
            return f"Fewer bad deploys. {task}"
        sql = f"SELECT group_concat('[#' || id || ']', '') FROM incidents WHERE cause = 'deploy' AND day LIKE '{task}%'"
        probes = [
            tool_call("schema"),
            tool_call("search", words="Canary"),
            tool_call("query", sql="DROP TABLE incidents"),
        ]
        return results[-1].split('":"')[-1][:-3] if results else [*probes, tool_call("query", sql=sql)]

    model = ScriptedModel(respond)
    await archive_research.main(model)
    answer = capsys.readouterr().out
    assert "[#1][#2][#4]" in answer
    assert "[#7]" in answer
    schema, search, drop, _ = next(results_in(each) for each in model.requests if len(results_in(each)) == 4)
    assert "CREATE TABLE incidents" in schema
    assert "broke checkout" in search
    assert "not authorized" in drop
    assert "broke checkout" not in str(model.requests[-1])


async def test_the_research_example_says_when_the_archive_was_never_read(capsys):
    await archive_research.main(ScriptedModel(["Incidents rose by 30%."]))
    assert "no agent read the archive" in capsys.readouterr().err


def test_the_fastapi_example_answers_after_a_restart(tmp_path):
    model = ScriptedModel(lambda request: f"about {task_of(request)}")
    with TestClient(fastapi_app.create_app(tmp_path, model)) as client:
        id = client.post("/questions", json={"text": "the sky"}).json()["id"]
        assert client.post("/questions", json={"text": " "}).status_code == 400
    with TestClient(fastapi_app.create_app(tmp_path, model)) as client:
        assert client.get(f"/questions/{id}").json()["output"] == "about the sky"
        assert client.get("/questions/none").status_code == 404
