"""Exports that are imported when first used, so that a program starts with only the parts that it needs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import import_module
from types import ModuleType

from runtime._collector import making_long_lived


def import_late(name: str) -> ModuleType:
    """`import_module`, without the garbage collections that a large import brings on."""
    with nullcontext() if name in sys.modules else making_long_lived():
        return import_module(name)


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """A package's `__getattr__`. `modules` has each module's names, with spaces between them."""
    homes = {name: f"{package}.{module}" for module, names in modules.items() for name in names.split()}

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_late(homes[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return find
