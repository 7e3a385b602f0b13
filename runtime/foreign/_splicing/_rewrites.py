"""Signs that a request goes on from a reply that it does not repeat, since the program has rewritten its history."""

from __future__ import annotations

import re
from collections.abc import Iterable

from runtime.foreign._splicing._record import ExchangeNode
from runtime.foreign._splicing._requests import FramedRequest

_TELLING_CHARS = 6  # a shorter id may be in a text by chance
_SUMMARY_CHARS = 20


def quotes_a_call(request: FramedRequest, node: ExchangeNode) -> bool:
    """Whether its text has the id of one of that reply's calls, as a transcript has."""
    return any(len(x.id) >= _TELLING_CHARS and _has_words(request.text, x.id) for x in node.calls)


def is_transcript_of(request: FramedRequest, node: ExchangeNode) -> bool:
    """Whether it tells that conversation in words: to the same agent, or to the one that it was handed to."""
    return quotes_a_call(request, node) and (node.calls != node.tool_calls or request.has_role_of(node.request))


def has_summary(request: FramedRequest, summary: ExchangeNode, node: ExchangeNode) -> bool:
    """Whether it gives that reply's agent the answer of `summary`."""
    words = "".join(each.text for each in summary.said).strip()
    return len(words) >= _SUMMARY_CHARS and words in request.text and request.has_role_of(node.request)


def may_go_on_from(request: FramedRequest, node: ExchangeNode, running: Iterable[ExchangeNode]) -> bool:
    """Whether it gives that reply's agent the same task with more words. Those may be notes, or another task.

    `running` are the replies whose tools ran as it came. A task that is an argument of theirs is a subagent's.
    """
    first = node.root().request
    if not (node.tool_calls and _has_tools_of(request, node)) or request.history() == node.request.history():
        return False
    lines = first.text.strip().splitlines()
    if not (lines and _has_words(request.text, lines[0])):
        return False
    given = {text for each in running for call in each.calls for text in call.texts}
    return (first.text in request.text or _names_a_call(request, node)) and request.history()[-1] not in given


def _names_a_call(request: FramedRequest, node: ExchangeNode) -> bool:
    return any(request.text.count(x.name) > node.request.text.count(x.name) for x in node.tool_calls)


def _has_tools_of(request: FramedRequest, node: ExchangeNode) -> bool:
    return bool(request.tools) and request.tools.keys() == node.request.tools.keys()


def _has_words(text: str, words: str) -> bool:
    return words in text and bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text))
