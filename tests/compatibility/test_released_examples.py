"""Every example of the released manual runs unchanged."""

import os
import re
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from runtime.config import load_config
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import results_in, task_of, tools_in
from tests.support.faultline import answer
from tests.support.forks import run_python

TEXT = Path(__file__).with_name("released-examples.txt").read_text()
READY = "until grep -q daemon.ready daemon.log; do sleep 0.05; done; : > daemon.log\n"
READERS_PART = {  # what the manual's prose has its reader do after a block
    "first-steps-sh-4": READY,
    "first-steps-sh-5": "until beamtree why t8 | grep -q desk.py; do sleep 0.05; done\n",
    "first-steps-sh-9": READY,
    "first-steps-sh-10": "echo notes > notes.txt; echo task > tasks.txt\n",
    "commands-sh-2": "cat results.jsonl; mkdir new; cd new\n",
}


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


@pytest.mark.slow
@pytest.mark.timeout(180)  # some twenty processes, none of them a fork
def test_the_commands_can_be_typed_into_one_shell(tmp_path, faultline):
    faultline.control(tool_rounds=1)
    script = "".join(code + READERS_PART.get(name, "") for name, code in blocks("sh").items())
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "HOME": str(tmp_path),
        "XDG_STATE_HOME": str(tmp_path),
        "OPENAI_BASE_URL": faultline.openai_url,
    }
    command = ["bash", "-ec", script]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, process_group=0) as shell:
        try:
            printed = shell.communicate()[0].decode()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, printed
    promised = [
        answer("Triage ticket 7"),
        "desk.py:11 in read_ticket",
        "1 restart",
        "desk/triage/0  interrupted",
        answer("Triage ticket 8"),
        "run t8  completed",
        answer("notes\n"),
        answer("task"),
        "beamtree.toml is valid",
    ]
    assert re.search(".*".join(map(re.escape, promised)), printed, re.S), printed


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
