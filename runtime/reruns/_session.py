"""The session in which a fork begins: its original's, as that was at the cut."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

from runtime._values import json_of
from runtime.agents import FILE_PREFIX, SUPPRESSIONS, Conversation, Role, SessionFiles, Started
from runtime.durable import Announced
from runtime.reruns._files import files_at_cut
from runtime.reruns._original import Original
from runtime.subsumption import Change, Suppressions

_NOTES = "memory/"


@dataclass(frozen=True, slots=True)
class ForkedSession:
    """Its values, the names of the blobs that its turns refer to, and the files that are not as they were."""

    values: dict[str, str]
    blobs: tuple[str, ...]
    lost_files: list[str]


def session_at_cut(
    original: Original, is_kept: Container[int], stored: Mapping[str, str], id: str, roles: Mapping[str, Role]
) -> ForkedSession:
    """`stored` are the values of the original's session, and `id` is the fork's."""
    seen = max(line.entry.after_turn for line in original.lines if isinstance(line.entry, Started))
    turns = Conversation(stored).as_seen(seen)
    files, lost = files_at_cut(original, is_kept, SessionFiles(stored).texts())
    values = {name: value for name, value in stored.items() if name.startswith(_NOTES)}
    values |= turns | {FILE_PREFIX + path: json_of(text) for path, text in files.items()}
    if suppressions := _suppressions(original, is_kept, id, roles):
        values[SUPPRESSIONS] = suppressions.to_json()
    return ForkedSession(values, tuple(sorted(Conversation(turns).blob_names())), lost)


def _suppressions(original: Original, is_kept: Container[int], id: str, roles: Mapping[str, Role]) -> Suppressions:
    """Those that the run's own agents had made."""
    suppressions = Suppressions()
    for line in original.lines:
        if isinstance(told := line.entry, Announced) and told.type.startswith("suppression_") and line.seq in is_kept:
            change = Change(told.type, **told.data)  # type: ignore[arg-type]
            level = roles.get(change.suppressor.rpartition("/")[0], Role()).level
            suppressions.redo(change, level, origin=f"{id}/{line.row.task}")
    return suppressions
