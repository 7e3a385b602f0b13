"""`files` and `memory`: what agents share, with or without a daemon."""

from __future__ import annotations

from pathlib import Path

from runtime.control import operations as ops

from ._access import even_offline, read
from ._exit import CommandError, Status
from ._file_transfer import Export
from ._layout import table
from ._paths import Paths
from ._terminal import note, one_line, out, out_json


async def files(paths: Paths, session: str, to: Path | None, json: bool) -> None:
    answer = await read(paths, ops.Files(session))
    if json:
        out_json(answer)
    elif not (texts := answer["files"]):
        note(f"session {session!r} has no files; `beamtree runs` shows each run's session")
    elif to:
        _export(texts, to)
    else:
        out(*table(("PATH", "CHARACTERS"), ([one_line(path), f"{len(text):,}"] for path, text in texts.items())))


def _export(texts: dict[str, str], folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CommandError(Status.USAGE, f"{folder} is a file; give --to a folder")
    export, problems = Export(folder), []
    for path in export.in_order(texts):
        try:
            out(one_line(export.write(path, texts[path])))
        except BrokenPipeError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            problems.append(f"{path} was not written: {cause}; export to an empty folder, or use --json")
    if problems:
        raise CommandError(Status.FAILED, *problems)


async def memory(paths: Paths, role: str, session: str | None, delete: str | None, json: bool) -> None:
    if delete is not None:
        async with even_offline(paths, ops.Memory(role, session)) as runtime:
            out(one_line((await runtime.perform(ops.DeleteNote(role, delete, session)))["message"]))
        return
    answer = await read(paths, ops.Memory(role, session))
    if json:
        out_json(answer)
    elif answer["notes"]:
        out(*table(("ID", "NOTE"), ([each["id"], one_line(each["text"])] for each in answer["notes"])))
    elif session is None:
        note(f'{role} has no notes that all sessions share; check its name, or for memory = "session" add --session')
    else:
        note(f"{role} has no notes in session {session!r}; check both names, or for memory = true leave out --session")
