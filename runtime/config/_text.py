"""Text files as editors really save them: any Unicode encoding, with or without a BOM, and any line ending."""

from __future__ import annotations

import codecs
import re

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_UNDECODED = re.compile("[\ud800-\udfff]")

NOT_UNICODE = "is not UTF-8 (an old encoding such as Windows-1252?); save the file as UTF-8"


def decode(data: bytes) -> str:
    """The text, with "\\n" ending each line. Raises ValueError if it is not text at all.

    One legacy encoding cannot be told from another, so none is guessed. Such bytes are kept as surrogates, which
    `is_undecoded` finds: only the line or value that holds them need fail.
    """
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    except UnicodeDecodeError:
        raise ValueError(f"it starts as {encoding.upper()} but does not go on so; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it is not plain text, or it mixes encodings; save it as UTF-8 text")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves a BOM at the start of a line, and DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def is_undecoded(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as a zero byte beside each Latin letter, space and line end.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if len(data) % 2 or max(even, odd) * 8 <= len(data[:4096]):
        return "utf-8"
    return "utf-16-le" if odd > even else "utf-16-be"
