"""The source of isolated tools as it was when they were loaded, so that every worker runs the same code.

A worker imports a tool's modules for itself, perhaps weeks after the runtime did. The runtime keeps their text, and
the worker imports that in place of what the files now hold.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from time import monotonic
from types import ModuleType
from typing import NamedTuple

from actors.lowlevel import log

_OUR_PACKAGES = ("actors", "registry", "supervisors", "runtime")  # a worker has imported them before it can be told
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}/"
_LOOK_EVERY_SECONDS = 1.0


class Source(NamedTuple):
    """One file's bytes, and its time of modification when they were read."""

    text: bytes
    modified: float


@dataclass(frozen=True, eq=False)
class SourceSnapshot:
    """The source files that workers import from.

    `files` are by path. `modules` gives the path of each that the runtime has imported, in case it goes missing.
    """

    files: dict[str, Source] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)

    def outdates(self, earlier: SourceSnapshot) -> bool:
        """Whether a module has been imported afresh since, as by `importlib.reload`, with other text."""
        return any(self.files[path].text != source.text for path, source in earlier.files.items())


class _Sources:
    """Keeps the source of isolated tools, in the runtime's process. `snapshot` is replaced whenever it changes."""

    def __init__(self) -> None:
        self.snapshot = SourceSnapshot()
        self._specs: dict[str, ModuleSpec] = {}
        self._packages: set[str] = set()
        self._folders: set[Path] = set()
        self._changed: set[str] = set()
        self._look_at = 0.0
        self._lock = threading.Lock()

    def keep(self, tool_module: str) -> None:
        """Add the imported modules that are not installed ones, and the tool's own package even if it is.

        The files beside the tool's module are added too, since a tool often imports only once it is called.
        """
        with self._lock:
            self._packages.add(tool_module.partition(".")[0])
            specs = {
                name: spec
                for name, module in list(sys.modules.items())
                if (spec := _spec_of(name, module))
                and (name.partition(".")[0] in self._packages or not _is_installed(str(spec.origin)))
            }
            modules = {name: str(spec.origin) for name, spec in specs.items()}
            paths = {modules[name] for name, spec in specs.items() if self._specs.get(name) is not spec}
            own = modules.get(tool_module)
            if own and not _is_installed(own) and (folder := Path(own).parent) not in self._folders:
                self._folders.add(folder)
                paths |= set(map(str, folder.glob("*.py"))) - self.snapshot.files.keys()
            if paths or modules != self.snapshot.modules:
                files = {path: source for path in paths if (source := _read(path))}
                self._specs, self._changed = specs, self._changed - paths
                self.snapshot = SourceSnapshot(self.snapshot.files | files, modules)

    def warn_of_changes(self) -> None:
        """Once for each file."""
        if monotonic() < self._look_at:
            return
        for path, kept in self.snapshot.files.items():
            if path not in self._changed and _differs(path, kept):
                self._changed.add(path)
                message = f"{path} has changed; isolated tools keep to the code as it was loaded until a restart"
                log(logging.WARNING, "tool.source_changed", file=path, message=message)
        self._look_at = monotonic() + _LOOK_EVERY_SECONDS


sources = _Sources()
"""One for the process, like its modules: a tool is imported when a config is checked, before there is a runtime."""


def _is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path


def _spec_of(name: str, module: object) -> ModuleSpec | None:
    """Of a module that came from a source file. `getattr` would load a lazy one."""
    spec = object.__getattribute__(module, "__dict__").get("__spec__") if issubclass(type(module), ModuleType) else None
    if isinstance(spec, ModuleSpec) and spec.name == name and type(spec.loader) is SourceFileLoader:
        return None if name.partition(".")[0] in _OUR_PACKAGES else spec
    return None


def _read(path: str) -> Source | None:
    with suppress(OSError), Path(path).open("rb") as file:
        return Source(file.read(), os.fstat(file.fileno()).st_mtime)
    return None


def _differs(path: str, kept: Source) -> bool:
    try:
        return Path(path).stat().st_mtime != kept.modified and Path(path).read_bytes() != kept.text
    except OSError:
        return True


class SnapshotFinder:
    """Imports from a snapshot, in a worker. It stands just before the finder of files."""

    def __init__(self) -> None:
        self.snapshot = SourceSnapshot()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if target:  # `importlib.reload` asks for the file as it is now
            return None
        found = None if name in self.snapshot.modules else PathFinder.find_spec(name, path, target)
        origin = self.snapshot.modules.get(name) or (found and found.origin)
        if not origin or origin not in self.snapshot.files:
            return found
        return spec_from_file_location(name, origin, loader=_Loader(name, origin, self.snapshot.files[origin]))


class _Loader(SourceFileLoader):
    """Loads a module from its kept source. Cached bytecode is used only if it was made from that source."""

    def __init__(self, name: str, path: str, source: Source) -> None:
        super().__init__(name, path)
        self._source = source

    def path_stats(self, path: str) -> dict[str, float]:
        return {"mtime": self._source.modified, "size": len(self._source.text)}

    def get_data(self, path: str) -> bytes:
        return self._source.text if path == self.path else super().get_data(path)

    def set_data(self, path: str, data: object, *, _mode: int = 0o666) -> None:
        """The cache belongs to the file as it is now."""
