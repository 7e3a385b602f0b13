"""Follows an actor's waits down to their cause."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from runtime.control._pace import SLICE, give_way
from runtime.control._watchdog import describe_blockage
from runtime.control.answers import Actor, Blockage, Json


async def chain_from(start: Actor, find: Callable[[str], Actor | None]) -> list[Actor]:
    """The path to whoever holds `start` up the most: of those that wait for nobody, the one longest at a standstill."""
    paths = [[start]]
    seen = {start["key"]}
    ends = []
    for count, path in enumerate(paths, start=1):  # it grows as we go
        awaited = [key for key in path[-1].get("waits_for") or () if key not in seen]
        seen.update(awaited)
        onward = [[*path, row] for key in awaited if (row := find(key))]
        paths += onward
        if not onward:
            ends.append(path)
        if count % SLICE == 0:
            await give_way()
    return max(ends, key=lambda path: (not path[-1].get("waits_for"), path[-1]["stuck"], path[-1]["idle"]))


def cause_of(last: Actor, providers: Sequence[Json], blockage: Blockage | None) -> str:
    if blockage:
        return describe_blockage(blockage)
    facts = [_doing(last)]
    if last["status"] != "idle":
        facts.append(f"its last progress was {last['idle']:.1f} s ago")
    facts += [_provider_state(provider) for provider in providers if provider["name"] == last.get("provider")]
    if suppression := last.get("suppression"):
        facts.append(f"it is suppressed by {suppression['suppressor_id']}: {suppression['reason']}")
    if last["last_exit"]:
        facts.append(f"its last exit was {last['last_exit']}")
    return "; ".join(facts)


def _doing(row: Actor) -> str:
    if row["status"] == "zombie":
        return f"{row['key']} was killed, but its code swallowed the cancellation and runs on"
    if row["waiting_on"]:
        return f"{row['key']} waits on {row['waiting_on']}"
    if row["handler"]:
        return f"{row['key']} is handling {row['handler']}"
    return f"{row['key']} is {row['status']}"


def _provider_state(provider: Json) -> str:
    return (
        f"provider {provider['name']} has {provider['in_flight']} in flight and {provider['queued']} queued, "
        f"and its breaker is {provider['breaker']}"
    )
