"""Turns a config, a batch or a task into text: UTF-8, UTF-16 or UTF-32, with any line ending."""

from __future__ import annotations

import json
import re

NOT_UNICODE = "is not UTF-8 (an old encoding such as Windows-1252?); save the file as UTF-8"


def decode(data: bytes) -> str:
    """The text, with "\\n" ending each line. Raises ValueError if it is not text at all.

    Bytes in a legacy encoding are kept as surrogates, which `is_undecoded` finds: only the line or value that holds
    them need fail.
    """
    encoding = json.detect_encoding(data)
    # `json` judges UTF-16 without a BOM by its first letter, and ours need not be Latin.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if encoding not in ("utf-16", "utf-32") and max(even, odd) * 8 > len(data[:4096]):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    except UnicodeDecodeError:
        raise ValueError(f"it starts as {encoding.upper()} but does not go on so; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it is not plain text, or it mixes encodings; save it as UTF-8 text")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves a BOM at the start of a line, and DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def is_undecoded(text: str) -> bool:
    return not text.isascii() and re.search("[\ud800-\udfff]", text) is not None
