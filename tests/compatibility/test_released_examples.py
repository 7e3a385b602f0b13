"""Every example of the released manual runs unchanged."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from runtime.config import load_config
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import results_in, task_of, tools_in
from tests.support.forks import run_python

TEXT = Path(__file__).with_name("released-examples.txt").read_text()


def blocks(language):
    return dict(re.findall(rf"^## (\S+)\n```{language}\n(.*?)^```", TEXT, re.M | re.S))


@pytest.mark.slow
@pytest.mark.parametrize("name", blocks("python"))
def test_a_script_prints_what_its_comments_say(name, tmp_path):
    (tmp_path / "example.py").write_text(code := blocks("python")[name])
    ran = run_python("example.py", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert [each for each in re.findall(r"^\s*print\(.*\)  # (.+)$", code, re.M) if each not in ran.stdout] == []


@pytest.mark.parametrize("name", blocks("toml"))
def test_a_config_loads(name, tmp_path):
    (tmp_path / "beamtree.toml").write_text(blocks("toml")[name])
    assert load_config(tmp_path / "beamtree.toml").model_fields_set - {"path"}


@pytest.fixture
def program(tmp_path):
    def load(name):
        (path := tmp_path / f"{name}.py").write_text(blocks("program")[name])
        return SimpleNamespace(**runpy.run_path(str(path)))

    return load


async def test_the_bank_keeps_its_balance_across_a_crash(program, capsys):
    await program("plain_otp").main()
    assert "after the restart, a third is 20" in capsys.readouterr().out


async def test_the_incident_suppresses_its_workers_for_three_turns(program, capsys):
    await program("incident").main(ScriptedModel(lambda request: "Back to work."))
    said = re.findall(r"^  deployer: (.*)", capsys.readouterr().out, re.M)
    assert said == ["suppressed by strategist/0: change freeze"] * 3 + ["Back to work."]


async def test_the_life_coaches_are_ranked(program, capsys):
    def respond(request):
        name = re.search(r"the specialist (\w+)", request.system)[1]
        conflicts = [{"domain": "career", "description": "Hours", "severity": "high"}] if name == "wellness" else []
        advice = [{"title": f"Mind your {name}", "priority": 9 if conflicts else 5}]
        return {"analysis": "Looked.", "recommendations": advice, "conflicts_with_other_domains": conflicts}

    await program("life_coach").main(ScriptedModel(respond))
    printed = capsys.readouterr().out
    assert "career has a higher priority than wellness (4 over 2)" in printed
    assert "1. Mind your career" in printed


async def test_the_archive_is_read_by_a_subagent(program, capsys):
    def respond(request):
        if results := results_in(request):
            return results[0]
        if "task" in tools_in(request):
            return tool_call("task", description="Find the canary.", subagent_type="query")
        return tool_call("search", words="Canary")

    await program("archive_research").main(ScriptedModel(respond))
    assert "broke checkout" in capsys.readouterr().out


def test_the_web_app_answers_after_a_restart(program, tmp_path):
    create_app, model = program("fastapi_app").create_app, ScriptedModel(lambda request: f"about {task_of(request)}")
    with TestClient(create_app(tmp_path / "state", model)) as client:
        id = client.post("/questions", json={"text": "the sky"}).json()["id"]
    with TestClient(create_app(tmp_path / "state", model)) as client:
        assert client.get(f"/questions/{id}").json()["output"] == "about the sky"
