"""From a response's bytes to a reply. The SDKs' own stream classes cost several times as much CPU."""

from __future__ import annotations

import json
from codecs import BOM_UTF8
from typing import Any

import jiter

from runtime.model import Reply
from runtime.providers._wire import Fault
from runtime.providers._wires._dialect import Decoder
from runtime.providers._wires._errors import stream_fault

MAX_STREAM_BYTES = 256 << 20  # far above the longest reply, with an event for each token
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_HEAD = 4096
_DATA = (b"data:", BOM_UTF8 + b"data:")


class EventStream:
    """Feeds server-sent events to a decoder, however the bytes were split."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._size = 0
        self._done = False
        self._head: bytes | None = b""  # kept until the first event, to say what came instead

    @property
    def ended(self) -> bool:
        """Nothing more can follow, which is not to say that the reply is whole."""
        return self._done or self.decoder.ended

    def feed(self, chunk: bytes) -> str:
        """Return the text that these bytes complete. Raises Fault."""
        self._size += len(chunk)
        if self._size > MAX_STREAM_BYTES:
            raise Fault("bad_reply", f"the stream passed {MAX_STREAM_BYTES >> 20} MB; check the server", retry=False)
        if self._head is not None and len(self._head) < _HEAD:
            self._head += chunk[:_HEAD]
        self._line.append(chunk)
        if b"\n" not in chunk:
            return ""
        *lines, rest = b"".join(self._line).split(b"\n")
        self._line = [rest] if rest else []
        try:
            return self._read(lines)
        except _MALFORMED as error:
            raise _malformed(error) from None

    def reply(self) -> Reply:
        """Raises Fault unless the final event came."""
        try:
            reply = self.decoder.reply()
        except _MALFORMED as error:
            raise _malformed(error) from None
        if reply is None:
            raise self._why_unfinished()
        return reply

    def _read(self, lines: list[bytes]) -> str:
        texts, data, decoder = [], self._data, self.decoder
        for line in lines:
            if line.startswith(_DATA):
                data.append(line.partition(b":")[2])
            elif data and line in (b"", b"\r"):
                payload, self._head = b"\n".join(data).strip(), None
                data.clear()
                if payload == b"[DONE]":
                    self._done = True
                elif payload:
                    texts.append(decoder.feed(_parse(payload)))
        return "".join(texts)

    def _why_unfinished(self) -> Fault:
        head = (self._head or b"").lstrip()
        if head.startswith(b"<"):
            return Fault("broken_stream", "an HTML page came in place of a stream; check base_url, and any proxy")
        if head.startswith(b"{"):
            try:
                body = _parse(head)
            except _MALFORMED:
                body = {}
            if body.get("error"):
                return stream_fault(body)
            return Fault("broken_stream", "plain JSON came in place of a stream; the server must support streaming")
        return Fault("broken_stream", "the stream ended before its final event")


def _parse(payload: bytes) -> Any:
    try:
        return jiter.from_json(payload, cache_mode="keys")
    except ValueError:
        # Half a character is valid JSON to most, but could be neither stored nor sent back.
        lenient = json.loads(payload.decode(errors="replace"))
        return json.loads(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))


def _malformed(error: Exception) -> Fault:
    return Fault("broken_stream", f"a malformed event ({type(error).__name__}); check that `api` suits this server")
