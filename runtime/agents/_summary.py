"""What a parent is shown of a subagent's long answer."""

from __future__ import annotations

import re
from itertools import islice

from runtime.agents._condensing import Condenser
from runtime.agents._context import AgentContext
from runtime.agents._entries import Summarised, Warned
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
            summary = await Condenser(context, _PROMPT, aim).summary(answer, short=True)
            await context.commit(Summarised(summary=summary))
        except BeamtreeError as error:
            if error.kind == "draining":
                raise
            break  # the answer is whole and paid for: a cut that says so is better than a failure
    best = next(filter(None, reversed(summaries)), answer)
    shown = _cut(best, words, chars)
    handle, write = store_output(context.run.id, answer)
    label = "Summary." if shown == best != answer else "Cut."
    if label == "Cut.":
        what = f"{'the answer' if best == answer else 'a summary of the answer'} of {context.process.name}"
        seen = f"the first {len(shown):,} of {len(best):,} characters of {what}, and a handle for the whole"
        await context.commit(Warned(text=f"a lead was shown only {seen}; raise limits.summary_words and summary_chars"))
    return f"{shown}\n[{label} Whole text: {pointer(handle)}]", [write]


def _cut(text: str, words: int, chars: int) -> str:
    first_too_many = next(islice(re.finditer(r"\S+", text[:chars]), words, None), None)
    return text[: first_too_many.start()].rstrip() if first_too_many else text[:chars]
