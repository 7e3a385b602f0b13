"""Follows an actor's waits down to their cause."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from registry import Key, Registry, Snapshot
from runtime._keys import system_key
from runtime.control._arguments import find_actor
from runtime.control._frames import below_ours, frames_of, users_line
from runtime.control._rows import plain, runtime_facts
from runtime.control._slices import in_slices
from runtime.control._watchdog import describe_blockage
from runtime.control.answers import Actor, Blockage, Explanation, Json
from runtime.control.operations import Dump, Why
from runtime.errors import UsageError

_TOOL_THREAD = system_key("tool_thread")


async def chain_from(start: Actor, find: Callable[[str], Actor | None]) -> list[Actor]:
    """The path to whoever holds `start` up the most: of those that wait for nobody, the longest without progress."""
    paths = [[start]]
    seen = {start["key"]}
    ends = []
    async for path in in_slices(paths):  # it grows as we go
        awaited = [key for key in _awaited_by(path[-1]) if key not in seen]
        seen.update(awaited)
        onward = [[*path, row] for key in awaited if (row := find(key))]
        paths += onward
        if not onward:
            ends.append(path)
    return max(
        ends, key=lambda path: (not _awaited_by(path[-1]), "needs" in path[-1], path[-1]["stuck"], path[-1]["idle"])
    )


async def through_queue(found: Explanation, asked: Why, perform: Callable[[Any], Awaitable[Any]]) -> Explanation:
    """Carry an explanation that ends at a queued run on to the run at work that the queue waits for."""
    if (behind := found["chain"][-1].get("behind")) is None:
        return found
    rows: list[Actor] = (await perform(Dump(session=found["chain"][-1]["session"])))["actors"]
    queued = {row["run"]: row["behind"] for row in rows if "behind" in row}
    while behind in queued:
        behind = queued.pop(behind)
    leaders = [row for row in rows if row.get("run") == behind and not row.get("parent_key")]
    # A run that waits for a config has no agent yet.
    if leaders := leaders or [row for row in rows if row.get("coordinates") == behind]:
        slowest = max(leaders, key=lambda row: ("needs" in row, row["idle"]))
        with suppress(UsageError):  # it has just ended
            onward: Explanation = await perform(replace(asked, key=slowest["key"]))
            return {**onward, "chain": [*found["chain"], *onward["chain"]]}
    return found


def _awaited_by(row: Actor) -> list[str]:
    return row.get("waits_for") or row.get("tasks_wait_for") or []


def find_subject(registry: Registry, text: str) -> Snapshot:
    """A suppressed agent is not started, so that is often why the key has no actor."""
    try:
        return find_actor(registry, text)
    except UsageError as error:
        if error.kind == "unknown_actor" and (held := _suppression_of(Key.parse(text), registry)):
            cause = f"it is suppressed by {held['suppressor_id']} ({held['reason']}); `release` ends that"
            raise UsageError(error.kind, f"no actor has the key {text}: {cause}") from None
        raise


def _suppression_of(key: Key, registry: Registry) -> Json | None:
    state = registry.snapshot(system_key("state", key.session))
    suppressions = plain(state.extras.get("suppressions", ())) if state else ()
    return next((held for held in suppressions if held["target"] in (key.role, f"{key.role}/{key.index}")), None)


def stack_of(actor: Actor, registry: Registry) -> list[str]:
    """Its await stack, without tasks that hold nothing up; then each thread that works for it."""
    key = Key(actor["session"], actor["role"], actor["index"])
    stack = registry.stack(key, only_cause=True)
    facts = runtime_facts(own) if (own := registry.snapshot(key)) else {}
    if "tool" not in facts and isinstance(thread := facts.get("pykka_thread"), int):
        stack += ["its pykka thread:", *(f"  {frame}" for frame in below_ours(frames_of(thread)))]
    for worker in registry.snapshots(session=_TOOL_THREAD.session, role=_TOOL_THREAD.role):
        caller = None if worker.status == "zombie" else worker.extras.get("caller")
        if actor["key"] in (str(worker.key), caller) and isinstance(thread := worker.extras.get("thread"), int):
            frames = below_ours(frames_of(thread))
            stack += [f"thread of tool {worker.extras['tool']}:", *(f"  {frame}" for frame in frames)]
    return stack


def cause_of(last: Actor, stack: Sequence[str], providers: Sequence[Json], blockage: Blockage | None) -> str:
    if blockage:
        return describe_blockage(blockage)
    at = ", with a task at" if last["status"] == "idle" else ", at"
    facts = [_doing(last) + (f"{at} {line}" if (line := users_line(stack)) else "")]
    if last["status"] not in ("idle", "dropped", "sleeping", "receiving") and not _is_task(last):
        facts.append(f"its last progress was {last['idle']:.1f} s ago")
    facts += [_provider_state(provider) for provider in providers if provider["name"] == last.get("provider")]
    if unread := last.get("unread"):
        facts.append(f"{unread} unread message{'s' * (unread > 1)} may withdraw that request, which `show` gives")
    if suppression := last.get("suppression"):
        facts.append(f"it is suppressed by {suppression['suppressor_id']}: {suppression['reason']}")
    if last["stuck"] and (repeats := last.get("repeats")):
        facts.append(f"after a `kill`, {', '.join(repeats)} would run again, being idempotent; `cancel` ends its run")
    if last.get("abandoned"):
        facts.append(f"it was called by run {last['run']}, and ends only when the function returns")
    if last["last_exit"]:
        facts.append(f"its last exit was {last['last_exit']}")
    if last.get("parked"):
        facts.append(f"its run has left memory until {'that is answered' if last.get('waits_for_person') else 'then'}")
    if last["status"] == "dropped":
        facts.append("`restart` starts it again")
    return "; ".join(facts)


def _doing(row: Actor) -> str:
    if row["status"] == "zombie" and not row["waiting_on"]:
        return f"{row['key']} was killed, but its code swallowed the cancellation and runs on"
    if row["status"] == "dropped":
        return f"{row['key']} ran out of restarts, and was dropped"
    if row["status"] == "sleeping" and "task_id" in row and not row.get("waits_for"):
        return f"{row['key']} sleeps until {row['waiting_on']}"
    if row["waiting_on"]:
        return f"{row['key']} waits on {row['waiting_on']}"
    if row["handler"]:
        return f"{row['key']} is handling {row['handler']}"
    if row["status"] == "running" and _is_task(row):
        return f"{row['key']} is running {row['function']}"
    return f"{row['key']} is {row['status']}"


def _is_task(row: Actor) -> bool:
    return row["type"] == "Task" and "function" in row


def _provider_state(provider: Json) -> str:
    paused, error = provider.get("paused_for"), provider.get("current_error")
    return (
        f"provider {provider['name']} has {provider['in_flight']} in flight and {provider['queued']} queued, "
        f"and its breaker is {provider['breaker']}"
        + (f"; it is paused for {paused:.0f} s more" if paused else "")
        + (f"; accounts' keys held by their own limits: {held}" if (held := provider.get("keys_held")) else "")
        + (f"; its last error, {provider['current_error_age']:.0f} s ago, was {error}" if error else "")
    )
