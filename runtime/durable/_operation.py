"""One call that durable code makes on its context."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from actors import Refusal
from runtime._recorded import Codec, Raised
from runtime.durable._steps import StepType
from runtime.errors import OutcomeUnknown
from runtime.journal import Write

_STEP = "__step__"


@dataclass(slots=True, eq=False)
class Operation:
    """A step that the code has asked for. All but a sleep, a timer and a receive have a `perform`.

    Attributes:
        call: As people read it.
        whole_call: The same, if `call` is only its start.
        perform: Gives the result as JSON, or its exception. What it raises stops the code, and is not recorded.
        on_cancel: Undoes a resumable one that the code has cancelled.
        deliver: Gives the code the result and None, or None and an exception.
        writes: To be committed with its result.
        working: It has begun, so an orderly stop of the code waits for its result.
        done: Its result has been found or made.
    """

    type: StepType
    name: str
    call: str
    codec: Codec
    perform: Callable[[Operation], Awaitable[str | Raised]] | None = None
    on_cancel: Callable[[Operation], None] | None = None
    seconds: float | None = None
    topic: str | None = None
    prompt: str | None = None

    id: str = ""
    whole_call: str = ""
    deliver: Callable[[Any, Exception | None], None] | None = None
    variables: Context | None = None
    task: asyncio.Task[None] | None = None
    writes: Sequence[Write] = ()
    working: bool = False
    done: bool = False
    cancelled: bool = False


def unknown_outcome(operation: Operation, why: str) -> Raised:
    return Raised.of(OutcomeUnknown("outcome_unknown", f"{operation.call} may or may not have taken effect: {why}"))


def rebuilt(error: Raised, id: str) -> Exception:
    """The exception for the code, marked as that step's."""
    exception = error.rebuild()
    vars(exception)[_STEP] = id
    return exception


def step_of(error: BaseException) -> str | None:
    """The id of the step that raised it, if one did."""
    return vars(error).get(_STEP)


def is_final(error: BaseException) -> bool:
    """Whether a replay could only raise it again, or it is a refusal: either way, no crash."""
    return all(isinstance(leaf, Refusal) or step_of(leaf) for leaf in leaves(error))


def leaves(error: BaseException | None) -> list[BaseException]:
    """The exception, or those in a group."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [] if error is None else [error]
