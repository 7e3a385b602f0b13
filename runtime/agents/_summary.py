"""What a parent is shown of a subagent's long answer."""

from __future__ import annotations

import re
from itertools import islice

from runtime.agents._compaction import summarise
from runtime.agents._context import AgentContext
from runtime.agents._entries import Summarised
from runtime.calls import pointer, store_output
from runtime.errors import BeamtreeError
from runtime.journal import Write

_ATTEMPTS = 2
_PROMPT = "Summarise this report for the colleague who asked for it. Keep its conclusions, numbers and sources."


async def summary_for_parent(context: AgentContext, answer: str) -> tuple[str | None, list[Write]]:
    """None if the answer is short enough; else a summary that points to the whole, and the writes that store that."""
    words, chars = context.limits.summary_words, context.limits.summary_chars
    if _cut(answer, words, chars) == answer:
        return None, []
    note_size = len(context.run.id) + 90
    words, chars = max(words - 6, 1), max(chars - note_size, 1)
    summaries = context.history.summaries
    while len(summaries) < _ATTEMPTS and not any(each and _cut(each, words, chars) == each for each in summaries):
        aim = min(words, chars // 8) * 4 // (5 + 5 * len(summaries)) + 1
        try:
            async with context.work():
                summary, usage, call = await summarise(context, _PROMPT, [answer], words=aim)
                await context.commit_call(Summarised(summary=summary, usage=usage), call)
        except BeamtreeError as error:
            if error.kind == "draining":
                raise
            break  # the answer is whole and paid for: a cut that says so is better than a failure
    best = next(filter(None, reversed(summaries)), answer)
    shown = _cut(best, words, chars)
    handle, write = store_output(context.run.id, answer)
    label = "Summary." if shown == best != answer else "Cut."
    return f"{shown}\n[{label} Whole text: {pointer(handle)}]", [write]


def _cut(text: str, words: int, chars: int) -> str:
    first_too_many = next(islice(re.finditer(r"\S+", text[:chars]), words, None), None)
    return text[: first_too_many.start()].rstrip() if first_too_many else text[:chars]
