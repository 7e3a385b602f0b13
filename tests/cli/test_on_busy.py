import pytest

from tests.support.waiting import until_blocking


def test_a_queued_turn_is_shown_beside_the_approval_that_it_waits_behind(served):
    options = ("--role", "mailer", "--session", "turns", "--detach")
    served.run("run", "Mail Ann", "--id", "mail", *options)
    until_blocking(lambda: "Waits for approval" in served.run("show", "mail").out)

    refused = served.run("run", "Hello?", "--on-busy", "reject", *options)
    assert refused.status != 0
    assert "is busy with run mail" in refused.err
    queued = served.run("run", "Stop\x1b[2J\nthat", "--id", "stop", "--on-busy", "queue", "--json", *options).json
    assert (queued["status"], queued["behind"]) == ("running", "mail")

    for offline in ((), ("--offline",)):
        dump = served.run("dump", "--session", "turns", *offline).out
        assert "The run has 1 unread message; read it before you approve: beamtree show mail" in dump
        assert any("in_queue" in line and "run stop" in line for line in dump.splitlines())
    shown = served.run("show", "mail").out
    assert "1 unread message, which may withdraw this:\n  │ Stop" in shown
    assert "\x1b" not in shown
    assert "Queued behind run mail" in served.run("show", "stop").out
    assert "waits on approval of send_mail" in served.run("why", "stop").out

    last = served.run("run", "Never mind", "--role", "echo", "--session", "turns", "--on-busy", "interrupt")
    assert (last.status, last.out) == (0, "Never mind\n")
    assert served.run("show", "stop", "--json").json["status"] == "cancelled"


@pytest.mark.slow
def test_chat_flags_a_message_that_comes_while_its_turn_waits_for_approval(served):
    with served.terminal("chat", "--role", "mailer", "--session", "flagged") as chat:
        chat.type("Mail Ann\n")
        chat.wait_for("asks to call send_mail")
        served.run("run", "Stop", "--role", "mailer", "--session", "flagged", "--on-busy", "steer", "--detach")
        chat.wait_for("The run has 1 unread message")
    served.run("run", "End", "--role", "echo", "--session", "flagged", "--on-busy", "interrupt")
