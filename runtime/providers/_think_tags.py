"""Reasoning that a server leaves in `<think>` tags at the start of a reply's text."""

from __future__ import annotations

from runtime.model import Reasoning, Reply

_OPEN, _CLOSE = "<think>", "</think>"
THINK_TAGS = "think_tags"
"""The type of the reasoning block that keeps the text, tags and all."""


class ThinkFilter:
    """Holds a stream's first chunks back until the answer begins. From then on it is `done`, and is not to be fed."""

    __slots__ = ("_held", "_inside", "_thought", "done")

    def __init__(self) -> None:
        self.done = False
        self._held = ""
        self._inside = False
        self._thought = False

    def feed(self, chunk: str) -> str:
        """Return what is now known to be the answer."""
        text = self._held + chunk
        while True:
            if self._inside:
                _, closed, rest = text.partition(_CLOSE)
                if not closed:
                    self._held = text[-len(_CLOSE) :]
                    return ""
                text, self._inside = rest, False
            start = text.lstrip()
            if start.startswith(_OPEN):
                text, self._inside, self._thought = start[len(_OPEN) :], True, True
            elif _OPEN.startswith(start):
                self._held = text
                return ""
            else:
                self.done = True
                return start if self._thought else text


def without_think_tags(reply: Reply, model: str) -> Reply:
    """The reply with its leading reasoning out of the text. A finished answer whose tag is never closed is left."""
    whole = text = reply.message.text
    while (start := text.lstrip()).startswith(_OPEN) and (_CLOSE in start or reply.stop != "end"):
        text = start.partition(_CLOSE)[2].lstrip()
    if len(text) == len(whole):
        return reply
    reasoning = reply.message.reasoning
    if reply.message.tool_calls:  # such models want it back, but only within a tool loop
        reasoning += (Reasoning(model=model, block={"type": THINK_TAGS, "value": whole[: len(whole) - len(text)]}),)
    return reply.model_copy(update={"message": reply.message.model_copy(update={"text": text, "reasoning": reasoning})})
