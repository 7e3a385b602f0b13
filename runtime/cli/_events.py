"""`events`, and an event as one line."""

from __future__ import annotations

import time

from runtime.control import answers
from runtime.control import operations as ops

from ._access import read
from ._layout import facts, spent
from ._paths import Paths
from ._terminal import note, one_line, out, out_json, styled


async def events(
    paths: Paths,
    follow: bool,
    session: str | None,
    run: str | None,
    key: str | None,
    types: list[str],
    limit: int,
    after: int | None,
    json: bool,
) -> None:
    names = tuple(name.strip() for each in types for name in each.split(","))
    wanted = ops.Events(session, run, key, names, limit, after)
    # Streamed text is a line for every few letters. Without it, a stream that resumes has nothing to reset.
    hidden = () if types or json else ("text",) if after is None else ("text", "reset")

    def show(event: answers.Event) -> None:
        if event["type"] not in hidden:
            out_json(event) if json else out(event_line(event))

    if after is not None and not follow:
        found = (await read(paths, wanted))["events"]
        for event in found:
            show(event)
        if len(numbers := [event["seq"] for event in found if event["seq"]]) == limit > 0 and not _ends_run(found[-1]):
            note(f"Those are the first {limit}. For more, use --after {numbers[-1]}, or raise --limit.")
        return
    async with paths.daemon() as daemon:
        if not follow:
            for event in (await daemon.perform(wanted))["events"]:
                show(event)
            return
        async with daemon.follow(wanted) as stream:
            async for event in stream:
                show(event)


def _ends_run(event: answers.Event) -> bool:
    return event["type"] == "run_finished"


def event_line(event: answers.Event) -> str:
    return facts(
        styled(time.strftime("%H:%M:%S", time.localtime(event["at"])), dim=True),
        styled(event["type"], bold=True),
        one_line(event["key"] or event["session"] or ""),
        event["run"] and styled(f"run={event['run']}", dim=True),
        styled(f"seq={seq}", dim=True) if (seq := event.get("seq")) else "",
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
