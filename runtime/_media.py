"""What the bytes of an attachment say of its type, and of how many tokens it takes."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from runtime.errors import UsageError

PDF = "application/pdf"
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    PDF: re.compile(rb".{0,1024}?%PDF-", re.DOTALL),
}

_PIXELS_PER_TOKEN = 750
_FEWEST_TOKENS, _MOST_TOKENS = 300, 5_000  # of an image: providers scale a large one down
_TOKENS_PER_PAGE = 3_000  # its text, and a picture of it
_BYTES_PER_PAGE = 50_000  # where the pages cannot be counted, as in an encrypted file
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_PARTS = 1_000  # segments or streams that are looked at
_MOST_INFLATED = 20_000_000
_PAGE = re.compile(rb"/Type\s{0,8}/Page\b")
_OBJECT_STREAM = re.compile(rb"/ObjStm.{0,300}?stream\r?\n", re.DOTALL)


def type_of(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(data)), None)


def unsupported(what: str) -> UsageError:
    why = f"{what} cannot be attached; the types are {', '.join(_SIGNATURES)}, so convert it, or give it as text"
    return UsageError("unsupported_attachment", why)


def checked_type(data: bytes, media_type: str, what: str) -> str:
    """The media type in its usual spelling. Raises UsageError."""
    stated = str(media_type).partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
    if stated not in _SIGNATURES:
        raise unsupported(f"{media_type!r:.80}")
    if (found := type_of(data)) != stated:
        remedy = f"it is {found}, so say that" if found else "give the file's own bytes, not base64 or a path"
        raise UsageError("bad_attachment", f"the content of {what} is not {stated}; {remedy}")
    return stated


def estimate_tokens(data: bytes, media_type: str) -> int:
    if media_type == PDF:
        pages = sum(len(_PAGE.findall(part)) for part in (data, *_object_streams(data)))
        return _TOKENS_PER_PAGE * (pages or len(data) // _BYTES_PER_PAGE + 1)
    try:
        width, height = _dimensions(data, media_type)
    except struct.error:
        return _MOST_TOKENS
    return min(max(width * height // _PIXELS_PER_TOKEN, _FEWEST_TOKENS), _MOST_TOKENS)


def _dimensions(data: bytes, media_type: str) -> tuple[int, ...]:
    """In either order. Raises struct.error if the header does not give them."""
    match media_type, data[12:16]:
        case "image/png", _:
            return struct.unpack_from(">II", data, 16)
        case "image/gif", _:
            return struct.unpack_from("<HH", data, 6)
        case "image/webp", b"VP8L":
            [bits] = struct.unpack_from("<I", data, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case "image/webp", b"VP8X":
            return tuple(int.from_bytes(each, "little") + 1 for each in struct.unpack_from("3s3s", data, 24))
        case "image/webp", _:
            return tuple(each & 0x3FFF for each in struct.unpack_from("<HH", data, 26))
    at = 2
    for _ in range(_MOST_PARTS):
        marker, length = struct.unpack_from(">xBH", data, at)
        if marker in _JPEG_FRAMES:
            return struct.unpack_from(">HH", data, at + 5)
        at += 2 + length
    raise struct.error


def _object_streams(data: bytes) -> Iterator[bytes]:
    """From version 1.5 on, a PDF may keep its pages in compressed streams."""
    room = _MOST_INFLATED
    for found in islice(_OBJECT_STREAM.finditer(data), _MOST_PARTS):
        with suppress(zlib.error):
            yield (inflated := zlib.decompressobj().decompress(data[found.end() : found.end() + 100_000], room))
            if (room := room - len(inflated)) <= 0:
                return
