"""The support desk under `uvicorn --workers 3`, on an empty database, with only its URL set."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2 as httpx
import pytest

from tests.support.cli import Project
from tests.support.waiting import until_blocking

ROOT = Path(__file__).parents[2]


@contextmanager
def uvicorn(folder, url):
    """Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--workers 3 --fd {listener.fileno()} --timeout-keep-alive 120 --timeout-worker-healthcheck 120"
        command = [sys.executable, "-m", "uvicorn", "--factory", "tests.docs.desk_server:worker", *options.split()]
        environment = os.environ | {"JOURNAL_URL": url, "PYTHONPATH": str(ROOT)}
        with subprocess.Popen(
            command, cwd=folder, env=environment, pass_fds=[listener.fileno()], start_new_session=True
        ) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                os.killpg(server.pid, signal.SIGKILL)


def one_client_for_each_worker(address, stack):
    """By pid. A connection stays with the worker that accepted it."""
    clients, limits = {}, httpx.Limits(keepalive_expiry=120)

    def found_all():
        options = {"cookies": {"key": "acme-staff"}, "timeout": 60, "limits": limits, "trust_env": False}
        client = httpx.Client(base_url=address, verify=False, **options)
        if clients.setdefault(int(client.get("/nobody/messages").headers["x-pid"]), client) is client:
            stack.callback(client.close)
        else:
            client.close()
        return len(clients) == 3

    until_blocking(found_all)
    return clients


def events(client, path):
    with client.stream("GET", f"{path}/events") as response:
        for line in response.iter_lines():
            if line.startswith("data:"):
                yield json.loads(line.removeprefix("data:"))


def answer(client, path):
    return [each for each in events(client, path) if each["type"] == "agent_finished"][-1]["data"]["output"]


@pytest.mark.postgres
@pytest.mark.timeout(180)
def test_three_workers_act_as_one_and_the_commands_outlive_the_one_that_they_reached(tmp_path, url):
    project = Project(tmp_path)

    def write(client, path, text):
        assert client.put(path, json={"text": text}).status_code == 202

    def ask_for_refund(client, customer):
        write(client, f"/{customer}/messages/1", "Refund order 7")
        [call] = until_blocking(lambda: project.run("show", f"acme/{customer}/1", "--json").json["approvals"])
        return {"call_id": call["id"]}

    def dump(*options):
        return project.run("dump", "--json", *options).json

    with uvicorn(tmp_path, url) as address, ExitStack() as stack:
        workers = one_client_for_each_worker(address, stack)
        until_blocking(lambda: {each["pid"] for each in dump()["replicas"]} == set(workers))
        tree = dump()
        [reached] = [each["pid"] for each in tree["replicas"] if each["name"] == tree["replica"]]
        first, (second, third) = workers[reached], [workers[pid] for pid in workers if pid != reached]

        for number, client in enumerate((first, second, third, first)):
            write(client, f"/ann/messages/{number}", f"Turn {number}")
        assert answer(second, "/ann/messages/3").endswith("Turn 0 / Turn 1 / Turn 2 / Turn 3")

        call = ask_for_refund(second, "bob")
        bobs = dump("--session", "acme/bob")
        assert bobs["owner"] not in (None, bobs["replica"])
        assert [each["needs"] for each in bobs["actors"] if each["role"] == "support"] == ["approval"]
        assert third.post("/bob/messages/1/approve", json=call).status_code == 200
        assert answer(first, "/bob/messages/1") == "Noted: Refunded 500."

        call = ask_for_refund(first, "cat")
        assert dump("--session", "acme/cat")["owner"] == tree["replica"]
        os.kill(reached, signal.SIGKILL)
        assert dump()["replica"] != tree["replica"]
        assert second.post("/cat/messages/1/approve", json=call).status_code == 200
        assert answer(third, "/cat/messages/1") == "Noted: Refunded 500."
        until_blocking(lambda: reached not in {each["pid"] for each in dump()["replicas"]})

    paid = (tmp_path / "payments").read_text().splitlines()
    assert paid == [f"acme refunds 500 to {customer} for order 7" for customer in ("bob", "cat")]
