"""`transcript` and `forget`, with or without a daemon."""

from __future__ import annotations

from collections.abc import Iterator

from runtime.control import answers
from runtime.control import operations as ops

from ._access import even_offline, read
from ._paths import Paths
from ._terminal import note, one_line, out, out_json, safe


async def transcript(paths: Paths, session: str, limit: int, json: bool) -> None:
    answer = await read(paths, ops.Transcript(session, limit))
    if json:
        out_json(answer)
    elif lines := list(_lines(answer)):
        out(*lines)
    else:
        note(f"session {session!r} has no conversation; `beamtree runs` shows each run's session")


async def forget(paths: Paths, session: str) -> None:
    async with even_offline(paths, ops.Runs(session, limit=0)) as runtime:
        out(one_line((await runtime.perform(ops.Forget(session)))["message"]))


def _lines(answer: answers.Transcript) -> Iterator[str]:
    if answer["missing"]:
        yield f"[turns that are no longer stored: {answer['missing']:,}]"
        if answer["summary"]:
            yield from _said("summary", answer["summary"])
    if answer["earlier"]:
        yield f"[earlier turns: {answer['earlier']:,}; raise --limit to see them]"
    for turn in answer["turns"]:
        for message in turn["messages"]:
            yield from _said(message["role"], message["text"])
            for each in message["attachments"]:
                yield "  " + one_line(f"[attached: {each['name'] or each['media_type']}, {each['size']:,} bytes]")
        if turn["abridged"]:
            yield "[only the task and the answer of that turn are still stored]"
        if turn["status"] not in (None, "completed"):
            yield one_line(f"[run {turn['run']}: {turn['status']}]")


def _said(who: str, text: str) -> Iterator[str]:
    """Further lines are indented, so that no text can pass for another speaker's."""
    first, *rest = safe(text).splitlines() or [""]
    yield f"{who}: {first}"
    yield from (f"  {line}" for line in rest)
