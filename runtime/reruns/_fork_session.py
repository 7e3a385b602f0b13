"""The session in which a fork begins: its original's, as that was at the cut.

The journal has only each file's latest text. But a run records the version before and after each of its changes, and
the call that made it, so earlier texts are worked out from those and checked against their versions.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from runtime._values import json_of
from runtime.agents import (
    FILE_PREFIX,
    SUPPRESSIONS,
    Conversation,
    FileRead,
    FileWritten,
    Replied,
    Role,
    SessionFiles,
    Started,
    version_of,
)
from runtime.calls import Intended, Returned
from runtime.durable import Announced
from runtime.reruns._original import Original
from runtime.subsumption import Change, Suppressions

_NOTES = "memory/"
_FileChange = tuple[FileWritten, dict[str, str]]


@dataclass(frozen=True, slots=True)
class ForkedSession:
    """A fork's session: its values, the blobs that its turns refer to, and the files that are not as they were."""

    values: dict[str, str]
    blobs: tuple[str, ...]
    lost_files: list[str]


def session_at_cut(
    original: Original, is_kept: Container[int], stored: Mapping[str, str], id: str, roles: Mapping[str, Role]
) -> ForkedSession:
    """The session of the fork `id`, from the `stored` values of the original's."""
    seen = max(placed.entry.after_turn for placed in original.entries if isinstance(placed.entry, Started))
    turns = Conversation(stored).as_seen(seen)
    files, lost = _files_at_cut(original, is_kept, SessionFiles(stored).texts())
    values = {name: value for name, value in stored.items() if name.startswith(_NOTES)}
    values |= turns | {FILE_PREFIX + path: json_of(text) for path, text in files.items()}
    if suppressions := _suppressions(original, is_kept, id, roles):
        values[SUPPRESSIONS] = suppressions.to_json()
    return ForkedSession(values, tuple(sorted(Conversation(turns).blob_names())), lost)


def _suppressions(original: Original, is_kept: Container[int], id: str, roles: Mapping[str, Role]) -> Suppressions:
    """The suppressions that the run's own agents had made by the cut."""
    suppressions = Suppressions()
    for placed in original.entries:
        if (
            isinstance(told := placed.entry, Announced)
            and told.type.startswith("suppression_")
            and placed.seq in is_kept
        ):
            change = Change(told.type, **told.data)  # type: ignore[arg-type]
            level = roles.get(change.suppressor.rpartition("/")[0], Role()).level
            suppressions.redo(change, level, origin=f"{id}/{placed.row.task}")
    return suppressions


def _files_at_cut(
    original: Original, is_kept: Container[int], present: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The texts by path, and the paths of those that are as they are now since their earlier text is not known."""
    wanted: dict[str, str | None] = {}
    for placed in original.entries:
        match placed.entry:
            case FileWritten(path=path, after=version) | FileRead(path=path, version=version) if placed.seq in is_kept:
                wanted[path] = version
            case FileWritten(path=path, before=version) | FileRead(path=path, version=version):
                wanted.setdefault(path, version)
    wanted.pop("", None)  # the listing
    texts = _known_texts(original, present) if any(version_of(present.get(x)) != wanted[x] for x in wanted) else {}
    files, lost = dict(present), []
    for path, version in wanted.items():
        if version is None:
            files.pop(path, None)
        elif version in texts:
            files[path] = texts[version]
        elif version != version_of(present.get(path)):
            lost.append(path)
    return files, lost


def _known_texts(original: Original, present: Mapping[str, str]) -> dict[str | None, str]:
    """Texts by version: those given or read, and all that the changes lead to from those, in either direction."""
    read = (x.entry.message.text for x in original.entries if isinstance(x.entry, Returned))
    texts = {version_of(text): text for text in (*present.values(), *(original.request.files or {}).values(), *read)}
    texts[None] = ""
    changes = list(_changes(original))
    for backwards in (False, True, False):
        for written, arguments in reversed(changes) if backwards else changes:
            source, target = (written.after, written.before) if backwards else (written.before, written.after)
            if target not in texts:
                made = _guesses(texts.get(source, ""), arguments, backwards=backwards)
                texts.update((target, text) for text in made if version_of(text) == target)
    return texts


def _changes(original: Original) -> Iterator[_FileChange]:
    calls: dict[str, str] = {}
    for placed in original.entries:
        match placed.entry:
            case Replied(reply=reply):
                calls |= {call.id: call.arguments for call in reply.message.tool_calls}
            case Intended(call_id=id, arguments=str(arguments)):
                calls[id] = arguments
            case FileWritten() as written:
                with suppress(ValueError, AttributeError):  # a tool mends arguments that are not quite JSON
                    yield written, {name: str(value) for name, value in json.loads(calls[written.call_id]).items()}


def _guesses(text: str, arguments: Mapping[str, str], *, backwards: bool) -> Iterator[str]:
    """What a write, an append or an edit with these arguments made of the text, or else was made on."""
    if "old" in arguments:
        old, new = arguments["old"], arguments.get("new", "")
        yield text.replace(new, old, 1) if backwards else text.replace(old, new)
    elif backwards:
        yield text.removesuffix(arguments.get("content", ""))
    else:
        yield from (arguments.get("content", ""), text + arguments.get("content", ""))
