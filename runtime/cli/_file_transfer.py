"""Text files on their way from the disk into a session, and from a session into a folder."""

from __future__ import annotations

import itertools
import os
import posixpath
import secrets
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from runtime.config import NOT_UNICODE, decode, is_undecoded

from ._exit import CommandError, Status

_MAX_BYTES = 16 * 2**20  # for all of them: what a request can hold


def read_files(sources: Iterable[Path]) -> dict[str, str]:
    """A file under the current folder keeps its path from there, and any other only its name."""
    texts: dict[str, str] = {}
    origins: dict[str, Path] = {}
    room, here = _MAX_BYTES, Path.cwd()
    for source in sources:
        whole = Path(os.path.abspath(source))  # noqa: PTH100 - a link keeps its own name
        name = str(whole.relative_to(here)) if whole.is_relative_to(here) else whole.name
        name = os.fsencode(name).decode(errors="replace")  # whatever the locale
        if origins.setdefault(name, whole) != whole:
            raise CommandError(Status.USAGE, f"{origins[name]} and {source} would both be {name}; rename one")
        try:
            with source.open("rb") as file:
                data = file.read(room + 1)
            if (room := room - len(data)) < 0:
                raise ValueError(f"the files are over {_MAX_BYTES // 2**20} MiB; give less at once")
            texts[name] = decode(data)
            if is_undecoded(texts[name]):
                raise ValueError(f"it {NOT_UNICODE}")
        except OSError as error:
            raise CommandError(Status.USAGE, f"{source}: {error.strerror}; give --file one text file") from None
        except ValueError as error:
            raise CommandError(Status.USAGE, f"{source}: {error}") from None
    return texts


class FolderWriter:
    """Writes files into a folder. Each step of a path is opened from the one before, and no link is followed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._written: set[tuple[int, int]] = set()

    @staticmethod
    def in_order(paths: Iterable[str]) -> list[str]:
        """Folders get their names before files do, and a path's normal spelling before its others."""
        return sorted(paths, key=lambda path: (-len(_inside(path).parts), str(_inside(path)) != path, path))

    def write(self, path: str, text: str) -> Path:
        """Returns where it went. Raises OSError, or ValueError for a name that no file can have."""
        inside = _inside(os.fsdecode(path.encode()))  # UTF-8, whatever the locale
        with ExitStack() as stack:
            stack.callback(os.close, parent := os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY))
            for part in inside.parent.parts:
                if _existing(part, parent) is None:
                    os.mkdir(part, dir_fd=parent)
                parent = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                stack.callback(os.close, parent)
            name, old = self._free_name(inside, parent)
            self._write_whole(name, old, parent, text)
        return self._folder / inside.with_name(name)

    def _free_name(self, wanted: PurePosixPath, parent: int) -> tuple[str, os.stat_result | None]:
        """Two paths of a session can be one on disk, and a file can be named like a folder."""
        name, numbers = wanted.name, itertools.count(2)
        while (old := _existing(name, parent)) and (
            stat.S_ISDIR(old.st_mode) or (old.st_dev, old.st_ino) in self._written
        ):
            name = f"{wanted.stem}~{next(numbers)}{wanted.suffix}"
        return name, old

    def _write_whole(self, name: str, old: os.stat_result | None, parent: int, text: str) -> None:
        """By renaming, which leaves no half-written file, and changes no file that a hard link shares."""
        temporary = f".beamtree-{secrets.token_hex(8)}"
        try:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
            with os.fdopen(descriptor, "wb") as file:
                if old:
                    os.fchmod(file.fileno(), old.st_mode & 0o666)
                file.write(text.encode())
                new = os.fstat(file.fileno())
            os.replace(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
            self._written.add((new.st_dev, new.st_ino))
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=parent)


def _inside(path: str) -> PurePosixPath:
    """Format 1 stored paths as the model wrote them."""
    return PurePosixPath(posixpath.normpath(f"/{path}").lstrip("/") or "unnamed")


def _existing(name: str, parent: int) -> os.stat_result | None:
    try:
        found = os.stat(name, dir_fd=parent, follow_symlinks=False)
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(found.st_mode):
        raise OSError(f"{name} is a symbolic link, which is neither followed nor replaced")
    return found
