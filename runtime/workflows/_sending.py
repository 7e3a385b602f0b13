"""A step that sends a message. Its id is the step's, so sending it again after a crash delivers nothing new."""

from __future__ import annotations

import asyncio

from actors import CallTimeout, Deadlock
from registry import Key
from runtime._recorded import Raised
from runtime.calls import Caller, check_not_suppressed
from runtime.durable import Operation, Replay
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import SENDER_CHARS

_RETRY = 1.0


async def perform_send(
    replay: Replay, to: Key | str, message: object, topic: str | None, step: Operation
) -> str | Raised:
    """What would pass, such as storage being away, is waited out and not recorded."""
    sender: Caller = replay.context  # type: ignore[assignment]
    check_not_suppressed(sender)
    await replay.begin(step)
    with sender.waiting("sending", f"{to} to take a message") as wait:
        while True:
            try:
                await sender.post(to, message, topic, f"{sender.run.id[-SENDER_CHARS:]}/{step.id[-60:]}")
            except (UsageError, Deadlock) as error:
                return Raised.of(error)
            except (BeamtreeError, CallTimeout) as error:
                if getattr(error, "kind", None) == "result_evicted":
                    return Raised.of(error)
                sender.check_may_work()
                wait.what = f"{to} to take a message: {error}"
                await asyncio.sleep(_RETRY)
            else:
                return "null"
