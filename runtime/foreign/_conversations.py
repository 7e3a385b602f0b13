"""The journal's part in a program's model calls. The rules are in `_splicing`."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from runtime.agents import (
    PROGRAM,
    AgentContext,
    Diverged,
    Exchanges,
    ProgramCalled,
    ProgramReturned,
    digest_of,
    sent_blob,
)
from runtime.calls import ModelCall
from runtime.durable import Entry, Question, QuestionClosed, Waiting
from runtime.errors import BeamtreeError
from runtime.foreign._splicing import AskModel, Difference, Json, Splicer, UseRecord, blobs_of
from runtime.journal import Keep
from runtime.model import Reply

QUIET = 5.0
"""Seconds without a call, after which a program is taken to have opened all the conversations that it will."""


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    """One request: answer it with `recorded`; or else send `body`, and `commit` the reply before passing it on.

    `whole_body` spells out any conversation that `body` names by its `previous_response_id`.
    """

    body: Json
    commit: Callable[[Json | None, Reply, ModelCall], Awaitable[None]]
    whole_body: Callable[[], Json]
    recorded: Json | None = None


class Conversations:
    """The conversations of one run of a program.

    With a `scope`, the program is a tool or a step, whose calls are only counted.
    """

    def __init__(self, context: AgentContext, scope: str = "") -> None:
        self._context = context
        self._scope = scope
        self._splicer: Splicer | None = None
        self._loading = asyncio.Lock()
        self._sending = 0
        self._held: set[asyncio.Event] = set()
        if not scope:
            context.running_tools = ()

    @asynccontextmanager
    async def turn(self, protocol: str, body: Json) -> AsyncIterator[PlannedRequest]:
        """Raises Diverged, "step_limit", or UsageError for a body that has no list of messages."""
        if self._scope:
            yield PlannedRequest(body, self._count, lambda: body)
            return
        splicer = self._splicer or await self._load()
        while isinstance(plan := splicer.plan(protocol, body, self._context.now()), Difference):
            if not await self._others_move():
                raise Diverged(self._question(plan))
        if isinstance(plan, UseRecord):
            await self._begin(splicer, plan, {})
            yield PlannedRequest(body, self._count, lambda: body, plan.reply)
            return
        self._sending += 1
        try:
            await self._begin(splicer, plan, plan.blobs)
            self._check_steps()
            yield PlannedRequest(plan.body, partial(self._commit, splicer, plan), plan.heard.node.request.body)
        finally:
            self._sending -= 1
            if plan.heard.node.reply is None:
                splicer.abandon(plan)
            self._moved(splicer)

    async def _load(self) -> Splicer:
        context, history, role = self._context, self._context.history, self._context.process.role
        async with self._loading:
            if self._splicer is None:
                exchanges = history.exchanges = Exchanges() if history.exchanges is None else history.exchanges
                digests = list(blobs_of(exchanges))
                blobs = dict(zip(digests, await asyncio.gather(*map(self._blob, digests)), strict=True))
                replay = role.recovery == "replay"
                self._splicer = Splicer(exchanges, blobs, replay=replay, idempotent=role.idempotent_tools)
                context.note_progress()
        return self._splicer

    async def _blob(self, digest: str) -> bytes:
        if (data := await self._context.services.journal.blob(self._context.run.id, sent_blob(digest))) is None:
            raise BeamtreeError("unreadable", "the journal lacks a message of this program's; submit its task again")
        return data

    async def _others_move(self) -> bool:
        """Wait, since another request may yet prove to be the recorded one that this is not."""
        clock, moved = self._context.services.clock, asyncio.Event()
        self._held.add(moved)
        timer = clock.call_at(clock.now() + QUIET, moved.set)
        try:
            with self._context.waiting("queued", "its other conversations, since one matches no record"):
                await moved.wait()
            return moved not in self._held or bool(self._sending)
        finally:
            timer.cancel()
            self._held.discard(moved)

    def _moved(self, splicer: Splicer) -> None:
        self._context.running_tools = splicer.running()
        while self._held:
            self._held.pop().set()

    async def _begin(self, splicer: Splicer, plan: UseRecord | AskModel, blobs: Mapping[str, bytes]) -> None:
        context = self._context
        asked = context.history.undecided(PROGRAM, "diverged")
        matched = [QuestionClosed(call_id=each.call_id) for each in asked if splicer.is_taken(_exchange(each))]
        if plan.entries or matched:
            await context.commit_steps([*plan.entries, *matched], *self._keep(blobs))
        self._publish(plan.entries)
        self._moved(splicer)

    def _publish(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, ProgramCalled):
                self._context.publish_nowait("tool_started", name=entry.name, call_id=entry.call_id)
            elif isinstance(entry, ProgramReturned):
                about = {"call_id": entry.message.call_id, "is_error": entry.message.is_error}
                self._context.publish_nowait("tool_finished", name=entry.name, **about)

    def _check_steps(self) -> None:
        """Each reply is progress, so nothing else would end a program that crashes after each one."""
        exchanges = self._context.history.exchanges
        if exchanges and exchanges.replies >= self._context.limits.steps_per_agent:
            why = f"no answer after {exchanges.replies} steps; raise limits.steps_per_agent"
            raise BeamtreeError("step_limit", why)

    async def _commit(
        self, splicer: Splicer, send: AskModel, whole: Json | None, reply: Reply, call: ModelCall
    ) -> None:
        if whole is None:
            return await self._count(whole, reply, call)
        self._context.check_alive()
        answered, called, blobs = splicer.answered(send, whole, reply)
        answered = answered.model_copy(update={"is_recorded": call.is_recorded, "call": call.id})
        await self._context.commit(answered, *called, *self._keep(blobs), *call.writes)
        return self._publish(called)

    async def _count(self, _: Json | None, reply: Reply, call: ModelCall) -> None:
        """Record only that a reply was paid for."""
        if not call.is_recorded:
            await self._context.record_request(call.request, reply, call)
        if call.writes:
            await self._context.commit(*call.writes)

    def _keep(self, blobs: Mapping[str, bytes]) -> list[Keep]:
        return [Keep(self._context.run.id, sent_blob(digest), data) for digest, data in blobs.items()]

    def _question(self, found: Difference) -> Question:
        agent = self._context.process
        id = f"{found.name}-{digest_of(agent.id.encode())[:8]}-{found.exchange}"  # in the form of a step's
        about = Waiting(
            kind="diverged",
            id=id,
            key=str(agent.key),
            message=found.message,
            call=f"request({json.dumps(found.recorded, ensure_ascii=False)})",
            instead=f"request({json.dumps(found.now, ensure_ascii=False)})",
        )
        steps = () if found.is_habit else (str(found.exchange),)
        return Question(call_id=id, scope=PROGRAM, about=about, name=found.name, steps=steps, takes_result=False)


def _exchange(question: Question) -> int:
    return int(question.call_id.rpartition("-")[2])
