"""Requests to a runtime in another process, as lines of JSON on its stdin and stdout, which no fault cuts."""

import asyncio
import itertools
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
_LONGEST_LINE = 1 << 26
_FOREIGN_SETTINGS = ("OPENAI_", "ANTHROPIC_", "BEAMTREE_", "OTEL_", "PG")


async def serve(operations):
    """Answer each request with that method of `operations`, until stdin ends. Those still open are cancelled."""

    async def answer(id, op, args):
        try:
            outcome = {"value": await getattr(operations, op)(**args)}
        except Exception as error:
            outcome = {"error": getattr(error, "kind", type(error).__name__), "message": str(error)}
        print(json.dumps([id, outcome]), flush=True)

    requests, tasks = asyncio.StreamReader(), set()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(requests), sys.stdin)
    async for line in requests:
        tasks.add(task := asyncio.create_task(answer(*json.loads(line))))
        task.add_done_callback(tasks.discard)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Process:
    """The other end. It works in `folder`, and its stderr is the file NAME.log there."""

    def __init__(self, name, child):
        self.name = name
        self.child = child
        self._ids = itertools.count()
        self._open = {}
        self.ended = asyncio.create_task(self._read())

    @classmethod
    async def start(cls, name, module, *args, folder, url, within=()):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(_FOREIGN_SETTINGS)}
        with (folder / f"{name}.log").open("w") as log:
            child = await asyncio.create_subprocess_exec(
                *(*within, sys.executable, "-m", module, *map(str, args)),
                cwd=folder,
                env=inherited | {"PYTHONPATH": str(ROOT), "REPLICA": name, "JOURNAL_URL": url},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                limit=_LONGEST_LINE,
            )
        return cls(name, child)

    def ask(self, op, **args):
        """A future of `{"value": ...}` or `{"error": kind, "message": ...}`; or of None, if the process ends first."""
        outcome = asyncio.get_running_loop().create_future()
        if self.ended.done():
            outcome.set_result(None)
        else:
            self._open[id := next(self._ids)] = outcome
            self.child.stdin.write(json.dumps([id, op, args]).encode() + b"\n")
        return outcome

    async def kill(self):
        with suppress(ProcessLookupError):
            self.child.kill()
        await asyncio.shield(self.ended)

    async def _read(self):
        """Returns the exit status."""
        while (line := await self.child.stdout.readline()).endswith(b"\n"):
            id, outcome = json.loads(line)
            if not (waiter := self._open.pop(id)).done():
                waiter.set_result(outcome)
        status = await self.child.wait()
        for waiter in self._open.values():
            if not waiter.done():
                waiter.set_result(None)
        return status
