"""What `run`, `batch` and `chat` share: submitting a task, and telling how it ended."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from runtime.control import Operations, answers
from runtime.control import operations as ops

from ._exit import ignoring
from ._terminal import one_line

UNFINISHED = ("running", "waiting")


def new_id(prefix: str = "r") -> str:
    return f"{prefix}-{secrets.token_hex(6)}"


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first error alone: when a daemon goes away, every task has the same to say."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def submit(runtime: Operations, request: ops.Submit | ops.Retry | ops.Fork) -> answers.Result:
    """Submit, and wait for as long as the runtime has no room. The request's id makes repeating it safe."""
    pause = 0.0
    while True:
        with ignoring("busy", "loop_blocked"):
            return await runtime.perform(request)
        from supervisors import Backoff  # a client needs the kernel only once it is refused

        await asyncio.sleep(pause := Backoff(0.05, 2.0, jitter=0).after(pause))


async def finished(runtime: Operations, result: answers.Result) -> answers.Result:
    return await runtime.perform(ops.Wait(result["id"])) if result["status"] in UNFINISHED else result


async def cancel_quietly(runtime: Operations, id: str) -> None:
    """Cancel a run that nobody will come back for, so that it spends no more; as far as that can be done."""
    with ignoring():
        await runtime.perform(ops.Cancel(id))


def problem_lines(result: answers.Result) -> Iterator[str]:
    """Whatever keeps this from being a whole answer, a line each."""
    error = result["error"]
    if result["status"] != "completed":
        partial = f" (`beamtree show {result['id']}` has the partial result)" if result.get("partial") else ""
        ended = _ended(result["status"], error["message"] if error else "")
        yield one_line(f"beamtree: run {result['id']} {ended}{partial}")
    for member in result["members"]:
        # A policy cancels members once their answers cannot matter, and a cause that is the run's was just told.
        cause = member["error"]["message"] if member.get("error") else ""
        if member["status"] not in ("completed", "cancelled") and not (error and cause in error["message"]):
            yield one_line(f"beamtree: member {member['name']} {_ended(member['status'], cause)}")
    for warning in result["warnings"] if result["status"] == "completed" else ():
        if warning not in (result["output"] or ""):  # else it was just read
            yield one_line(f"beamtree: warning: {warning}", 2000)


def _ended(status: str, cause: str) -> str:
    if cause.startswith("suppressed by"):
        return f"was {cause}"
    ended = {"failed": "failed", "timed_out": "timed out"}.get(status, f"was {status}")
    return f"{ended}: {cause}" if cause and not cause.endswith(ended) else ended
