import pytest

from tests.support.cli import Project
from tests.support.faultline import Faultline

TOOLS = """
import asyncio
import pathlib
import time

from runtime import tool

HERE = pathlib.Path(__file__).parent

def lookup(city: str) -> str:
    with (HERE / "calls").open("a") as calls:
        calls.write(city + "\\n")
    print("a tool's own chatter")
    return city

@tool(idempotent=True)
async def wait_for_go() -> str:
    (HERE / "waiting").touch()
    while not (HERE / "go").exists():
        await asyncio.sleep(0.01)
    return "go"

async def freeze() -> str:
    while not (HERE / "go").exists():
        time.sleep(0.01)
    return "go"

@tool(approval=True)
def send_mail(to: str) -> str:
    return "sent"

async def echo(task: str) -> str:
    return task

async def idle(task: str) -> str:
    (HERE / f"{task}.waiting").touch()
    while not (HERE / task).exists():
        await asyncio.sleep(0.01)
    return task

async def broken(task: str) -> str:
    from runtime import BeamtreeError
    raise BeamtreeError("no_luck", "it was not to be")
"""
ROLES = """
[providers.main.models.m]
input_price = 3
output_price = 15
[roles]
clerk.tools = ["my_tools:lookup"]
waiter.tools = ["my_tools:wait_for_go"]
freezer.tools = ["my_tools:freeze"]
mailer.tools = ["my_tools:send_mail"]
echo.body = "my_tools:echo"
idler.body = "my_tools:idle"
broken.body = "my_tools:broken"
lead = {can_delegate = true, delegates = ["critic"], level = 10}
[teams]
limping.roles = ["critic", "broken"]
"""


def furnish(folder, service, **provider):
    project = Project(folder)
    project.write("my_tools.py", TOOLS)
    project.configure(service, ROLES, **provider)
    return project


@pytest.fixture(scope="package")
def shared_service():
    with Faultline() as service:
        yield service


@pytest.fixture
def service(shared_service):
    shared_service.control(reset=True, tool_rounds=1, tool="", latency=0, chunk_delay=0)
    return shared_service


@pytest.fixture
def project(tmp_path, service):
    """With no daemon."""
    return furnish(tmp_path, service)


@pytest.fixture(scope="package")
def shared_daemon(tmp_path_factory, shared_service):
    project = furnish(tmp_path_factory.mktemp("served"), shared_service)
    with project.daemon():
        yield project


@pytest.fixture
def served(shared_daemon, service):
    """A project whose daemon is up. The tests share it, since it takes a second to start."""
    for name in ("go", "waiting", "calls"):
        (shared_daemon.folder / name).unlink(missing_ok=True)
    return shared_daemon
