"""Messages for a run or its agents. Each finds its replica, and wakes what has left memory."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from actors import CallTimeout
from registry import Key
from runtime._attachment import Attachment
from runtime.agents import (
    AgentProcess,
    SessionStore,
    check_message,
    check_name,
    letter_of,
)
from runtime.durable import Letter, Received
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import ACTOR_RUN
from runtime.replicas import new_name
from runtime.sessions._directory import RunDirectory
from runtime.sessions._run import TaskRun

_TIMEOUT = 30.0  # of an operator's request


@dataclass(frozen=True, slots=True)
class _Recipients:
    """The agents of a session, or of one role in it, or one. If `exact`, that one is known by its key."""

    session: str
    role: str | None
    index: int | None
    exact: bool = False

    def __str__(self) -> str:
        return "/".join(str(part) for part in (self.session, self.role, self.index) if part is not None)


class Messages:
    """Delivers messages. Each goes to the replica that owns its recipient's session."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._journal = directory.environment.journal.fail_fast
        calls = directory.environment.replicas.calls
        self._at_owner = calls.at_owner
        self._deliver_there = calls.expose("deliver", self._deliver_for_replica)

    async def send(
        self,
        to: Key | str,
        message: object,
        id: str | None,
        timeout: float | None,
        *,
        topic: str | None = None,
        question: str | None = None,
        waits: bool = True,
        attachments: Sequence[Attachment] = (),
    ) -> None:
        """Give a message to an agent or a run. With `question`, it answers only that one.

        If it `waits` for room, it raises CallTimeout or Deadlock; else "busy".
        """
        if not isinstance(to, Key | str) or not isinstance(timeout, int | float | None):
            raise UsageError("bad_request", f"send takes a Key or a run's id, and seconds; not {to!r:.80}, {timeout!r}")
        if id is not None:
            check_name("message id", id)
        limits = self._directory.configuration().settings.limits
        letter = letter_of(message, topic, attachments, limits, id, waits=waits)
        if question:
            letter.message = letter.message.model_copy(update={"question": question})
        recipient = _Recipients(to.session, to.role, to.index, exact=True) if isinstance(to, Key) else to
        try:
            async with asyncio.timeout(timeout):
                await self._deliver(recipient, letter)
        except TimeoutError:
            effect = "it may yet be delivered" if letter.committed or letter.forwarded else "it was not sent"
            why = f"{to} took no message in {timeout:g} s, and {effect}; `why` shows what it waits for"
            raise CallTimeout(why) from None

    async def steer(self, id: str, text: str, attachments: Sequence[Attachment] = ()) -> int:
        """Give a message to the run's top-level agents, those that start later included. Returns how many, at least."""
        async with within_timeout(f"run {id}"):
            return await self._deliver(id, self._letter(text, attachments))

    async def tell_all(
        self,
        text: str,
        session: str,
        role: str | None = None,
        index: int | None = None,
        attachments: Sequence[Attachment] = (),
    ) -> int:
        """Give a message to a session's working agents, to those of a role, or to one. Returns how many."""
        letter = self._letter(text, attachments)
        async with within_timeout(str(agents := _Recipients(session, role, index))):
            return await self._deliver(agents, letter)

    async def _deliver(self, to: str | _Recipients, letter: Letter) -> int:
        """Give a letter to a run or to agents, in whichever replica has them. Returns how many get it."""

        def forward(owner: str) -> Awaitable[int]:
            letter.id, letter.forwarded = letter.id or new_name("m"), True  # so that it can be sent again
            data = [each.data for each in letter.attachments]
            return self._deliver_there(owner, to, letter.message, letter.id, letter.waits, data)

        return await self._at_owner(partial(self._deliver_here, to, letter), forward)

    async def _deliver_for_replica(
        self, to: str | _Recipients, message: Received, id: str, waits: bool, data: list[bytes]
    ) -> int:
        loaded = [each.with_data(its_data) for each, its_data in zip(message.attachments, data, strict=True)]
        return await self._deliver_here(to, Letter(message, id, waits, attachments=loaded))

    async def _deliver_here(self, to: str | _Recipients, letter: Letter) -> int:
        if isinstance(to, str):
            await self._to_run(to, letter)
        elif to.exact:
            await self._to_agent(Key(to.session, cast("str", to.role), cast("int", to.index)), letter)
        else:
            return await self._to_all(to, letter)
        return letter.readers

    async def _to_all(self, to: _Recipients, letter: Letter) -> int:
        readers = [agent for agent in await self._agents(to.session, to.role, to.index) if agent.accepts_messages]
        if to.role is None:  # a durable actor is none of the session's agents
            readers = [agent for agent in readers if agent.run.id != ACTOR_RUN + str(agent.key)]
        for agent in readers:  # all or none
            letter.check_room(agent)
        if len(readers) > 1 and self._directory.environment.replicas.shared:  # the session may move in between
            letter.id = letter.id or new_name("m")
        sent = await asyncio.gather(*(self._to_each(agent.key, replace(letter)) for agent in readers))
        if not any(sent):
            raise UsageError("not_working", f"no agent of {to} is working; `dump` lists those that are")
        return sum(sent)

    async def wake_agent(self, key: Key) -> None:
        """Return once the agent at a key has an actor, or there is none."""
        while (agents := await self._agents(key.session, key.role, key.index)) and not agents[0].activity:
            await cast("TaskRun", agents[0].run).changed.wait()

    def _letter(self, text: str, attachments: Sequence[Attachment]) -> Letter:
        limits = self._directory.configuration().settings.limits
        check_message(text, None, limits.task_chars, may_be_empty=bool(attachments))
        return letter_of(text, None, attachments, limits, None, waits=False)

    async def _to_run(self, id: str, letter: Letter) -> None:
        def send(run: TaskRun) -> Awaitable[bool]:
            return letter.send(run, run.root, run.readers(letter.message.topic)[0])

        if not await self._directory.act(id, send, until_true=True):
            record = await self._directory.record(id)
            if not (letter.id and await self._journal.delivered(record.session, id, letter.id)):
                raise UsageError("not_working", f"run {id} has no agent that can still read a message")

    async def _to_agent(self, key: Key, letter: Letter) -> None:
        while agents := await self._agents(key.session, key.role, key.index):
            if await letter.send(cast("TaskRun", agents[0].run), agents[0]):
                return
        if not (letter.id and await self._journal.delivered(key.session, str(key), letter.id)):
            raise UsageError("not_working", f"no agent of {key} is working; `dump` lists those that are")

    async def _to_each(self, key: Key, letter: Letter) -> bool:
        with suppress(UsageError):  # it has just finished
            await self._to_agent(key, letter)
            return True
        return False

    async def _agents(self, session: str, role: str | None, index: int | None) -> list[AgentProcess]:
        """The matching agents that have not ended, once the runs that may hold them are ready."""
        directory = self._directory
        while True:
            awake = directory.sessions.get(session)
            store = awake and awake.store
            if store and role is not None and index is not None:
                found = store.processes.get(Key(session, role, index))
                if isinstance(found, AgentProcess) and not (found.ended or store.lost):
                    return [found]
            if not store and await self._journal.runs(session=session, unfinished=True, limit=1):
                # After a restart its agents are in nobody's memory, and only its owner can say that there are none.
                store = await directory.act_on_session(session, _the_store)
            if store and store.parked:
                await directory.wake_parked(session, role, index)
            runs = list(awake.runs.values()) if (awake := directory.sessions.get(session)) else []
            if unsettled := next((run for run in runs if not _has_its_agents(cast("TaskRun", run))), None):
                directory.session(session, urgent=True)
                await unsettled.wait_for_change()
                continue
            agents = (agent for run in runs for agent in run.open if not agent.ended)
            return [each for each in agents if role in (None, each.key.role) and index in (None, each.key.index)]


def _has_its_agents(run: TaskRun) -> bool:
    return run.ready and bool(run.processes or run.lacks or run.is_queued)


async def _the_store(store: SessionStore) -> SessionStore:
    return store


@asynccontextmanager
async def within_timeout(what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_TIMEOUT):
            yield
    except TimeoutError:
        why = f"{what} did not answer, and this may yet take effect; `dump` shows what it waits for"
        raise BeamtreeError("busy", why) from None
