"""From a response's bytes to a reply. The SDKs' own stream classes cost several times as much CPU."""

from __future__ import annotations

import json
from codecs import BOM_UTF8
from typing import Any

import jiter

from runtime.model import Reply
from runtime.providers._wire import Fault
from runtime.providers._wires._dialect import Decoder, Json, cap_in
from runtime.providers._wires._errors import stream_fault

MAX_STREAM_BYTES = 256 << 20  # far above the longest reply, with an event for each token
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_HEAD = 4096
_DATA = (b"data:", BOM_UTF8 + b"data:")
_ERROR = (b"error:", b"event: error", b"event:error")
_LONGEST_TOKEN = 8  # characters, as an average that no honest reply reaches
_SLACK = 1024  # characters
_REASONING_SLACK = 1 << 16  # some servers do not count reasoning towards the cap
_SHORTEST_STEP = 1 << 13  # bytes between two looks at a reply's length


class EventStream:
    """Feeds server-sent events to a decoder, however the bytes were split.

    It stops at a reply that is plainly past its cap, since some servers ignore it. A character takes at least a byte,
    so the reply is measured only once enough bytes have come for that. The data of each event is added to `kept`.
    """

    def __init__(self, decoder: Decoder, kept: list[bytes] | None = None) -> None:
        self.decoder = decoder
        self._kept = kept
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._size = 0
        self._on_event = decoder.feed
        self._most = cap * _LONGEST_TOKEN + _SLACK if (cap := cap_in(decoder.request_body)) else MAX_STREAM_BYTES
        self._look_at = min(max(self._most, _SHORTEST_STEP), MAX_STREAM_BYTES)
        self.overran = False
        self.ended = False
        """Nothing more is to be read, which is not to say that the reply is whole."""
        self._head: bytes | None = b""  # kept until the first event, to say what came instead

    def feed(self, chunk: bytes) -> str:
        """Return the text that these bytes complete. Raises Fault."""
        if (size := self._size + len(chunk)) > self._look_at:
            return self._feed_and_measure(chunk)
        self._size = size
        if self._head is not None and len(self._head) < _HEAD:
            self._head += chunk[:_HEAD]
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._line and lines:
            lines[0], self._line = b"".join([*self._line, lines[0]]), []
        if rest:
            self._line.append(rest)
        try:
            return self._read(lines)
        except _MALFORMED as error:
            raise _malformed(error) from None

    def reply(self) -> Reply:
        """Raises Fault unless the final event came."""
        try:
            reply = self.decoder.cut_off() if self.overran else self.decoder.reply()
        except _MALFORMED as error:
            raise _malformed(error) from None
        if reply is None:
            raise self._why_unfinished()
        return reply

    def _feed_and_measure(self, chunk: bytes) -> str:
        texts = []
        while len(chunk) > (room := self._look_at - self._size):
            texts.append(self.feed(chunk[:room]))
            chunk = chunk[room:]
            if self._size >= MAX_STREAM_BYTES:
                raise Fault(
                    "bad_reply", f"the stream passed {MAX_STREAM_BYTES >> 20} MB; check the server", retry=False
                )
            try:
                calls, reasoning = self.decoder.unspoken()
                # A server may send each call twice.
                left = self._most - max(len(self.decoder.text()) + calls // 2, reasoning - _REASONING_SLACK)
            except _MALFORMED as error:
                raise _malformed(error) from None
            if left < 0 and not self.ended:
                self.overran = self.ended = True
                return "".join(texts)
            self._look_at = min(self._size + max(left, _SHORTEST_STEP, self._size // 4), MAX_STREAM_BYTES)
        return "".join(texts) + self.feed(chunk)

    def _read(self, lines: list[bytes]) -> str:
        texts, data, decoder, kept = [], self._data, self.decoder, self._kept
        for line in lines:
            if line.startswith(_DATA):
                data.append(line.partition(b":")[2])
            elif data and line in (b"", b"\r"):
                payload, self._head = b"\n".join(data).strip(), None
                data.clear()
                if payload == b"[DONE]":
                    self.ended = decoder.saw_done = True
                elif payload:
                    texts.append(self._on_event(parse_json(payload)))
                    if kept is not None:
                        kept.append(payload)
            elif line.startswith(_ERROR):
                if line.startswith(b"error:"):
                    raise stream_fault(_parse_loosely(line.partition(b":")[2]))
                self._on_event = _raise_error
        self.ended |= decoder.ended
        return "".join(texts)

    def _why_unfinished(self) -> Fault:
        head = (self._head or b"").lstrip()
        if head.startswith(b"<"):
            return Fault("broken_stream", "an HTML page came in place of a stream; check base_url, and any proxy")
        if head.startswith(b"{"):
            try:
                body = parse_json(head)
            except _MALFORMED:
                body = {}
            if body.get("error"):
                return stream_fault(body)
            return Fault("broken_stream", "plain JSON came in place of a stream; the server must support streaming")
        return Fault("broken_stream", "the stream ended before its final event")


def parse_json(payload: bytes) -> Any:
    try:
        return jiter.from_json(payload, cache_mode="keys")
    except ValueError:
        # Half a character is valid JSON to most, but could be neither stored nor sent back.
        lenient = json.loads(payload.decode(errors="replace"))
        return json.loads(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))


def _parse_loosely(payload: bytes) -> Any:
    try:
        return parse_json(payload)
    except _MALFORMED:
        return payload.decode(errors="replace").strip()


def _raise_error(event: Json) -> str:
    raise stream_fault(event)


def _malformed(error: Exception) -> Fault:
    return Fault("broken_stream", f"a malformed event ({type(error).__name__}); check that `api` suits this server")
