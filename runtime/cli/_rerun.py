"""`retry` and `fork`: a new run from a finished one, watched as `run` watches one."""

from __future__ import annotations

from functools import partial
from typing import Any

from runtime.control import Operations, answers
from runtime.control import operations as ops

from ._exit import CommandError, Status, kind_of
from ._hosting import with_runtime
from ._paths import Paths
from ._request import UNFINISHED, submit
from ._request import new_id as any_id
from ._run import RunWatcher, print_accepted, print_result
from ._terminal import note, one_line, tell


async def retry(paths: Paths, detach: bool, json: bool, verbose: bool, **options: Any) -> Status:
    return await _start(paths, ops.Retry(**options), "", named=True, detach=detach, json=json, verbose=verbose)


async def fork(paths: Paths, new_id: str | None, detach: bool, json: bool, verbose: bool, **options: Any) -> Status:
    request = ops.Fork(new_id=any_id() if new_id is None else new_id, **options)
    again = f" with --id {request.new_id}"
    return await _start(paths, request, again, named=new_id is not None, detach=detach, json=json, verbose=verbose)


async def _start(
    paths: Paths, request: ops.Retry | ops.Fork, again: str, *, named: bool, detach: bool, json: bool, verbose: bool
) -> Status:
    """`again` is what the command needs to find its run again."""
    submit_to = partial(submit, request=request)
    if detach and verbose:
        raise CommandError(Status.USAGE, "--verbose needs to watch the run; leave out --detach")
    if detach:
        _warn(accepted := await with_runtime(paths, submit_to, daemon_only=True))
        return print_accepted(accepted, json=json)

    async def watch(runtime: Operations) -> answers.Result:
        accepted = await submit_to(runtime)  # for its id; the watcher asks again once it listens, and gets the same run
        if accepted["status"] not in UNFINISHED:
            more = f"; to try once more, retry {accepted['id']}" if accepted["status"] != "completed" else ""
            note(one_line(f"the {request.name} of run {request.id} is {accepted['id']}, which has ended{more}"))
            return accepted
        note(one_line(f"the {request.name} of run {request.id} is {accepted['id']}"))
        _warn(accepted)
        return await RunWatcher(accepted["id"], named=named, verbose=verbose, json=json).run(runtime, submit_to)

    try:
        return print_result(await with_runtime(paths, watch), json=json)
    except Exception as error:
        if kind_of(error) not in ("daemon_gone", "stopped"):
            raise
        raise CommandError(Status.NO_DAEMON, f"{error}; to attach then, run the same command{again}") from None


def _warn(accepted: answers.Result) -> None:
    tell(*(one_line(f"beamtree: warning: {each}", 2000) for each in accepted["warnings"]))
