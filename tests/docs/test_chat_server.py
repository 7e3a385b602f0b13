"""The chat example, as a user runs it: from its config alone, under `python -m runtime`."""

import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.cli import Project
from tests.support.waiting import until_blocking

EXAMPLE = Path(__file__).parents[2] / "examples" / "chat"
SOURCE = (EXAMPLE / "chat_server.py").read_text()


class Chatter:
    def __init__(self, stack, port, nick, room, *, small_window=False):
        self.socket = stack.enter_context(socket.socket())
        self.socket.settimeout(30)
        if small_window:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.socket.connect(("127.0.0.1", port))
        self.lines = stack.enter_context(self.socket.makefile(encoding="utf-8"))
        self.say(f"/nick {nick}\n/join {room}")
        self.before = list(iter(self.hear, f"* you are in {room}"))

    def say(self, text):
        self.socket.sendall(f"{text}\n".encode())

    def hear(self):
        line = self.lines.readline()
        assert line, "the server hung up"
        return line.removesuffix("\n")


def row(project, key):
    return next(each for each in project.run("dump", "--json").json["actors"] if each["key"] == key)


@pytest.mark.slow
def test_the_chat_server_outlives_kills_and_a_hung_connection_is_found(tmp_path):
    project = Project(tmp_path)
    project.write("beamtree.toml", (EXAMPLE / "beamtree.toml").read_text().replace("4000]", "0]"))
    project.write("chat_server.py", SOURCE)
    assert project.run("check").out.endswith("3 actors\n")
    with project.daemon() as daemon, ExitStack() as stack:
        port = row(project, "app/listener/0")["port"]
        ann, bob, eve = (Chatter(stack, port, *each) for each in (("ann", "tea"), ("bob", "tea"), ("eve", "jam")))
        ann.say("hello \x1b[2J")
        eve.say("anyone?")
        assert (ann.hear(), bob.hear(), eve.hear()) == ("ann: hello [2J", "ann: hello [2J", "eve: anyone?")

        assert project.run("kill", "rooms/tea/0").status == 0
        bob.say("still here")
        assert (ann.hear(), bob.hear()) == ("bob: still here", "bob: still here")
        assert [row(project, f"rooms/{name}/0")["restarts"] for name in ("tea", "jam")] == [1, 0]

        assert project.run("kill", "app/listener/0").status == 0
        port = until_blocking(lambda: row(project, "app/listener/0").get("port"))
        deaf = Chatter(stack, port, "deaf", "tea", small_window=True)
        assert deaf.before[-1] == "bob: still here"
        crashes = project.run("events", "--type", "actor_crashed", "--json").json_lines
        assert [(each["key"], each["data"]["action"]) for each in crashes] == [
            ("rooms/tea/0", "restarted"),
            ("app/listener/0", "restarted"),
        ]

        for _ in range(400):  # more than the socket's buffers and the connection's mailbox hold
            ann.say("x" * 50_000)
            assert len(ann.hear()) == len(bob.hear()) == 50_005
        [hung] = until_blocking(lambda: project.run("dump", "--stuck", "--stuck-after", "0.5", "--json").json["actors"])
        assert (hung["nick"], hung["mailbox"], hung["parent"]) == ("deaf", 100, "app/connections/0")
        line = SOURCE[: SOURCE.index("self.writer.drain()")].count("\n") + 1
        why = project.run("why", hung["key"]).out
        assert why.startswith(f"{hung['key']} is handling Connection.write, at {tmp_path}/chat_server.py:{line} ")
        assert "Connection.read" not in why
        assert project.run("dump", "--top", "mailbox").out.splitlines()[1].split()[:3] == ["100/100", "0", hung["key"]]
        inside = project.run("inspect", hung["key"]).out
        assert ("cast Connection.write(<str>)" in inside, "room tea" in inside, "xxx" in inside) == (True, True, False)

        with project.start("trace", "rooms/jam/0", "--count", 1, "--prompts") as tracing:
            until_blocking(lambda: "tracing" in tracing.err)
            eve.say("psst")
            assert "call Room.say('eve: psst') from _unnamed/Connection/" in tracing.wait().out

        assert project.run("kill", hung["key"]).status == 0
        assert project.run("dump", "--stuck", "--stuck-after", "0.5").out.startswith("nothing is stuck")
        assert project.run("stop").status == 0
        assert (daemon.wait().status, ann.lines.readline()) == (0, "")
