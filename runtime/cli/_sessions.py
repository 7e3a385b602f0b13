"""`transcript`, `forget`, `files` and `memory`: what outlasts a run, with or without a daemon."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from runtime.control import answers
from runtime.control import operations as ops

from ._access import daemon_or_idle_runtime, read
from ._exit import CommandError, Status
from ._file_transfer import FolderWriter
from ._layout import table
from ._paths import Paths
from ._terminal import note, one_line, out, out_json, safe


async def transcript(paths: Paths, session: str, limit: int, json: bool) -> None:
    answer = await read(paths, ops.Transcript(session, limit))
    if json:
        out_json(answer)
    elif lines := list(_lines(answer)):
        out(*lines)
    else:
        note(f"session {session!r} has no conversation; `beamtree runs` shows each run's session")


async def forget(paths: Paths, session: str) -> None:
    async with daemon_or_idle_runtime(paths, ops.Runs(session, limit=0)) as runtime:
        out(one_line((await runtime.perform(ops.Forget(session)))["message"]))


def _lines(answer: answers.Transcript) -> Iterator[str]:
    if answer["missing"]:
        yield f"[turns that are no longer stored: {answer['missing']:,}]"
        if answer["summary"]:
            yield from _said("summary", answer["summary"])
    if answer["earlier"]:
        yield f"[earlier turns: {answer['earlier']:,}; raise --limit to see them]"
    for turn in answer["turns"]:
        for message in turn["messages"]:
            yield from _said(message["role"], message["text"])
            for each in message["attachments"]:
                yield "  " + one_line(f"[attached: {each['name'] or each['media_type']}, {each['size']:,} bytes]")
        if turn["abridged"]:
            yield "[only the task and the answer of that turn are still stored]"
        if turn["status"] not in (None, "completed"):
            yield one_line(f"[run {turn['run']}: {turn['status']}]")


def _said(who: str, text: str) -> Iterator[str]:
    """Further lines are indented, so that no text can pass for another speaker's."""
    first, *rest = safe(text).splitlines() or [""]
    yield f"{who}: {first}"
    yield from (f"  {line}" for line in rest)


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
    export, problems = FolderWriter(folder), []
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
        async with daemon_or_idle_runtime(paths, ops.Memory(role, session)) as runtime:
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
