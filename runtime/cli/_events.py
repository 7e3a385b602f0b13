"""`events`, and an event as one line."""

from __future__ import annotations

import time

from runtime.control import Client, answers
from runtime.control import operations as ops

from ._layout import facts, spent
from ._paths import Paths
from ._terminal import one_line, out, out_json, styled


async def events(
    paths: Paths,
    follow: bool,
    session: str | None,
    run: str | None,
    key: str | None,
    types: list[str],
    limit: int,
    json: bool,
) -> None:
    wanted = ops.Events(session, run, key, tuple(name.strip() for each in types for name in each.split(",")), limit)
    show = out_json if json else lambda event: out(event_line(event))
    async with Client(paths.state_dir) as daemon:
        if not follow:
            for event in (await daemon.perform(wanted))["events"]:
                show(event)
            return
        async with daemon.follow(wanted) as stream:
            async for event in stream:
                # Streamed text is a line for every few letters.
                if event["type"] != "text" or types or json:
                    show(event)


def event_line(event: answers.Event) -> str:
    return facts(
        styled(time.strftime("%H:%M:%S", time.localtime(event["at"])), dim=True),
        styled(event["type"], bold=True),
        one_line(event["key"] or event["session"] or ""),
        event["run"] and styled(f"run={event['run']}", dim=True),
        *(_field(name, value) for name, value in event["data"].items() if value not in (None, "", [], {})),
    )


def _field(name: str, value: object) -> str:
    match name, value:
        case "usage", dict(usage):
            return spent(usage)
        case "error", {"kind": kind, "message": message}:
            return styled(f"{kind}: {message}", "red")
        case _, float(number):
            return one_line(f"{name}={number:.3f}")
        case _, list(items) if all(isinstance(item, str) for item in items):
            return one_line(f"{name}={','.join(items)}", 160)
        case _:
            return one_line(f"{name}={value}", 160)
