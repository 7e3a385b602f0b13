import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from registry import Key, Registry
from runtime.providers.local import LocalServer, LocalSettings, local_server_spec
from supervisors import Portal, Supervisor, supervise


class Served:
    KEY = Key("test", "local", 0)

    def __init__(self):
        self.registry = Registry()
        self.server = self.registry.via(self.KEY, LocalServer)

    async def endpoint(self):
        return await self.server.call(LocalServer.endpoint, timeout=None)

    def snapshot(self):
        return self.registry.snapshot(self.KEY)


@asynccontextmanager
async def serving(settings):
    served = Served()
    async with supervise(Supervisor.spec(None, [local_server_spec(settings, Served.KEY)]), served.registry):
        yield served


@pytest.fixture
def serve():
    return serving


@pytest.fixture(scope="module")
def local_endpoint():
    """The real default model, running. It is downloaded into the user's cache folder if it is not there."""
    with Portal(serving(LocalSettings())) as portal:
        yield portal.call(portal.value.endpoint)


class FakeOllama:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        program = folder / "ollama"
        program.write_text(f"#!{sys.executable} -S\n{Path(__file__).with_name('fake_ollama.py').read_text()}")
        program.chmod(0o755)

    def calls(self, command):
        calls = map(json.loads, (self.folder / "calls.jsonl").read_text().splitlines())
        return [call["env"] for call in calls if call["command"] == command]


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    fake = FakeOllama(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(fake.folder), prepend=os.pathsep)
    return fake
