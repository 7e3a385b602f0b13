"""A run as one JSON document: its record, its entries and the blobs that they name, as the journal has them.

So it grows as the journal does, is read by the same code, and opens in every version that opens the journal.
"""

from __future__ import annotations

import asyncio
import base64
import json
from typing import Any, Literal

from pydantic import Base64Bytes, ValidationError

from runtime import journal
from runtime._attachment import blob_name
from runtime._recorded import brief
from runtime._values import Value
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import RunRecord
from runtime.sessions import request_of
from runtime.steps._reader import StepReader, Stored

FORMAT, VERSION = "beamtree-run", 1
MAX_BYTES = 200_000_000
_AT_ONCE = 250


class _ExportedRun(Value):
    id: str
    session: str
    status: str
    accepted_at: float
    finished_at: float | None
    request: dict[str, Any]
    result: dict[str, Any] | None


class _ExportedEntry(Value):
    agent: str
    at: float
    entry: Any


class _ExportedBlob(Value):
    name: str
    text: str | None = None
    base64: Base64Bytes = b""


class _Document(Value):
    format: Literal["beamtree-run"]
    version: int
    run: _ExportedRun
    entries: tuple[_ExportedEntry, ...]
    blobs: tuple[_ExportedBlob, ...]


class Exported:
    """An export, read as a journal that holds one run. Raises UsageError, "bad_recording", which names `source`."""

    def __init__(self, document: object, source: str) -> None:
        remedy = "make one with `beamtree export ID`"
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise UsageError("bad_recording", f"{source} is no exported run; {remedy}")
        if isinstance(version := document.get("version"), int) and version > VERSION:
            why = f"{source} has version {version}, and this beamtree reads up to {VERSION}; upgrade beamtree"
            raise UsageError("bad_recording", why)
        try:
            parsed = _Document.model_validate(document)
            self.blobs = {x.name: x.base64 if x.text is None else x.text.encode() for x in parsed.blobs}
        except (ValidationError, UnicodeError) as error:
            raise UsageError("bad_recording", f"{source} is damaged ({brief(error)}); {remedy}") from None
        run, result = parsed.run, parsed.run.result and json.dumps(parsed.run.result)
        request = json.dumps(run.request)
        self.record = RunRecord(
            run.id, run.session, request, run.status, result or None, run.accepted_at, run.finished_at
        )
        self._entries = [
            journal.Entry(run.id, each.agent, seq, json.dumps(each.entry), each.at)
            for seq, each in enumerate(parsed.entries)
        ]

    async def run(self, id: str) -> RunRecord | None:
        return self.record

    async def entries(self, run: str, *, since: int) -> list[journal.Entry]:
        return self._entries[since:]

    async def blob(self, run: str, name: str, session: str | None = None) -> bytes | None:
        return self.blobs.get(name)


class _Collecting:
    """A journal that keeps the blobs that are read from it."""

    def __init__(self, stored: Stored) -> None:
        self.blobs: dict[str, bytes] = {}
        self._stored = stored
        self._size = 0

    async def run(self, id: str) -> RunRecord | None:
        return await self._stored.run(id)

    async def entries(self, run: str, *, since: int) -> list[journal.Entry]:
        return await self._stored.entries(run, since=since)

    async def blob(self, run: str, name: str, session: str | None = None) -> bytes | None:
        if name not in self.blobs and (data := await self._stored.blob(run, name, session)) is not None:
            self.blobs[name], self._size = data, self._size + len(data)
        if self._size > MAX_BYTES:
            why = f"run {run} has more than {MAX_BYTES:,} bytes of outputs and attachments; read it with `show --steps`"
            raise UsageError("too_large", why)
        return self.blobs.get(name)


async def export_run(stored: Stored, id: str) -> dict[str, Any]:
    """The document. Raises UsageError, "unknown_run" or "too_large", and BeamtreeError, "unreadable"."""
    reader = StepReader(collecting := _Collecting(stored), id)
    rows, record = await reader.catch_up(), reader.record
    await reader.all()
    for attachment in reader.attachments():
        await collecting.blob(id, blob_name(attachment), record.session)
    entries = []
    try:
        result = json.loads(record.result) if record.result else None
        for count, row in enumerate(rows, 1):
            entries.append({"agent": row.task, "at": row.at, "entry": json.loads(row.data)})
            if not count % _AT_ONCE:
                await asyncio.sleep(0)
    except ValueError:
        raise BeamtreeError("unreadable", f"run {id} is damaged in the journal; restore a backup") from None
    facts = {name: getattr(record, name) for name in ("id", "session", "status", "accepted_at", "finished_at")}
    return {
        "format": FORMAT,
        "version": VERSION,
        "run": {**facts, "request": request_of(record), "result": result},
        "entries": entries,
        "blobs": [_blob_json(name, data) for name, data in collecting.blobs.items()],
    }


def _blob_json(name: str, data: bytes) -> dict[str, str]:
    if name.startswith("attachment/"):
        return {"name": name, "base64": base64.b64encode(data).decode()}
    return {"name": name, "text": data.decode(errors="replace")}
