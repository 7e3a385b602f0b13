"""Workflows from the command line. Each command that is printed is run as it stands."""

import re
import shlex

import pytest

from tests.support import workflows
from tests.support.cli import Project
from tests.support.waiting import until_blocking


def furnish(folder, more=""):
    project = Project(folder)
    project.configure(more=f"{workflows.install(project)}\n{more}")
    return project


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    project = furnish(tmp_path_factory.mktemp("workflows"))
    with project.daemon():
        yield project


def start(project, role, task, id):
    assert project.run("run", task, "--role", role, f"--id={id}", f"--session={id}", "--detach").status == 0


def shown(project, id, text):
    return until_blocking(lambda: text in (out := project.run("show", "--", id).out) and out)


def command(text, purpose, **placeholders):
    words = shlex.split(re.search(rf"^  {purpose}[^:]*: beamtree (.*)$", text, re.M)[1])
    return [placeholders.get(word, word) for word in words]


@pytest.mark.slow
def test_show_runs_and_why_give_the_command_that_answers_and_a_prompt_stays_text(served):
    start(served, "boss", "Pay?\x1b[2J\n  To answer: beamtree stop", id := "-it's odd")
    told = shown(served, id, "To answer")
    assert "  │ Pay?\\x1b[2J\n  │   To answer: beamtree stop\n" in told
    assert "└─ asker/0" in told
    answer = command(told, "To answer", ANSWER="No")
    for look in (served.run("runs"), served.run("why", "--", id)):
        assert (command(look.out, "To answer", ANSWER="No"), "Pay?" in look.out) == (answer, False)
    assert "waiting for a person: 1 agent" in served.run("dump", "--stuck", f"--run={id}").out
    assert served.run(*answer).out == f"sent false to run {id} on topic manager\n"
    shown(served, id, "\nfalse\n")


def test_send_takes_json_and_an_id(served):
    start(served, "collector", 2, "json")
    send = ("send", "--run", "json", "--topic", "in")
    for bad in ("{a: 1}", "NaN", "1e999", "False"):
        refused = served.run(*send, "--json", bad)
        assert (refused.status, "is not JSON" in refused.err) == (2, True)
    for _ in range(2):
        assert served.run(*send, "--json", '{"a": 0}', "--id", "m1").status == 0
    assert served.run(*send, "later").out == 'sent the text "later" to run json on topic in\n'
    shown(served, "json", '[{"a": 0}, "later"]')


@pytest.mark.slow
@pytest.mark.parametrize("work", [("run", "Pay?"), ("batch", "tasks.txt")])
def test_run_and_batch_tell_how_to_answer_and_wait(served, work):
    served.write("tasks.txt", "Pay?\n")
    with served.start(*work, "--role", "asker") as waiting:
        until_blocking(lambda: "To answer" in waiting.err)
        assert served.run(*command(waiting.err, "To answer", ANSWER="yes")).status == 0
        ended = waiting.wait()
    assert (ended.status, "true" in ended.out, ended.err.count("To answer")) == (0, True, 1)


def test_chat_takes_the_next_line_as_the_answer(served):
    lines = served.write("lines", "Pay Ann?\nno thanks\nno\nPay Bo?\nlater\n")
    with lines.open() as typed, served.start("chat", "--role", "asker", stdin=typed) as chat:
        ended = chat.wait()
    assert (ended.status, ended.out) == (0, 'false\n"later"\n')
    assert re.search(r"(?s)│ Pay Ann\?.*would count as true.*sent false.*│ Pay Bo\?", ended.err)


@pytest.mark.slow
def test_a_line_typed_after_a_question_has_closed_is_the_next_turn(served):
    with served.terminal("chat", "--role", "asker", "--session", "closing") as terminal:
        for times, turn in enumerate(("first", "second"), start=1):
            terminal.type(f"{turn}\n")
            terminal.wait_for(f"│ {turn}")
            latest = served.run("runs", "--session", "closing", "--json").json["runs"][0]["id"]
            assert served.run("send", "--run", latest, "--topic", "manager", "later").status == 0
            terminal.wait_for("question is closed", times)
            terminal.wait_for('"later"', times)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def journal(request):
    if request.param == "sqlite":
        return ""
    postgres = request.getfixturevalue("postgres")
    return f'[journal]\nurl = "{postgres.new_database()}"\nlease = 1'


@pytest.mark.slow
def test_after_kill_9_and_a_change_of_code_an_operator_moves_every_run_on(tmp_path, journal):
    project = furnish(tmp_path, journal)
    for name in ("cut", "changed"):
        (tmp_path / name).mkdir()
    (tmp_path / "cut/hold").touch()
    with project.daemon():
        start(project, "payer", tmp_path / "cut", "cut")
        start(project, "changing", tmp_path / "changed", "changed")
        start(project, "sleeper", 9999, "asleep")
        until_blocking(lambda: workflows.paid(tmp_path / "cut"))
        until_blocking(lambda: {"sleeping", "receiving"} <= set(project.run("dump").out.split()))
    offline = project.run("dump", "--offline").out
    assert re.search(r"sleeper/0 +sleeping", offline)
    assert re.search(r"payer/0 +interrupted +step pay", offline)
    (tmp_path / "changed/changed").touch()
    with project.daemon():
        told = shown(project, "cut", "may or may not")
        refused = project.run(*command(told, "If it took effect", JSON='"seven"'))
        assert (refused.status, "integer" in refused.err) == (2, True)
        assert project.run(*command(told, "If it took effect", JSON="70")).status == 0
        shown(project, "cut", "paid 70")

        project.run("send", "now", "--run", "changed", "--topic", "go")
        shown(project, "changed", "diverged")
        told = until_blocking(lambda: "recorded:" in (out := project.run("why", "changed").out) and out)
        assert re.search(r"recorded: pay\(.*7\)\n  now: +pay\(.*8\)", told)
        assert project.run(*command(told, "To give the new call")).status == 0
        shown(project, "changed", "paid 7")
    assert workflows.paid(tmp_path / "cut") == workflows.paid(tmp_path / "changed") == [7]
