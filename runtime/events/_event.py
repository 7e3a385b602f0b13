"""The event, and its JSON form."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

EventType = Literal[
    "run_accepted",  # role or team
    "run_joined",  # run: the one to which this steer's task has been sent
    "run_finished",  # status, error, usage, output, joined, seconds
    "agent_started",  # role, parent, parent_key, task, resumed
    "agent_finished",  # role, status, error, usage, output
    "agent_crashed",  # reason, restarting
    "actor_crashed",  # an actor or task of the user's: class, reason, handler, action, supervisor
    "model_started",  # models; call_id, if it came through the endpoint
    "text",  # text
    "reset",  # reason; forget the text since model_started
    "model_finished",  # model, stop, usage, error; call_id, likewise
    "tool_started",  # name, call_id; arguments, if an operator changed them
    "tool_finished",  # name, call_id, is_error
    "approval_requested",  # name, call_id, arguments
    "approval_flagged",  # name, call_id, unread: how many messages the run has yet to read
    "approval_decided",  # only in a stream that resumes: call_id, approved, reason; arguments, if changed
    "question_asked",  # the fields of a Waiting
    "question_closed",  # id
    "todos",  # todos
    "plan",  # steps
    "compacted",
    "suppression_created",  # all four: target, suppressor, reason, turns
    "suppression_released",
    "suppression_expired",
    "suppression_refused",
    "session_forgotten",  # the last that a reader of that session gets
    "gap",  # lost: how many events this subscriber missed here. In a stream that resumes, None and a reason
]
EVENT_TYPES: frozenset[EventType] = frozenset(get_args(EventType))


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened. Every subscriber gets the same object, so leave `data` as it is."""

    type: EventType
    session: str | None = None
    run: str | None = None
    key: str | None = None
    """The agent's or the actor's key, as `session/role/index`."""
    task: str | None = None
    """The id of the agent's task within its run."""
    depth: int = 0
    data: Mapping[str, Any] = field(default_factory=dict)
    at: float = field(default_factory=time.time)
    seq: int | None = None
    """In `Run.events(after=)`, the number of an event that is committed. It rises within a run, and never changes."""

    def to_json(self) -> dict[str, Any]:
        """A dict for `json.dumps`."""
        return {name: getattr(self, name) for name in self.__slots__} | {"data": dict(self.data)}

    def to_sse(self) -> str:
        """As a server-sent event, with its `seq` for an id."""
        id = "" if self.seq is None else f"id: {self.seq}\n"
        return f"{id}data: {json.dumps(self.to_json(), default=str)}\n\n"
