"""Finds what a "module:name" in a config refers to."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from runtime._settings import suggest
from runtime.errors import UsageError
from runtime.tools._result import explain

SearchPath = Sequence[str | Path] | str | Path | None

_PACKAGE_PREFIX = "_beamtree_folder_"
_packaged: dict[str, None] = {}


def import_object(spec: str, search_path: SearchPath = None) -> Any:
    """The object that "module:name" names. A module in a folder of `search_path` wins over an installed one.

    Raises:
        UsageError: There is no such module or name, or importing the module failed.
    """
    module_name, _, path = (part.strip() for part in spec.partition(":"))
    module_name = module_name.removesuffix(".py") if _is_file(module_name, search_path) else module_name
    if not all(module_name.split(".")) or "/" in module_name or not path:
        raise UsageError("bad_import", f'{spec!r} is not of the form "module:name", such as "my_tools:lookup"')
    found: Any = _import(module_name, spec, folders_of(search_path))
    for name in path.split("."):
        if not hasattr(found, name):
            if _is_newer_than_import(found, name):
                raise UsageError("bad_import", f"{spec!r}: {module_name} was imported before it had {name!r}; restart")
            known = [n for n in dir(found) if not n.startswith("_") and callable(getattr(found, n, None))]
            raise UsageError("bad_import", f"{spec!r}: {module_name} has no {name!r}; {suggest(name, known)}")
        found = getattr(found, name)
    return found


def folders_of(search_path: SearchPath) -> list[str]:
    folders = [search_path] if isinstance(search_path, str | Path) else search_path or ()
    return [str(Path(folder).resolve()) for folder in folders]


def _is_file(name: str, search_path: SearchPath) -> bool:
    return any(Path(folder, name).is_file() for folder in folders_of(search_path))


def _is_newer_than_import(module: object, name: str) -> bool:
    try:
        source = Path(getattr(module, "__file__", None) or "").read_text(errors="replace")
    except OSError:
        return False
    return re.search(rf"^(?:(?:async )?def {re.escape(name)}\b|{re.escape(name)} *=)", source, re.M) is not None


def _import(name: str, spec: str, folders: list[str]) -> ModuleType:
    importlib.invalidate_caches()  # the file may be newer than this process
    try:
        name = _package_for(name.partition(".")[0], folders) + name
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            where = f"put it in {' or '.join(folders)}, or install it" if folders else "install it, or set PYTHONPATH"
            problem = f"there is no module {spec.partition(':')[0]!r}; {where}"
        else:
            problem = f"importing its module failed with {' '.join(explain(error).split())}"
        raise UsageError("bad_import", f"{spec!r}: {problem}") from error


def _package_for(top: str, folders: list[str]) -> str:
    """Make `top` importable from the first folder that has it, and return the prefix to import it under."""
    for folder in folders:
        if (beside := PathFinder.find_spec(top, [folder])) is None:
            continue
        if folder not in sys.path:
            sys.path.append(folder)  # for its own imports; last, so that it shadows nothing
        if beside.origin is None or _same_file(beside.origin, top):
            return ""
        # The name is taken, by an installed module or by one beside another config.
        return f"{folder_package(folder)}."
    return ""


def _same_file(origin: str, top: str) -> bool:
    if top in sys.modules:
        usual = getattr(sys.modules[top], "__file__", None)
    else:
        usual = getattr(importlib.util.find_spec(top), "origin", None)
    return usual is not None and Path(usual).resolve() == Path(origin).resolve()


def folder_package(folder: str) -> str:
    """The name of a package, made on first use, whose modules are the files in `folder`."""
    name = f"{_PACKAGE_PREFIX}{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"
    _packaged[folder] = None
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [folder]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def packaged_folders() -> list[str]:
    """The folders that `folder_package` has been asked for, which a worker process needs too."""
    return list(_packaged)
