"""A session's files and transcript, and a role's notes. They are read from the journal, so nothing is woken."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runtime.agents import FILE_PREFIX, SessionFiles, check_name, find_role, note_id, notes_in, notes_prefix
from runtime.errors import UsageError
from runtime.journal import Put
from runtime.sessions._directory import RunDirectory

if TYPE_CHECKING:
    from runtime.sessions._transcript import Transcript


class SharedState:
    """Reads what outlasts a run, for callers outside any run."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._journal = directory.environment.journal.fail_fast

    async def files(self, session: str) -> SessionFiles:
        check_name("session", session)
        return SessionFiles(await self._journal.values(session, FILE_PREFIX))

    async def transcript(self, session: str, limit: int, *, attachments: bool = False) -> Transcript:
        from runtime.sessions._transcript import read_transcript, with_bytes

        transcript = await read_transcript(self._journal, session, limit)
        return await with_bytes(self._journal, transcript) if attachments else transcript

    async def notes(self, role: str, session: str | None) -> dict[str, str]:
        return notes_in(await self._stored_notes(role, session))

    async def delete_note(self, role: str, id: str, session: str | None) -> None:
        names = [name for name, value in (await self._stored_notes(role, session)).items() if note_id(value) == id]
        if not names:
            where = "that all sessions share" if session is None else f"in session {session!r}"
            raise UsageError("unknown_note", f"{role} has no note {id!r:.80} {where}; `memory` lists its notes")
        await self._journal.commit(None, *(Put(session or "", name, None) for name in names))

    async def _stored_notes(self, role: str, session: str | None) -> dict[str, str]:
        """The values that hold a role's notes. A role that has left the config may still have some."""
        if session is not None:
            check_name("session", session)
        if not (values := await self._journal.values(session or "", notes_prefix(role))):
            find_role(self._directory.configuration().settings.roles, role)
        return values
