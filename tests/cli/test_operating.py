import pytest

from tests.cli.conftest import TOOLS
from tests.cli.test_run import AS_TEXT, HOSTILE, wait_for_tool
from tests.support.faultline import answer
from tests.support.waiting import until_blocking


@pytest.fixture
def waiting(served, request):
    """The name of a session, and of its run, whose agent sits in a tool until the file "go" appears."""
    name = request.node.name[-40:]
    assert served.run("run", "secret task", "--role", "waiter", "--session", name, "--id", name, "--detach").out == (
        f"{name}\n"
    )
    wait_for_tool(served)
    yield name
    served.run("cancel", name)


def line_of(code):
    return f"my_tools.py:{TOOLS[: TOOLS.index(code)].count(chr(10)) + 1}"


def agent_of(project, session):
    actors = project.run("dump", "--json", "--session", session, "--role", "waiter").json["actors"]
    return actors[0] if actors else {}


def test_kill_shows_in_the_restart_count_and_the_run_still_completes(served, waiting):
    tree = served.run("dump").out
    assert tree.startswith("_runtime/_root/0")
    assert f"└─ {waiting}/waiter/0  tool  tool wait_for_go" in tree
    assert agent_of(served, waiting)["restarts"] == 0
    assert "that agent has ended" in served.run("kill", f"{waiting}/waiter/0", "--run", "earlier").err
    assert served.run("kill", f"{waiting}/waiter/0", "--run", waiting).status == 0
    until_blocking(lambda: agent_of(served, waiting)["restarts"] == 1)
    assert "1 restart  last exit: killed" in served.run("dump").out
    served.write("go", "")
    assert served.run("run", "secret task", "--id", waiting).out == answer("secret task") + "\n"


def test_dump_as_json_has_the_promised_fields(served, waiting):
    dump = served.run("dump", "--json").json
    fields = {"session", "role", "index", "status", "mailbox", "capacity", "restarts", "waiting_on"}
    assert all(fields <= actor.keys() for actor in dump["actors"])
    assert {"name": "main", "breaker": "closed", "in_flight": 0, "queued": 0}.items() <= dump["providers"][0].items()


def test_prompts_are_hidden_unless_asked_for(served, waiting):
    for command in (["dump"], ["why", f"{waiting}/waiter/0"], ["runs"]):
        assert "secret task" not in served.run(*command).out
        assert "secret task" in served.run(*command, "--prompts").out


def test_stuck_and_why_lead_to_the_line_in_the_hung_tool(served, waiting):
    assert served.run("dump", "--stuck", "--stuck-after", "1h").out.startswith("nothing is stuck")
    assert f"{waiting}/waiter/0  tool  STUCK" in served.run("dump", "--stuck", "--stuck-after", "0").out
    why = served.run("why", f"{waiting}/_coordinator/0").out
    assert f"└─ {waiting}/waiter/0" in why
    assert f"{line_of('asyncio.sleep')} in wait_for_go" in why


def test_why_takes_a_runs_id(served, waiting):
    assert served.run("why", waiting).out.startswith(f"{waiting}/waiter/0 waits on tool wait_for_go")
    served.run("cancel", waiting)
    ended, unknown = served.run("why", waiting), served.run("why", "desk/triage")
    assert (ended.status, "has no agent at work (cancelled)" in ended.err) == (2, True)
    assert (unknown.status, "neither a key" in unknown.err) == (2, True)


def test_dump_names_the_line_that_blocks_the_loop(served):
    served.run("run", "hi", "--role", "freezer", "--session", "frozen", "--id", "frozen", "--detach")
    try:
        until_blocking(
            lambda: "by frozen/freezer/0 at" in (out := served.run("dump").out) and line_of("time.sleep") in out
        )
    finally:
        served.write("go", "")
    assert served.run("run", "hi", "--id", "frozen").status == 0


@pytest.mark.slow
def test_run_waits_for_a_blocked_loop_and_says_why(served):
    served.run("run", "hi", "--role", "freezer", "--detach")
    try:
        until_blocking(lambda: "has blocked the event loop" in served.run("cancel", "nothing").err)
        with served.start("run", "later", "--role", "echo") as process:
            until_blocking(lambda: "waiting, since" in process.err)
            served.write("go", "")
            finished = process.wait()
    finally:
        served.write("go", "")
    assert (finished.status, finished.out) == (0, "later\n")


def test_a_suppression_shows_in_dump_until_it_is_released(served, waiting):
    assert served.run("suppress", f"{waiting}/waiter/0", "--reason", "too dear", "--turns", "2").status == 0
    assert "suppressed by operator, 2 turns left: too dear" in served.run("dump").out
    assert served.run("release", "waiter/0", "--session", waiting).status == 0
    assert "suppressed" not in served.run("dump").out


def test_a_suppression_shows_in_dump_when_its_target_is_not_running(served):
    served.run("suppress", "critic", "--session", "paused", "--reason", "later")
    assert "critic is suppressed by operator, 3 turns left: later" in served.run("dump", "--session", "paused").out
    refused = served.run("run", "hi", "--role", "critic", "--session", "paused")
    assert (refused.status, "was suppressed" in refused.err) == (1, True)
    served.run("release", "critic", "--session", "paused")


@pytest.mark.parametrize("to", ["--key={}/waiter/0", "--session={}", "--run={}"], ids=["key", "session", "run"])
def test_a_message_reaches_the_agent(served, waiting, to):
    assert served.run("send", "think again", to.format(waiting)).status == 0
    served.write("go", "")
    assert served.run("run", "ignored", "--id", waiting).out == answer("think again") + "\n"


def test_cancel_ends_the_run_and_says_if_it_came_too_late(served, waiting):
    assert served.run("cancel", waiting).out == f"cancelled run {waiting}\n"
    attached = served.run("run", "secret task", "--id", waiting)
    assert (attached.status, attached.err) == (1, f"beamtree: run {waiting} was cancelled\n")
    served.run("run", "x", "--role", "echo", "--id", "done")
    assert served.run("cancel", "done").out == "run done had already ended: completed\n"


def test_restarting_a_session_loses_no_run(served, waiting):
    assert served.run("restart", f"{waiting}/_session/0").status == 0
    served.write("go", "")
    assert served.run("run", "x", "--id", waiting).out == answer("secret task") + "\n"
    assert "dead_letters" in served.run("dead-letters", "--json").json


def test_a_denied_call_is_not_run(served):
    served.run("run", "hi", "--role", "mailer", "--id", "denied", "--detach")
    until_blocking(lambda: "Waits for approval of call" in served.run("show", "denied").out)
    assert served.run("deny", "denied", "--reason", "not today").status == 0
    assert served.run("run", "hi", "--id", "denied").status == 0
    assert served.run("events", "--run", "denied", "--type", "tool_started").out == ""


def test_a_call_is_approved_with_other_arguments_once_they_are_valid(served):
    served.run("run", "hi", "--role", "mailer", "--id", "changed", "--detach")
    until_blocking(lambda: "Waits for approval of call" in served.run("show", "changed").out)
    for bad, why in (("to=Bo", "a JSON object"), ('{"to": 7}', "to: Input should be a valid string")):
        refused = served.run("approve", "changed", "--arguments", bad)
        assert (refused.status, why in refused.err) == (2, True)
    assert served.run("approve", "changed", "--arguments", '{"to": "Bo"}').status == 0
    assert 'Approved with changed arguments: send_mail({"to": "Bo"})' in served.run("show", "changed").out


def test_following_a_run_ends_with_it(served, waiting):
    with served.start("events", "--follow", "--run", waiting, "--json") as following:
        until_blocking(lambda: served.run("kill", f"{waiting}/waiter/0") and following.out)
        served.run("cancel", waiting)
        finished = following.wait()
    assert (finished.status, finished.json_lines[-1]["type"]) == (0, "run_finished")


def test_escape_codes_show_as_text_in_every_listing(served):
    served.run("run", HOSTILE, "--role", "waiter", "--session", HOSTILE, "--id", "hostile", "--detach")
    wait_for_tool(served)
    commands = ["dump --prompts", "runs --prompts", "events", "show hostile", "show hostile --markdown"]
    for command in [*map(str.split, commands), ["why", f"{HOSTILE}/waiter/0"]]:
        out = served.run(*command).out
        assert AS_TEXT in out
        assert not {"\x1b", "\x07", "\x9b"} & set(out)
    assert "\x9b" not in served.run("dump", "--json").out
    served.run("cancel", "hostile")


def test_show_gives_each_agent_and_each_depth_its_figures(served, service):
    service.control(tool="task")
    served.run("run", 'say "hi" <b>]', "--role", "lead", "--id", "shown")
    lead, critic = served.run("show", "shown", "--json").json["agents"]
    tokens = [agent["usage"]["input_tokens"] + agent["usage"]["output_tokens"] for agent in (lead, critic)]
    lines = served.run("show", "shown").out.splitlines()
    assert lines[3].startswith("lead/0  completed")
    assert lines[4].startswith("└─ critic/0  completed")
    assert f"{tokens[1]} tokens  ${critic['usage']['cost']:.4f}" in lines[4]
    assert [(row[0], row[1], row[3]) for row in map(str.split, lines[7:9])] == [
        ("0", "1", f"{tokens[0]:,}"),
        ("1", "1", f"{tokens[1]:,}"),
    ]
    chart = served.run("show", "shown", "--mermaid").out
    assert 'run --> a0["lead/0<br>say #34;hi#34; #60;b#62;#93;<br>' in chart
    assert 'a0 --> a1["critic/0<br>' in chart
    assert '| say "hi" \\<b\\>\\] |' in served.run("show", "shown", "--markdown").out
