"""The files of a session. They are values in the journal: a path never touches the disk."""

from __future__ import annotations

import asyncio
import json
import posixpath
import unicodedata
from collections.abc import Mapping
from functools import lru_cache

from runtime.agents._checks import check_size
from runtime.agents._sent import digest_of
from runtime.errors import UsageError

FILE_PREFIX = "file/"
MAX_FILES = 1000
MAX_PATH_CHARS = 200
LISTING = ""
"""Stands for the list of files, where a path is expected."""


@lru_cache(maxsize=4 * MAX_FILES)
def normal_path(path: str) -> str:
    """The one spelling of a path. The session is the root, and `..` goes no higher. Empty if it names no file."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return posixpath.normpath("/" + "/".join(part.strip() for part in parts)).lstrip("/")


def version_of(text: str | None) -> str | None:
    """A hash of a file's text, or None for no file."""
    return None if text is None else digest_of(text.encode(errors="surrogatepass"))


class SessionFiles:
    """A view of the files among a session's values.

    A change holds `changing` until it is committed: each is a whole copy of its file, and many must not queue at once.
    """

    def __init__(self, values: Mapping[str, str]) -> None:
        self.changing = asyncio.Lock()
        self._values = values
        self._sizes: dict[str, tuple[str, int]] = {}  # by path: the value that was measured, and its length

    def paths(self) -> list[str]:
        return sorted(name.removeprefix(FILE_PREFIX) for name in self._values if name.startswith(FILE_PREFIX))

    def find(self, spelling: str) -> str:
        """The path under which a file is stored, or would be. Format 1 stored each spelling as a file of its own."""
        normal = normal_path(spelling)
        for path in (spelling, normal):
            if FILE_PREFIX + path in self._values:
                return path
        if not normal:
            raise UsageError("bad_request", f"the path {spelling!r} names no file; give one such as notes/plan.md")
        return next((path for path in self.paths() if normal_path(path) == normal), normal)

    def text(self, path: str) -> str | None:
        stored = self._values.get(FILE_PREFIX + path)
        return None if stored is None else str(json.loads(stored))

    def texts(self) -> dict[str, str]:
        return {path: self.text(path) or "" for path in self.paths()}

    def sizes(self) -> dict[str, int]:
        measured = {}
        for path in self.paths():
            stored, known = self._values[FILE_PREFIX + path], self._sizes.get(path)
            measured[path] = known if known and known[0] is stored else (stored, len(json.loads(stored)))
        self._sizes = measured
        return {path: size for path, (_, size) in measured.items()}

    def version(self, path: str) -> str | None:
        return version_of(json.dumps(self.sizes()) if path == LISTING else self.text(path))

    def has_room(self, texts: Mapping[str, str], most_chars: int) -> bool:
        """Whether these texts may be stored. Where the limit has been lowered, a file may still get shorter."""
        old = self.sizes()
        new = old | {path: len(text) for path, text in texts.items()}
        return len(new) <= MAX_FILES and sum(new.values()) <= max(most_chars, sum(old.values()))

    def admit(self, given: Mapping[str, str], most_chars: int) -> dict[str, str]:
        """A caller's files, by the paths that they get. Raises UsageError."""
        too_many = UsageError("too_large", f"a session holds at most {MAX_FILES:,} files; give fewer, or use a new one")
        if len(given) > MAX_FILES:
            raise too_many
        spellings: dict[str, str] = {}
        for spelling, text in given.items():
            check_size(f"path {spelling[:40]!r}", spelling, MAX_PATH_CHARS)
            check_size(f"file {spelling!r}", text, most_chars, ", or raise limits.file_chars_per_session")
            if (other := spellings.setdefault(self.find(spelling), spelling)) != spelling:
                raise UsageError("bad_request", f"{other!r} and {spelling!r} are one path; rename one of the files")
        texts = {path: given[spelling] for path, spelling in spellings.items()}
        if len({*self.paths(), *texts}) > MAX_FILES:
            raise too_many
        if not self.has_room(texts, most_chars):
            why = f"the session's files would pass {most_chars:,} characters"
            raise UsageError("too_large", f"{why}; give less, or raise limits.file_chars_per_session")
        return texts
