"""An operator's decision on a call that waits for approval, and the check of any arguments that they give it."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from runtime.agents import AgentContext
from runtime.durable import Decided
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Entry, Write
from runtime.model import ToolCall
from runtime.sessions._run import TaskRun
from runtime.tools import InvalidArguments

_REACHED_WITHIN = 10.0


@dataclass(frozen=True, slots=True)
class NoSuchCall:
    """What comes of a decision that reached no call. `open` are the calls that do wait."""

    open: list[ToolCall]


def arguments_text(arguments: object) -> str:
    """The JSON of arguments given as a mapping, a pydantic model or JSON text. Raises UsageError."""
    try:
        if isinstance(arguments, Mapping | BaseModel):
            arguments = to_json(dict(arguments) if isinstance(arguments, Mapping) else arguments).decode()
        if isinstance(arguments, str) and isinstance(from_json(arguments.encode(), allow_inf_nan=False), dict):
            return arguments.strip()
        problem = f"not {arguments!r:.80}"
    except ValueError as error:
        problem = f"and these are not ({error})"
    raise UsageError("bad_arguments", f'arguments are a JSON object, such as {{"amount": 50}}, {problem}')


async def answer_call(
    run: TaskRun,
    approved: bool,
    call_id: str | None,
    reason: str,
    arguments: str | None,
    also: Callable[[str], Sequence[Write]],
) -> str | NoSuchCall | None:
    """Commit a decision, with the writes that `also` gives for the tool's name.

    Returns that name, or None if the run has left memory meanwhile.
    """
    calls = _open_calls(run, call_id)
    if (call := calls.get(next(iter(calls)) if call_id is None and len(calls) == 1 else call_id or "")) is None:
        return await _no_such_call(run, list(calls.values()))
    if arguments is not None and _is_same(arguments, call.arguments):
        arguments = None
    if arguments is not None and not await _validated(run, call, arguments):
        return None if run.left else await _no_such_call(run, [])  # somebody else has decided
    await run.answer(Decided(call_id=call.id, approved=approved, reason=reason, arguments=arguments), *also(call.name))
    return call.name


def refusal(run: str, call_id: str | None, open: Sequence[ToolCall], entries: Iterable[Entry]) -> UsageError:
    """Why a decision reached no call. An agent's state forgets its answers after each step, but its entries do not."""
    stored = (json.loads(each.data) for each in entries if '"decided"' in each.data)
    answers = [Decided.model_validate(each) for each in stored if type(each) is dict and each["kind"] == "decided"]
    meant = [each for each in answers if call_id == each.call_id or (call_id is None and not open)]
    kind = "which_call" if open else "not_waiting"
    if meant and (call_id or len(meant) == 1):
        how, id = "approved" if meant[-1].approved else "denied", meant[-1].call_id
        return UsageError(kind, f"already {how}: call {id} of run {run} was decided earlier, and that stands")
    if not open:
        return UsageError(kind, f"run {run} waits for no approval; `show` tells how it stands")
    names = ", ".join(f"{call.id} ({call.name})" for call in open[:10])
    unknown = "" if call_id is None else f"call {call_id!r:.80} does not wait for approval; "
    return UsageError(kind, f"{unknown}name one of the calls that run {run} waits on: {names}")


async def _no_such_call(run: TaskRun, open: list[ToolCall]) -> NoSuchCall:
    await run.store.commit()  # so that the journal has any decision that came just before
    return NoSuchCall(open)


def _open_calls(run: TaskRun, call_id: str | None) -> dict[str, ToolCall]:
    askers = [run.questions[call_id]] if call_id in run.questions else dict.fromkeys(run.questions.values())
    return {call.id: call for agent in askers for call in agent.history.calls_to_approve()}


def _is_same(arguments: str, shown: str) -> bool:
    with suppress(ValueError):
        return json.dumps(from_json(arguments), sort_keys=True) == json.dumps(from_json(shown), sort_keys=True)
    return False


async def _validated(run: TaskRun, call: ToolCall, arguments: str) -> bool:
    """Check changed arguments. False if the call no longer waits.

    Only its agent has the tool, and one that has just been woken has yet to reach the call.
    """
    try:
        async with asyncio.timeout(_REACHED_WITHIN):
            while not run.left and (agent := run.questions.get(call.id)) and not agent.ended:
                context = cast("AgentContext | None", agent.activity)
                if context and context.validators and (validate := context.validators.get(call.id)):
                    validate(arguments)
                    return True
                await run.wait_for_change()
    except TimeoutError:
        why = f"the arguments cannot be checked until the agent has {call.name} again, so the call still waits"
        raise BeamtreeError("busy", f"{why}; `why` shows what holds the agent up") from None
    except InvalidArguments as problem:
        why = f"invalid arguments for {call.name}: {problem}; the call still waits, so give all of them again"
        raise UsageError("bad_arguments", why) from None
    return False
