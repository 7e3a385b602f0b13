"""Takes an operation to the worker that has its session, and to the next one if that worker is lost."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from registry import Key
from runtime.cluster._link import LinkClosed
from runtime.cluster._merge import as_its_own, session_of
from runtime.cluster._pool import Peer, Pool
from runtime.cluster._post import Post
from runtime.cluster._protocol import ToWorker
from runtime.control import check_amounts
from runtime.control import operations as ops
from runtime.errors import BeamtreeError, UsageError

_PASSING = ("session_elsewhere", "stopped", "draining", "storage_unavailable", "journal_closed", "fenced")
_STARTS_A_RUN = ops.Submit | ops.Retry | ops.Fork
_PATIENCE = 30.0  # for there to be any worker
_PAUSE = 0.1


class Router:
    """Use it on the head's loop."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._sessions = pool.tree.sessions

    async def perform(self, operation: ops.Operation[Any]) -> Any:
        check_amounts(operation)
        if isinstance(operation, ops.Wait) and operation.timeout is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(operation.timeout):
                    return await self._send(ops.Wait(operation.id))
            return (await self._sessions.result(operation.id)).model_dump(mode="json")
        return await self._send(operation)

    async def announce(self, run: str, session: str) -> None:
        """Have a parked run ask again for its approvals."""
        peer = await self._pool.place(session, await self._pool.tree.services.journal.owner(session))
        with suppress(LinkClosed):  # if it was awake by then, it asks as it resumes
            await peer.link.call(ToWorker.announce, run, session)

    async def post(self, post: Post) -> None:
        """Its sender would record a failure for good, so it waits out lost workers, outages and the daemon's stop."""
        journal = self._pool.tree.services.journal
        while True:
            try:
                if isinstance(post.to, Key):
                    session: str | None = post.to.session
                else:  # a run that does not exist is left for a worker to refuse
                    session = record.session if (record := await journal.run(post.to)) else None
                peer = await self._pool.place(session, await journal.owner(session) if session else None)
                return await peer.link.call(ToWorker.deliver, post)
            except LinkClosed:
                pass
            except BeamtreeError as error:
                if error.kind not in _PASSING:
                    raise
            await asyncio.sleep(_PAUSE)

    async def erase(self, session: str, runs: Sequence[str] | None) -> int:
        """On the worker that has the session. Any other may have had it before, and remember it."""
        pool, journal = self._pool, self._pool.tree.services.journal.fail_fast
        tries = self._tries
        while True:
            await self._wait_for_a_worker()
            peer = await pool.place(session, await journal.owner(session))
            try:
                count = await peer.link.call(ToWorker.erase, session, runs)
                break
            except LinkClosed:
                pass
            except BeamtreeError as error:
                tries -= 1
                if not (tries and self._is_moving(error.kind, peer)):
                    raise
            await asyncio.sleep(_PAUSE)
        if runs is None:
            for other in [each for each in pool.ready.values() if each is not peer]:
                with suppress(LinkClosed):  # its memory has gone with it
                    await other.link.call(ToWorker.forget, session)
        return count

    @property
    def _tries(self) -> int:
        """A lease that a dead process holds, such as a worker of the last daemon, runs out within this many."""
        return int(self._pool.setup.config.journal.lease / _PAUSE) + 10

    async def _send(self, operation: ops.Operation[Any]) -> Any:
        tries = self._tries
        while True:
            peer = await self._choose(operation)
            if isinstance(operation, ops.Submit) and operation.id is None:  # with an id, it is safe to send again
                operation = replace(operation, id=f"r-{secrets.token_hex(8)}")
            elif isinstance(operation, ops.Fork) and operation.new_id is None:
                operation = replace(operation, new_id=f"r-{secrets.token_hex(8)}")
            try:
                return await self._ask(peer, operation)
            except LinkClosed:
                if not _is_repeatable(operation):
                    effect = "this may or may not have taken effect; look, and try again"
                    raise BeamtreeError("worker_lost", f"{peer.name} was lost, and {effect}") from None
            except BeamtreeError as error:
                tries -= 1
                if not (tries and self._is_moving(error.kind, peer)):
                    raise
            await asyncio.sleep(_PAUSE)

    def _is_moving(self, refusal: str, peer: Peer) -> bool:
        """A worker that stops while the daemon goes on is about to be replaced, even if the pool has yet to hear."""
        if refusal in ("stopped", "draining"):
            return peer not in self._pool or not self._sessions.draining
        return refusal == "session_elsewhere" or (refusal == "not_running" and peer not in self._pool)

    async def _ask(self, peer: Peer, operation: ops.Operation[Any]) -> Any:
        if peer.quiet and not _is_repeatable(operation):
            silence = f"{peer.name} has been silent for {peer.silence:g} s"
            raise BeamtreeError("loop_blocked", f"{silence}; nothing was done. Try again once it is back or replaced")
        answer = await peer.link.call(ToWorker.perform, as_its_own(operation, peer.name))
        if isinstance(operation, _STARTS_A_RUN):
            self._pool.runs.put(answer["id"], peer)
            if self._pool.sessions.get(answer["session"]) is None:
                self._pool.sessions.put(answer["session"], peer)
        return answer

    async def _choose(self, operation: ops.Operation[Any]) -> Peer:
        pool = self._pool
        if isinstance(operation, ops.Wait):
            # Any worker can wait for any run, so a guess will do.
            if (peer := pool.runs.get(operation.id)) and peer in pool:
                return peer
        elif isinstance(operation, _STARTS_A_RUN) and self._sessions.draining:
            raise BeamtreeError("draining", "the runtime is stopping; submit the task again once it is back")
        elif not pool.ready:
            await self._wait_for_a_worker()
        session, owner = await self._find(operation)
        if session and session.startswith("_") and isinstance(operation, ops.Kill | ops.Restart):
            return self._named(session, operation.key)
        # A run with no session of its user's choosing gets one on whichever worker first hears of its id.
        named = vars(operation).get("session")
        return await pool.place(session, owner, None if named else _run_of(operation))

    async def _wait_for_a_worker(self) -> None:
        try:
            async with asyncio.timeout(_PATIENCE):
                await self._pool.wait_any()
        except TimeoutError:
            raise BeamtreeError("busy", "no worker is up; `dump` shows what they wait for") from None

    async def _find(self, operation: ops.Operation[Any]) -> tuple[str | None, str | None]:
        """Its session and that session's owner. A name that is wrong is left for a worker to refuse."""
        journal = self._pool.tree.services.journal
        journal = journal if isinstance(operation, ops.Wait) else journal.fail_fast
        try:
            match operation:
                case ops.Submit(session=None, id=None):
                    session = None
                case ops.Submit(session=str(session)) | ops.Send(session=session, run=None):
                    pass
                case ops.Suppress(session=session) | ops.Release(session=session):
                    pass
                case ops.Kill(key) | ops.Restart(key):
                    session = Key.parse(key).session
                case _:
                    record = await journal.run(_run_of(operation) or "")
                    session = record.session if record else None
            return session, await journal.owner(session) if session else None
        except BeamtreeError as error:
            if error.kind != "unstorable":
                raise
        except ValueError:
            pass
        return None, None

    def _named(self, session: str, key: str) -> Peer:
        for peer in self._pool.ready.values():
            if session == session_of(peer.name):
                return peer
        raise UsageError("unknown_actor", f"no actor has the key {key}; it may have finished. `dump` lists them")


def _is_repeatable(operation: ops.Operation[Any]) -> bool:
    if isinstance(operation, ops.Send):
        return operation.id is not None
    return isinstance(operation, _STARTS_A_RUN | ops.Wait | ops.Cancel)


def _run_of(operation: ops.Operation[Any]) -> str | None:
    return operation.run if isinstance(operation, ops.Send) else vars(operation).get("id")
