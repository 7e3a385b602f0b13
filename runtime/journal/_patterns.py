"""Patterns that match a text as it is, in any letter case, whatever the database's locale."""

from __future__ import annotations

import json
import re


def in_json(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_like(text: str) -> str:
    """For `LIKE ? ESCAPE '!'`."""
    return "%" + re.sub("[!%_]", r"!\g<0>", text) + "%"


def as_glob(text: str) -> str:
    return "*" + "".join(_cases(each) or (f"[{each}]" if each in "*?[" else each) for each in text) + "*"


def as_regex(text: str) -> str:
    return "".join(_cases(each) or re.escape(each) for each in text)


def _cases(letter: str) -> str:
    """A class of its forms, or "" if it has only one."""
    upper = letter.upper()
    at_end = ("A" + upper).lower()[1:]  # a sigma has a form of its own there
    forms = {each for each in (letter, letter.lower(), upper, upper.lower(), at_end) if len(each) == 1}
    return f"[{''.join(sorted(forms))}]" if len(forms) > 1 else ""
