"""What every client does with a run: submit it, be its operator until it ends, and check the result."""

import asyncio
import re
from contextlib import suppress

from runtime import BeamtreeError

from .model import WHOLE

# A run may fail for these, if the seed has made such a fault.
_PROVIDER = {"server_error", "broken_stream", "stalled", "unreachable", "rate_limited", "bad_reply", "truncated"}
_EXCUSES = {
    "fault: provider": {*_PROVIDER, "provider_unavailable", "queue_timeout"},
    "cut replies": {"step_limit"},  # each takes a step
    "fault: actor killed": {"crashed"},
    "fault: operator's command": {"crashed"},
}
_TOKEN = re.compile(r"['\"]([\w.:@-]+)['\"]")


def excuses(world):
    return {kind for fault, kinds in _EXCUSES.items() if world.outcome.counts[fault] for kind in kinds}


async def submit(world, id, task, **options):
    async def action(rt):
        return (await rt.submit(task, id=id, **options)).id

    await world.request(action, f"submits {id}: {task} {_brief(options)}")
    world.count("runs")
    world.note(f"{id} is accepted")


async def on_run(world, id, action, what=None):
    """`action(run)`, for a run that was accepted."""

    async def attached(rt):
        return await action(await rt.attach(id))

    try:
        return await world.request(attached, what)
    except BeamtreeError as error:
        world.require(error.kind != "unknown_run", "lost work", f"{id} was accepted, and is gone")
        raise


async def finish(world, id, *, may_end_with=()):
    """The result. It must have completed, or else failed for a kind of error that has a cause."""
    while not (result := await look_at(world, id)).finished:
        await decide(world, result)
    world.note(f"{id} is {result.status}: {result.output or result.error}")
    world.count(f"ending: {result.error.kind if result.error else result.status}")
    if result.status == "completed":
        world.require(result.output and "part of an" not in result.output, "whole", f"{id} gave {result.output!r}")
    else:
        world.require(result.output is None, "whole", f"{id} is {result.status}, with an output")
        is_excused = result.error.kind in excuses(world) or result.error.kind in may_end_with
        world.require(is_excused, "lost work", f"{id} ended for no cause: {result.error}")
    world.results[id] = result
    return result


async def cancel_then_retry(world, id, *, may_end_with=()):
    """The retry's result, or the run's own if the cancel came too late."""
    await world.pause()
    cancelled = await on_run(world, id, lambda run: run.cancel(), f"cancels {id}")
    result = await finish(world, id, may_end_with=["cancelled", *may_end_with])
    world.require(cancelled.status == result.status, "results", f"{id} was {cancelled.status}, then {result.status}")
    if result.status == "completed":
        return result
    retry = await on_run(world, id, lambda run: run.retry(), f"retries {id}")
    again = await on_run(world, id, lambda run: run.retry())
    world.require(retry.id == again.id, "repeats", f"{id} has two retries")
    return await finish(world, retry.id, may_end_with=may_end_with)


async def look_at(world, id):
    async def action(run):
        with suppress(TimeoutError):
            return await asyncio.wait_for(run.result(), world.random.choice([0.3, 1, 4]))
        return await run.report()

    return await on_run(world, id, action)


async def decide(world, report):
    """As an operator who can read the ledger."""
    for call in report.approvals:
        token = _token_in(call.arguments)
        if token not in world.denied and (token in world.approved or world.random.random() < 0.7):
            world.approved.add(token)
            await _command(world, report.id, f"approves {token}", lambda run, id=call.id: run.approve(id))
        else:
            world.denied.add(token)
            await _command(world, report.id, f"denies {token}", lambda run, id=call.id: run.deny(id))
    for waiting in report.waiting_for:
        world.count(f"waited for a person: {waiting.kind}")
        if waiting.kind == "question":
            await _answer(world, report.id, waiting)
        else:
            await _resolve(world, report.id, waiting)


async def _answer(world, id, waiting):
    answer = f"yes to {waiting.prompt}"
    await _command(world, id, f"answers {answer}", lambda run: run.send(answer, topic=waiting.topic, id=answer))


async def _resolve(world, id, waiting):
    token = _token_in(waiting.call or waiting.instead)

    def resolve(run):
        if any(each == token and process.alive for (each, _), process in world.under_way.items()):
            return asyncio.sleep(0)  # a paused process may yet finish the call
        decision = ("result", f"did {token}") if world.effects[token] else ("retry",)
        world.note(f"resolves {waiting.kind} {token} with {decision}")
        return run.resolve(*decision, id=waiting.id)

    await _command(world, id, None, resolve)


async def _command(world, id, what, action):
    """The report may be out of date, and an earlier try may have worked."""
    try:
        await on_run(world, id, action, what)
    except BeamtreeError as error:
        world.note(f"is refused: {error!r}")
        if error.kind not in ("not_waiting", "not_working", "which_call"):
            raise


def check_answer(world, job, result):
    """A completed agent's output is an answer that the model finished."""
    if result.status == "completed":
        is_whole = result.output in world.model.answers[job] and result.output.endswith(WHOLE)
        world.require(is_whole, "whole", f"{job} gave {result.output!r}, which the model did not")


def _token_in(text):
    return next(each for each in _TOKEN.findall(text) if each != "token")


def _brief(options):
    return " ".join(f"{name}={value}" for name, value in options.items() if isinstance(value, str | int | float))
