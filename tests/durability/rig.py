"""A real daemon with work to do, for these tests and for the chaos, soak, overload and scaling benchmarks."""

import json
import os
import shutil
import tempfile
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from runtime.control import Client
from runtime.control import operations as ops
from tests.support.cli import Project
from tests.support.faultline import Faultline

# Each prompt is its role's name, which tells whose a recorded request is.
ROLES = """
[roles]
plain = { prompt = "plain", tools = [] }
sender = { prompt = "sender", tools = ["desk:send"] }
courier = { prompt = "courier", tools = ["desk:send"] }
filer = { prompt = "filer", tools = ["desk:file"] }
holder = { prompt = "holder", tools = ["desk:send_and_hold"] }
cashier = { prompt = "cashier", tools = ["desk:refund"] }
cruncher = { prompt = "cruncher", tools = ["desk:crunch"] }
exporter = { prompt = "exporter", tools = ["desk:export"] }
lead = { prompt = "lead", can_delegate = true, delegates = ["manager"] }
manager = { prompt = "manager", can_delegate = true, delegates = ["sender"] }
census = { body = "desk:count" }

[teams.desk]
roles = ["sender", "courier", "filer"]
synthesizer = "plain"
"""


class Desk(Project):
    def __init__(self, folder, service, more="", **provider):
        super().__init__(folder)
        self.service = service
        shutil.copy(Path(__file__).with_name("desk.py"), folder)
        self.write("effects", "")
        self.configure(service, ROLES + more, **provider)

    @asynccontextmanager
    async def serving(self, **popen):
        with self.daemon(**popen) as daemon:
            async with Client(self.state_dir) as client:
                yield daemon, client

    def effects(self):
        """How often each (run, role) has had its effect."""
        return Counter(tuple(line.split()) for line in (self.folder / "effects").read_text().splitlines())

    def journal_bytes(self):
        return (self.state_dir / "journal.sqlite3").stat().st_size


@contextmanager
def temporary_desk(more="", provider=None, **faultline):
    with tempfile.TemporaryDirectory() as folder, Faultline(lifetime=86400, **faultline) as service:
        yield Desk(Path(folder), service, more, **provider or {})


async def complete(client, task, **options):
    accepted = await client.perform(ops.Submit(task, **options))
    result = await client.perform(ops.Wait(accepted["id"]))
    assert result["status"] == "completed", result
    return result


def footprint(daemon):
    process = Path(f"/proc/{daemon.popen.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        "memory_mb": int(status["VmRSS"].split()[0]) / 1024,
        "threads": int(status["Threads"]),
        "descriptors": len(list((process / "fd").iterdir())),
    }


async def census(daemon, client):
    return footprint(daemon) | json.loads((await complete(client, "Count.", role="census"))["output"])


def cpu_seconds(daemon):
    fields = Path(f"/proc/{daemon.popen.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
