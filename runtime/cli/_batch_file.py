"""A batch file: one task a line, as text or as a JSON object."""

from __future__ import annotations

import difflib
import hashlib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.config import NOT_UNICODE, decode, is_undecoded

from ._exit import CommandError, Status

MAX_BYTES = 256 * 1024 * 1024

_OPTIONS = ("role", "team", "model", "session", "plan", "depth", "timeout", "on_busy", "account", "limits")
_FIELDS = ("task", "id", *_OPTIONS)
_ADDED_FIELDS = ("on_busy", "account", "limits", "attachments")  # older files have their like as data: "account_id"
_MOST_WARNINGS = 5
_NOT_IN_EVERY_ID = ("id", "timeout", "on_busy", "account", "limits")
_MEANT_AS_JSON = re.compile(r"""\{\s*(?:["'\u201c}]|\w+\s*:|$)""")
_ONE_JSON_DOCUMENT = re.compile(r"""[\[{]$|\[\s*\{\s*(?:"|$)|\[\s*".*"\s*[,\]]$""")


@dataclass(frozen=True, slots=True)
class BatchLine:
    """A request to submit, with its id; or, if `problem` is set, why the line holds none."""

    number: int
    request: dict[str, Any]
    problem: str | None = None


class BatchFile:
    """The lines of a batch, as requests with stable ids. "-" reads standard input.

    `defaults` are the command's options, which a JSON line may override.

    Attributes:
        warnings: About fields of the lines read so far that are ignored, but may not be meant to be.
    """

    def __init__(self, path: Path, defaults: Mapping[str, Any]) -> None:
        self.warnings: dict[str, None] = {}
        self._defaults = defaults
        self._identity = "-" if str(path) == "-" else str(path.resolve())
        self._folder = path.parent
        self._only_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        try:
            self._lines = _lines_of(path)
        except OSError as error:
            raise CommandError(Status.USAGE, f"{path}: {error.strerror}; name a file with one task a line") from None
        except ValueError as error:
            raise CommandError(Status.USAGE, f"{path}: {error}") from None

    def __len__(self) -> int:
        return len(self._lines)

    def lines(self, default_model: Sequence[str] = ()) -> Iterator[BatchLine]:
        """`default_model` is the runtime's. A line that names no model is another run once its first choice changes."""
        first_choice = {"model": default_model[0]} if default_model else {}
        repeats: Counter[str] = Counter()
        first_use: dict[str, int] = {}
        for number, text in self._lines:
            try:
                request = self._request(text)
            except ValueError as error:
                yield BatchLine(number, {"id": self._id({"task": text}, repeats)}, str(error))
                continue
            if "id" not in request:
                yield BatchLine(number, request | {"id": self._id(first_choice | request, repeats)})
            elif (first := first_use.setdefault(request["id"], number)) != number:
                yield BatchLine(number, request, f"line {first} has the same id; give each line its own")
            else:
                yield BatchLine(number, request)

    def has_own_options(self) -> bool:
        """Whether any line asks for another role, model or the like than the command does."""
        requests = (line.request for line in self.lines() if not line.problem)
        return any(request.get(name) != self._defaults.get(name) for request in requests for name in _OPTIONS)

    def _request(self, text: str) -> dict[str, Any]:
        if is_undecoded(text):
            raise ValueError(f"the line {NOT_UNICODE}")
        is_json = self._only_json or _MEANT_AS_JSON.match(text)
        own: dict[str, Any] = _parse_json(text, self._warn) if is_json else {"task": text}
        if "attachments" in own:
            own["attachments"] = [self._folder / each for each in own["attachments"]]
        replaced = ("role", "team") if "role" in own or "team" in own else ()
        if "limits" in own:
            own["limits"] = self._defaults.get("limits", {}) | own["limits"]
        return {name: value for name, value in self._defaults.items() if name not in replaced} | own

    def _warn(self, warning: str) -> None:
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings[warning] = None

    def _id(self, request: Mapping[str, Any], repeats: Counter[str]) -> str:
        """The same for as long as the line means the same, wherever in the file it moves."""
        meaning = [self._identity, *(request.get(name) for name in _FIELDS if name not in _NOT_IN_EVERY_ID)]
        meaning += ({name: request[name]} for name in ("instructions", "data", "account") if request.get(name))
        meaning += map(_content_hash, request.get("attachments", ()))
        digest = hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:20]
        repeats[digest] += 1
        return digest if repeats[digest] == 1 else f"{digest}-{repeats[digest]}"


def _content_hash(path: Path) -> str:
    """Why one cannot be read is told when its line is submitted. A pipe or a device could be read only once."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return str(path)


def _lines_of(path: Path) -> list[tuple[int, str]]:
    if path.suffix.lower() in (".csv", ".tsv", ".xls", ".xlsx", ".ods"):
        raise ValueError("a table is not a batch file; save its tasks as text, one a line, or as JSON Lines")
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than a batch may be ({MAX_BYTES // 2**20} MiB); split it")
    numbered = enumerate(decode(data).split("\n"), start=1)
    lines = [(number, text) for number, line in numbered if (text := line.strip().strip("\u200b").strip())]
    if not lines:
        raise ValueError("it holds no task; write one a line")
    if _ONE_JSON_DOCUMENT.match(lines[0][1]):
        raise ValueError("it is a JSON array or indented JSON; write one object a line, as `jq -c '.[]'` does")
    return lines


def _parse_json(text: str, warn: Callable[[str], None]) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ValueError(
            f'not valid JSON ({error.msg.removesuffix(" at")} at column {error.colno}); write {{"task": "..."}}'
        ) from None
    except RecursionError:
        raise ValueError('the JSON is nested too deeply; write {"task": "..."}') from None
    if isinstance(value, str):
        value = (("task", value),)
    if not isinstance(value, tuple):
        raise ValueError('the JSON is not an object; write {"task": "..."}')
    fields: dict[str, Any] = {}
    for written, item in value:
        name = written.strip().lower()
        name = "attachments" if name == "attach" else name  # as the command's option is spelt
        if name in fields:
            raise ValueError(f'"{name}" is given twice; keep one')
        if name == "attachments" and item is not None and not all(isinstance(each, str) for each in _as_list(item)):
            warn(f"the field {written!r} is ignored where it is not a list of paths")
        elif name in _FIELDS or name == "attachments":
            fields[name] = _field(name, item)
        elif close := difflib.get_close_matches(name, (*_FIELDS, "attachments"), n=1, cutoff=0.82):
            if close[0] not in _ADDED_FIELDS:
                raise ValueError(f"unknown field {written!r}; did you mean {close[0]!r}?")
            warn(f"the field {written!r} is ignored; did you mean {close[0]!r}?")
    if not (fields.get("task") or "").strip():
        raise ValueError('the line has no task; write {"task": "..."}')
    return {name: item for name, item in fields.items() if item is not None}


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _field(name: str, value: object) -> object:
    if value is None:
        return None
    if name == "timeout":
        from runtime._settings import parse_duration

        return parse_duration(value)
    if name == "depth":
        if not (digits := str(value).strip().removesuffix(".0")).isdecimal():
            raise ValueError('"depth" must be a whole number of 0 or more')
        return int(digits)
    if name == "attachments":
        return list(filter(None, _as_list(value)))
    if name == "plan":
        if not isinstance(value, bool):
            raise ValueError('"plan" must be true or false')
        return value
    if name == "limits":
        if not isinstance(value, tuple):
            raise ValueError('"limits" must be an object, such as {"steps_per_run": 20}')
        return dict(value)
    if name in ("id", "session", "account") and type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be text, in quotes')
    if is_undecoded(value):
        raise ValueError(f'"{name}" holds half of a surrogate pair; write the whole character')
    return value if name in ("task", "account") else value.strip() or None
