"""Reading [[SUPPRESS:@target:reason]] and [[RELEASE:@target]] out of text, in time linear in the text."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# Before Python 3.11.5, `(...)*+` goes wrong round a lookahead, so the reason is an atomic group.
_TOKEN = re.compile(
    r"\[\[\s*+(?P<verb>suppress|release)\s*+:\s*+@?(?P<target>[^\s:\[\]]++)\s*+"
    r"(?::(?P<reason>(?>(?:[^\[\]]++|(?!\[\[|\]\](?!\])).)*)))?\]\][ \t]*+",
    re.IGNORECASE | re.DOTALL,
)
# Far looser than _TOKEN: whatever a model could tidy up into a token.
_QUOTED = re.compile(r"\[ ?\[ ?(?P<verb>suppress|release) ?: ?@? ?(?P<target>[\w.-]++(?: ?/ ?\d++)?)")
_ATTEMPT = re.compile(r"\[\[\s*+(?:suppress|release)\b[\s:@]*+(?P<target>[\w./-]{0,100})", re.IGNORECASE)
_MOST_TOLD = 10
_FENCE = re.compile(r"(?<!`)`{3,}+|^[ \t>]*+~{3,}+", re.MULTILINE)
_ESCAPE = re.compile(r"\\++(?:u(?P<code>[0-9a-fA-F]{4})|(?P<space>[nrt]))?|&#?\w{1,8};")
_INVISIBLE = re.compile(r"[\u00ad\u200b-\u200f\u2060\ufeff]+")


@dataclass(frozen=True, slots=True)
class Token:
    """One [[...]] in a reply. Its `verb` is "suppress" or "release"."""

    verb: str
    target: str
    reason: str


def split_target(target: str) -> tuple[str, int | None]:
    """The role and the index that a target such as @role/2 names. No index means all of that role."""
    name = target.strip().removeprefix("@")
    role, slash, index = name.rpartition("/")
    return (role, int(index)) if slash and index.isdecimal() and len(index) < 10 else (name, None)


def take_tokens(text: str) -> tuple[str, list[Token]]:
    """The text without the tokens that stand outside code fences, and those tokens."""
    tokens: list[Token] = []

    def take(match: re.Match[str]) -> str:
        tokens.append(Token(match["verb"].casefold(), match["target"], match["reason"] or ""))
        return ""

    rest = "".join(part if fenced else _TOKEN.sub(take, part) for part, fenced in _split_at_fences(text))
    return (rest.strip() if tokens else text), tokens


def why_ignored(text: str, *, whole: bool) -> list[str]:
    """The target of each token that is left in a reply, with the reason. A `whole` one has had its tokens taken."""
    reasons: dict[str, None] = {}
    for part, fenced in _split_at_fences(text):
        why = "it stands inside a code fence" if fenced else "it is not of the form [[SUPPRESS:@role:reason]]"
        for match in _ATTEMPT.finditer(part):
            reasons[f"@{match['target']}: {why if whole else 'the reply was not whole'}"] = None
    return list(reasons)[:_MOST_TOLD]


class QuotedTokens:
    """The tokens that stand in an agent's inputs, however they are spelt there and whatever reason they give."""

    def __init__(self, inputs: Iterable[str]) -> None:
        self._indexes: dict[tuple[str, str], set[int | None]] = {}
        for text in inputs:
            for match in _QUOTED.finditer(_plain(text)):
                role, index = split_target(match["target"].replace(" ", ""))
                self._indexes.setdefault((match["verb"], role), set()).add(index)

    def __contains__(self, token: Token) -> bool:
        """Whether one of them has this verb and names any of the same agents."""
        role, index = split_target(_plain(token.target))
        indexes = self._indexes.get((token.verb, role), set())
        return bool(indexes) and (index is None or index in indexes or None in indexes)


def quotes_a_token(text: str) -> bool:
    return _QUOTED.search(_plain(text)) is not None


def _plain(text: str) -> str:
    """Undo JSON, Markdown and HTML escaping, and even out case and spacing."""
    text = unicodedata.normalize("NFKC", _ESCAPE.sub(_unescaped, text))
    return " ".join(_INVISIBLE.sub("", text).casefold().split())


def _unescaped(match: re.Match[str]) -> str:
    if match["code"]:
        return chr(int(match["code"], 16))
    return " " if match["space"] else html.unescape(match[0].lstrip("\\"))


def _split_at_fences(text: str) -> Iterator[tuple[str, bool]]:
    """(part, whether it is fenced). As in Markdown, a shorter fence closes nothing, and an open one runs to the end."""
    start, opening = 0, ""
    for match in _FENCE.finditer(text):
        fence = match[0].lstrip(" \t>")
        if not opening:
            yield text[start : match.start()], False
            start, opening = match.start(), fence
        elif fence.startswith(opening):
            yield text[start : match.end()], True
            start, opening = match.end(), ""
    yield text[start:], bool(opening)
