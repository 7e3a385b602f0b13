"""The rows of a dump: how snapshots and parked agents become rows, which are listed, and which are stuck."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, cast

from registry import Key, Snapshot
from runtime._keys import is_system_key
from runtime.control import answers
from runtime.control.answers import Actor, Blockage, Json
from runtime.control.operations import Dump
from runtime.journal import ParkedWaiter
from runtime.replicas import Replica

_IDLE_STATUSES = frozenset({"idle", "draining", "in_queue"})
_CHANGING_STATUSES = frozenset({"starting", "stopping", "restarting"})
_MAX_NESTING = 8
_OUR_MODULES = ("actors.", "supervisors.", "runtime.")
_ROW_FIELDS = frozenset({*Actor.__annotations__, "suppressions"})
# Fields that nothing is concluded from. A user's `describe` may fill them, with a value of the right type.
_ONLY_SHOWN: dict[str, type | tuple[type, ...]] = {
    "tokens": int, "cost": (int, float), "layer": int, "depth": int, "tags": list, "run": str, "task": object,
    "task_id": str, "provider": str, "function": str,
}  # fmt: skip

MOST_PARKED = 1000
_MOST_UNFILTERED = 20

# Each kind of wait, by its `status` and the start of its `waiting_on`. Those come first in a parked agent's
# description, so the journal can count each kind by a prefix.
WAITS = {
    "approval": ("waiting", "approval"),
    "question": ("waiting", "an answer"),
    "outcome_unknown": ("outcome_unknown", ""),
    "diverged": ("diverged", ""),
    "sleeping": ("sleeping", ""),
    "receiving": ("receiving", ""),
}
WAIT_PREFIXES = tuple(f'{{"status":"{status}","waiting_on":"{what}' for status, what in WAITS.values())


def is_stuck(snapshot: Snapshot, after: float) -> bool:
    """It has work in hand, and has got no further with it for `after` seconds.

    One that waits for the agents it gave work to is not: either they are getting on, or they are the ones to list.
    A suppressed agent may be: it lives only until its call in flight returns, and its run waits for that.
    The runtime's own actors defer replies for an agent's tool or model call, so the agent is the one to list.
    """
    if snapshot.status in ("zombie", "dropped"):
        return True
    if _only_owes_replies(snapshot) and is_system_key(snapshot.key):
        return False
    facts = runtime_facts(snapshot)
    if snapshot.status in _IDLE_STATUSES or facts.get("waits_for"):
        return False
    if "task_id" in facts and is_meant_to_wait(snapshot.status, snapshot.waiting_on):
        return False
    has_work = snapshot.handler or snapshot.waiting_on or "idle" in facts or snapshot.status in _CHANGING_STATUSES
    return bool(has_work) and _idle(snapshot) >= after


def runtime_facts(snapshot: Snapshot) -> Mapping[str, object]:
    """What `describe` said, if it is ours. A user's may use the same names for other things, as a pool does `idle`."""
    describe = getattr(snapshot.cls, "describe", None)
    return snapshot.extras if str(getattr(describe, "__module__", "")).startswith(_OUR_MODULES) else {}


def _idle(snapshot: Snapshot) -> float:
    """An actor that works in tasks, as agents do, knows of progress that the kernel cannot see."""
    own = runtime_facts(snapshot).get("idle")
    if isinstance(own, int | float):
        return own
    if _only_owes_replies(snapshot) and not is_system_key(snapshot.key):
        return snapshot.deferred_for or 0.0  # answering other callers is no progress with this one
    return snapshot.since_progress


def _only_owes_replies(snapshot: Snapshot) -> bool:
    return snapshot.status == "waiting" and snapshot.deferred > 0 and snapshot.handler is None


def row_of(snapshot: Snapshot, wanted: Dump, blockage: Blockage | None) -> Actor:
    key = snapshot.key
    row: Json = {
        "key": str(key),
        "session": key.session,
        "role": key.role,
        "index": key.index,
        "parent": snapshot.parent and str(snapshot.parent),
        "type": snapshot.cls.__name__,
        "status": snapshot.status,
        "waiting_on": snapshot.waiting_on,
        "idle": round(_idle(snapshot), 3),
        "stuck": is_stuck(snapshot, wanted.stuck_after),
        "mailbox": snapshot.mailbox,
        "capacity": snapshot.capacity,
        "dropped": snapshot.dropped,
        "restarts": snapshot.restarts,
        "last_exit": snapshot.last_exit,
        "handler": snapshot.handler,
    }
    is_ours = bool(runtime_facts(snapshot))
    for name, value in ((str(name), plain(value)) for name, value in snapshot.extras.items()):
        if is_ours or name not in _ROW_FIELDS or isinstance(value, _ONLY_SHOWN.get(name, ())):
            row.setdefault(name, value)
        elif wanted.prompts or name != "todos":
            row.setdefault("described", {})[name] = value
    if is_ours and isinstance(restarts := snapshot.extras.get("restarts"), int):
        row["restarts"] = max(restarts, snapshot.restarts)
    if is_ours and "outbox" in snapshot.extras:  # a durable actor's messages are not in the kernel's mailbox
        row.update(mailbox=snapshot.extras["mailbox"], handler=snapshot.extras["handler"])
    if snapshot.waits_for is not None and "waits_for" not in row:
        row["waits_for"] = [str(snapshot.waits_for)]
    if calls := [str(each) for each in snapshot.calls if not is_system_key(each)]:
        row["tasks_wait_for"] = calls
    if blockage and blockage["actor"] == row["key"]:
        row.update(status="blocking", stuck=True, waiting_on=f"{blockage['file']}:{blockage['line']}")
    if is_ours and "task_id" in row:
        return agent_row(row, wanted)
    return cast("Actor", row if wanted.prompts else _without_prompts(row))


def parked_row(waiter: ParkedWaiter, wanted: Dump, now: float) -> Actor:
    """The row of an agent that has left memory, from what it described then."""
    key, facts = Key.parse(waiter.key), json.loads(waiter.data)
    idle = max(facts["idle"] + now - facts.pop("at"), 0.0)
    row: Json = {
        "key": waiter.key,
        "session": key.session,
        "role": key.role,
        "index": key.index,
        "type": "Agent",
        "parent": None,
        "dropped": 0,
        "restarts": 0,
        "last_exit": None,
        "handler": None,
        "parked": True,
        **facts,
        "idle": round(idle, 3),
        "stuck": idle >= wanted.stuck_after
        and facts["status"] not in _IDLE_STATUSES
        and not (facts["waits_for"] or is_meant_to_wait(facts["status"], facts["waiting_on"])),
    }
    return agent_row(row, wanted)


def agent_row(row: Json, wanted: Dump) -> Actor:
    if row.get("waits_for_person") and (need := wait_of(row["status"], row["waiting_on"])):
        row["needs"] = need
        if need != "approval" and not wanted.prompts:  # a call's arguments may be a task
            row["waiting_on"] = "an answer to a question" if need == "question" else "an operator's decision"
    return cast("Actor", row if wanted.prompts else _without_prompts(row))


def replica_row(replica: Replica, sessions: int | None = None) -> answers.Replica:
    row = replica.model_dump(include=set(answers.Replica.__annotations__))
    return cast("answers.Replica", row if sessions is None else {**row, "sessions": sessions})


def _without_prompts(row: Json) -> Json:
    row.pop("task", None)
    if isinstance(todos := row.get("todos"), list):
        row["todos"] = [{"id": todo.get("id"), "status": todo.get("status")} for todo in todos if type(todo) is dict]
    return row


def is_wanted(row: Actor, wanted: Dump) -> bool:
    return (
        wanted.session in (None, row["session"])
        and wanted.role in (None, row["role"])
        and wanted.run in (None, row.get("run"))
        and (row["stuck"] or not wanted.stuck)
    )


def wait_of(status: str, waiting_on: str | None) -> str | None:
    """One of `WAITS`, or None for an agent that is at work or waits for other agents."""
    return next(
        (name for name, (its, what) in WAITS.items() if status == its and str(waiting_on).startswith(what)), None
    )


def is_meant_to_wait(status: str, waiting_on: str | None) -> bool:
    """Such an agent is never stuck. One that waits for an approval is, after the threshold."""
    return wait_of(status, waiting_on) not in (None, "approval")


def parked_to_list(asking: Iterable[ParkedWaiter], others: Iterable[ParkedWaiter], wanted: Dump) -> list[ParkedWaiter]:
    """The runs that need a person come first. Unless a filter asks for them, a few of the rest stand for all."""
    listed = list(asking)
    known = {each.run for each in listed}
    most = _MOST_UNFILTERED if wanted.session is None and wanted.role is None and wanted.run is None else MOST_PARKED
    sampled: set[str] = set()
    for waiter in others:
        if waiter.run not in known and (waiter.run in sampled or len(sampled) < most):
            sampled.add(waiter.run)
            listed.append(waiter)
    return listed[:MOST_PARKED]


def needing_person(rows: Iterable[Actor]) -> int:
    return sum("needs" in row and not row["stuck"] for row in rows)


def plain(value: object, depth: int = 0) -> Any:
    """A copy that is JSON, whatever somebody's `describe` returned."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if depth == _MAX_NESTING:
        return "..."
    if isinstance(value, Mapping):
        return {str(name): plain(each, depth + 1) for name, each in dict(value).items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(each, depth + 1) for each in tuple(value)]
    return str(value)
