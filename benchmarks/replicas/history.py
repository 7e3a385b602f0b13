"""What happened in a run, as lines of JSON that every process appends to one file, outside the journal."""

import json
import os
import time
from pathlib import Path


class History:
    def __init__(self, folder):
        self._path = Path(folder) / "history.jsonl"
        self._file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._events = []
        self._read = 0

    def record(self, kind, **fields):
        """One write, so that neither a kill nor another process can split the line."""
        os.write(self._file, json.dumps({"kind": kind, "at": time.time(), **fields}).encode() + b"\n")

    def events(self):
        """All so far, in the order of their writes."""
        with self._path.open("rb") as file:
            file.seek(self._read)
            lines = file.read().split(b"\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        self._events += map(json.loads, lines)
        return self._events

    def close(self):
        os.close(self._file)
