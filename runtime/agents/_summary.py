"""What a parent is shown of a subagent's long answer."""

from __future__ import annotations

import re
from itertools import islice

from runtime.agents import _steps as steps
from runtime.agents._aside import pointer, store_aside
from runtime.agents._compaction import summarise
from runtime.agents._incarnation import Incarnation
from runtime.errors import BeamtreeError
from runtime.journal import Write

_ATTEMPTS = 2
_PROMPT = "Summarise this report for the colleague who asked for it. Keep its conclusions, numbers and sources."


async def summary_for_parent(agent: Incarnation, answer: str) -> tuple[str | None, list[Write]]:
    """None if the answer is short enough; else a summary that points to the whole, and the writes that store that."""
    words, chars = agent.limits.summary_words, agent.limits.summary_chars
    if _cut(answer, words, chars) == answer:
        return None, []
    note_size = len(agent.crew.run) + 90
    words, chars = max(words - 6, 1), max(chars - note_size, 1)
    summaries = agent.history.summaries
    while len(summaries) < _ATTEMPTS and not any(each and _cut(each, words, chars) == each for each in summaries):
        aim = min(words, chars // 8) * 4 // (5 + 5 * len(summaries)) + 1
        try:
            async with agent.step():
                summary, usage = await summarise(agent, _PROMPT, [answer], words=aim)
                await agent.commit(steps.Summarised(summary=summary, usage=usage))
        except BeamtreeError as error:
            if error.kind == "draining":
                raise
            break  # the answer is whole and paid for: a cut that says so is better than a failure
    agent.check_alive()
    best = next(filter(None, reversed(summaries)), answer)
    shown = _cut(best, words, chars)
    handle, writes = store_aside(agent.crew, answer)
    label = "Summary." if shown == best != answer else "Cut."
    return f"{shown}\n[{label} Whole text: {pointer(handle)}]", writes


def _cut(text: str, words: int, chars: int) -> str:
    first_too_many = next(islice(re.finditer(r"\S+", text[:chars]), words, None), None)
    return text[: first_too_many.start()].rstrip() if first_too_many else text[:chars]
