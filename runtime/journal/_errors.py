"""Errors that more than one kind of write raises."""

from __future__ import annotations

from collections.abc import Iterable

from runtime.errors import BeamtreeError


def unknown_run(ids: Iterable[str]) -> BeamtreeError:
    return BeamtreeError("unknown_run", f"run {quoted(ids)} was never accepted, or retention has removed it")


def quoted(names: Iterable[str]) -> str:
    return " or ".join(repr(name) for name in dict.fromkeys(names))
