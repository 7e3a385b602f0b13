"""A running Toolbox, and ways to watch real processes."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

from registry import Key, Registry
from runtime.tools import Toolbox, ToolContext
from supervisors import supervise
from tests.support.waiting import until

CONTEXT = ToolContext("s1", "r1", Key("s1", "worker", 0), "call_1")


@dataclass
class Bench:
    toolbox: Toolbox
    registry: Registry

    async def call(self, spec, before_start=None, /, **arguments):
        (tool,) = (await self.toolbox.resolve([spec])).values()
        return await self.toolbox.run(tool, json.dumps(arguments), CONTEXT, before_start)

    def actors(self, role):
        return list(self.registry.snapshots(role=role))


@asynccontextmanager
async def running(mcp=None, search_path=None):
    registry = Registry()
    toolbox = Toolbox(mcp or {}, registry, search_path)
    async with supervise(toolbox.child_spec(), registry):
        yield Bench(toolbox, registry)


async def pids_in(marker):
    await until(lambda: marker.exists() and marker.read_text().endswith("\n"))
    return [int(word) for word in marker.read_text().split()]
