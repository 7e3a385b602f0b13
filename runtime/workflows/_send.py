"""A step that sends a message. Its id is the step's, so sending it again after a crash delivers nothing new."""

from __future__ import annotations

import asyncio
from functools import partial

from actors import CallTimeout, Deadlock
from registry import Key
from runtime._recorded import Raised
from runtime._values import json_of
from runtime.calls import Caller, approve_as_it_is, check_not_suppressed, is_guarded_by_fork
from runtime.durable import Operation, Replay
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import SENDER_CHARS
from runtime.model import ToolCall

_RETRY = 1.0


async def perform_send(
    replay: Replay, to: Key | str, message: object, topic: str | None, step: Operation
) -> str | Raised:
    """Send the message. A temporary failure, such as storage being away, is tried again and not recorded."""
    sender: Caller = replay.context  # type: ignore[assignment]
    check_not_suppressed(sender)
    if is_guarded_by_fork(sender, "send"):
        call = ToolCall(id=step.id, name="send", arguments=json_of({"to": str(to), "message": message, "topic": topic}))
        try:
            await approve_as_it_is(sender, call, replay.scope, [partial(check_not_suppressed, sender)])
        except BeamtreeError as error:
            if error.kind != "denied":
                raise
            return Raised.of(error)
    await replay.begin(step)
    with sender.waiting("sending", f"{to} to take a message") as wait:
        while True:
            try:
                await sender.post(to, message, topic, f"{sender.run.id_for_effects[-SENDER_CHARS:]}/{step.id[-60:]}")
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
