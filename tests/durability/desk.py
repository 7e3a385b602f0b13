"""A user's own code, which the daemon under test loads from beside its config."""

import asyncio
import os
import sys
import time
from pathlib import Path

from runtime import ToolContext, tool


def _leave_trace(context: ToolContext) -> None:
    with Path("effects").open("a") as effects:
        effects.write(f"{context.run} {context.key.role}\n")


def send(text: str, context: ToolContext) -> str:
    """An effect that must not happen twice. The pauses leave room for a kill on either side of it."""
    time.sleep(0.01)
    _leave_trace(context)
    time.sleep(0.01)
    return "sent"


@tool(idempotent=True)
async def file(text: str, context: ToolContext) -> str:
    """An effect that may be repeated, and must not be left out."""
    await asyncio.sleep(0.01)
    _leave_trace(context)
    await asyncio.sleep(0.01)
    return "filed"


refund = tool(send, name="refund", approval=True)


async def send_and_hold(text: str, context: ToolContext) -> str:
    """Stays in mid-call until there is a file named `go`."""
    _leave_trace(context)
    while not Path("go").exists():
        await asyncio.sleep(0.01)
    return "sent"


@tool(isolate="process")
def crunch(text: str) -> int:
    return os.getpid()


async def export(text: str) -> str:
    """More than a model is shown at once."""
    return text * 2500


async def count(task: str) -> dict[str, int]:
    return {"tasks": len(asyncio.all_tasks()), "python_blocks": sys.getallocatedblocks()}
