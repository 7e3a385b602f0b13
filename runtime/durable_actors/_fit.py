"""Whether the code as it is now can take all that an actor has stored."""

from __future__ import annotations

from registry import Key
from runtime._values import Failure
from runtime.durable_actors._handlers import fitting_handler
from runtime.durable_actors._run import ActorRun
from runtime.errors import BeamtreeError
from runtime.sessions import TaskRun


def misfit_of(run: TaskRun) -> Failure | None:
    """The first trouble with its class, its state, or a message in its mailbox, its timers or its outbox."""
    assert isinstance(run, ActorRun)
    actor, records = run.actor, run.actor.records
    try:
        cls, _ = actor.read()
        for message in (*records.mailbox.values(), *(each.message for each in records.timers.values())):
            fitting_handler(cls, message)
        for each in records.outbox.values():
            fitting_handler(actor.host.class_at(Key.parse(each.to)), each.message)
    except BeamtreeError as error:
        about = "it holds a message, but " if error.kind == "bad_message" else ""
        return Failure(kind=error.kind, message=about + error.message)
    return None
