"""What the text that a person types is sent as. Code will write `if await ctx.receive(...)`, and any text is true."""

from __future__ import annotations

import re

from runtime.errors import UsageError

_WORDS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_MEANS_NO = re.compile(
    r"\W*(?:(?:no|nope|nah|not|never|false|don['\u2019]?t|do not|deny|denied|reject(?:ed)?)\b|n\W*\Z)", re.I
)


def means_no(text: str) -> bool:
    return _MEANS_NO.match(text) is not None


def read_answer(text: str) -> bool | str:
    """Yes and no are booleans, and quotes keep text as it is. Other text that begins as a refusal does is refused."""
    bare = text.strip().lstrip("\ufeff")
    if not bare:
        raise UsageError("empty_message", "the answer is empty; type yes, no or some text")
    if (word := bare.rstrip(".! ").lower()) in _WORDS:
        return _WORDS[word]
    if len(bare) > 1 and bare[0] == bare[-1] == '"' and '"' not in bare[1:-1]:
        return bare[1:-1]
    if means_no(bare):
        raise UsageError(
            "unclear_answer",
            f"{bare[:40]!r} looks like a no, but as text it would count as true, so nothing was sent; "
            "answer just no, or put double quotes around it to send the text",
        )
    return text
