"""`inspect` and `trace`: the inside of one actor."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from runtime.control import answers
from runtime.control import operations as ops

from ._dump import actor_lines
from ._layout import count as counted
from ._layout import duration, facts
from ._paths import Paths
from ._terminal import note, one_line, out, out_json, styled

_LISTED = 100
_USUAL = answers.Actor.__annotations__.keys()


async def inspect(paths: Paths, key: str, prompts: bool, json: bool) -> None:
    async with paths.daemon() as daemon:
        answer = await daemon.perform(ops.Inspect(key, prompts))
    out_json(answer) if json else out(*_inspection_lines(answer, prompts))


async def trace(paths: Paths, key: str, count: int, seconds: float, prompts: bool, json: bool) -> None:
    began, seen = time.monotonic(), 0
    async with paths.daemon() as daemon, daemon.trace(ops.Trace(key, count, seconds, prompts)) as messages:
        note(f"tracing {key}, for {counted(count, 'message')} or {duration(seconds)}")
        async for each in messages:
            seen += 1
            out_json(each) if json else out(_handled_line(each))
    if seen < count:
        cause = "the time is up" if time.monotonic() - began >= seconds else "the actor has ended"
        note(f"{cause}, after {counted(seen, 'message')}")


def _inspection_lines(answer: answers.Inspection, prompts: bool) -> Iterator[str]:
    actor, messages = answer["actor"], answer["messages"]
    yield from actor_lines(actor)
    described = {name: value for name, value in actor.items() if name not in _USUAL} | actor.get("described", {})
    yield from _section("Describes itself", [f"{name} = {one_line(value, 200)}" for name, value in described.items()])
    yield from _section("State", [f"{name} = {value}" for name, value in answer["state"].items()])
    more = actor["mailbox"] - sum(each["kind"] != "signal" for each in messages)
    held = [f"{counted(more, 'message')} not shown"] if more > 0 else []
    yield from _section("Mailbox, next first", [*map(_message, messages), *held], _LISTED + 1)
    yield from _section("Links", answer["links"])
    yield from _section("Monitors", answer["monitors"])
    yield from _section("Monitored by", answer["monitored_by"])
    yield from _section("Groups", answer["groups"])
    yield from _section("Timers", answer["timers"])
    yield from _section("Dead letters", answer.get("dead_letters", []))
    yield from _section("Tasks", answer["tasks"])
    if not answer["values"] and (answer["state"] or messages):
        hint = "The runtime's own values may hold keys, so they stay hidden." if prompts else "--prompts shows values."
        yield from ("", styled(hint, dim=True))


def _section(title: str, lines: Sequence[str], most: int = _LISTED) -> Iterator[str]:
    if lines:
        yield from ("", styled(f"{title}:", bold=True), *(f"  {one_line(line)}" for line in lines[:most]))
    if len(lines) > most:
        yield styled(f"  and {len(lines) - most:,} more", dim=True)


def _message(message: answers.Message) -> str:
    arguments = "" if message["kind"] == "signal" else f"({', '.join(message['args'])})"
    caller = f" from {message['caller']}" if message["caller"] else ""
    return f"{message['kind']} {message['handler']}{arguments}{caller}"


def _handled_line(each: answers.Handled) -> str:
    outcome = each["outcome"]
    has_result = outcome in ("refused", "raised") or (outcome == "returned" and each["kind"] == "call")
    return facts(
        styled(time.strftime("%H:%M:%S", time.localtime(each["at"])) + f".{int(each['at'] % 1 * 1000):03}", dim=True),
        one_line(_message(each)),
        has_result and styled(f"{outcome} {each['result']}", None if outcome == "returned" else "red"),
        outcome == "deferred" and outcome,
        styled(f"{each['seconds'] * 1000:,.2f} ms", dim=True),
    )
