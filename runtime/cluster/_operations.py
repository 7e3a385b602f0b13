"""The operations of a whole cluster.

The head's own answer whatever needs only the journal or the events. Those that look at actors ask every worker, and
wait for none that is silent. Those that act go to one worker.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, TypeVar, cast

from runtime._keys import RUNTIME_SESSION
from runtime.cluster._link import LinkClosed
from runtime.cluster._member import member_key
from runtime.cluster._merge import HEAD, as_its_own, merge_metrics, relabel, session_of
from runtime.cluster._pool import Peer, Pool
from runtime.cluster._router import Router
from runtime.control import LocalOperations, answers
from runtime.control import operations as ops
from runtime.control._runs import check_amounts
from runtime.errors import BeamtreeError, UsageError

T = TypeVar("T")

_THE_HEADS_OWN = (ops.Events, ops.Models, ops.Runs, ops.Show, ops.Reload, ops.Stop)
_LOOK_EVERY = 0.5
_LONGEST_LOOK = 30.0


class ClusterOperations:
    """Build it on the head's loop. It answers from then on, and has workers to ask once it is given a `pool`."""

    def __init__(self, local: LocalOperations) -> None:
        self._local = local
        self._loop = asyncio.get_running_loop()
        self._pool: asyncio.Future[Pool] = self._loop.create_future()
        self.started = False

    def use(self, pool: Pool) -> None:
        self._pool.set_result(pool)

    def __enter__(self) -> Self:
        self._local.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._local.__exit__()

    async def perform(self, operation: ops.Operation[ops.A]) -> ops.A:
        check_amounts(operation)
        return cast("ops.A", await self._perform(operation))

    async def _perform(self, operation: ops.Operation[Any]) -> object:
        match operation:
            case ops.Dump():
                return await self._dump(operation)
            case ops.Why():
                return await self._why(operation)
            case ops.DeadLetters():
                return await self._dead_letters()
            case ops.Health():
                return await self._health()
            case ops.Metrics():
                return await self._metrics()
            case ops.Kill(key) | ops.Restart(key) if key.startswith(f"{RUNTIME_SESSION}/"):
                return await self._local.perform(operation)
        if isinstance(operation, _THE_HEADS_OWN):
            return await self._local.perform(operation)
        return await self._on_loop(self._route(operation))

    @asynccontextmanager
    async def follow(self, events: ops.Events) -> AsyncIterator[AsyncIterator[answers.Event]]:
        """A run is watched even if its text is not wanted, so that its ending cannot be missed."""
        topic = (None, events.run) if events.run else (events.session, None)
        watched = bool(events.run or not events.types or "text" in events.types)
        pool = await self._on_loop(self._wait_pool())
        if watched:
            self._loop.call_soon_threadsafe(pool.watch, topic, +1)
        try:
            async with self._local.follow(events) as feed:
                yield feed
        finally:
            if watched:
                with suppress(RuntimeError):  # the loop is closed
                    self._loop.call_soon_threadsafe(pool.watch, topic, -1)

    async def _wait_pool(self) -> Pool:
        return await asyncio.shield(self._pool)

    async def _route(self, operation: ops.Operation[Any]) -> object:
        return await Router(await self._wait_pool()).perform(operation)

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def _peers(self) -> list[Peer]:
        return list(self._pool.result().ready.values()) if self._pool.done() else []

    async def _dump(self, wanted: ops.Dump) -> answers.Tree:
        parts = await _look_at_all(peers := self._concerned(wanted.session), wanted)
        tree = await self._local.perform(wanted)  # last, so that it knows who has turned out to be silent
        tree["unanswered"] = sorted({peer.name for peer in peers} - {peer.name for peer, _ in parts})
        for row in tree["actors"]:
            row.setdefault("worker", HEAD)
        for peer, part in parts:
            member = str(member_key(peer.number))
            tree["actors"] += [relabel(row, peer.name, member) for row in part["actors"]]
            tree["blocked"] = tree["blocked"] or part["blocked"]
        return tree

    async def _why(self, asked: ops.Why) -> answers.Explanation:
        peers = self._concerned(asked.key.partition("/")[0])
        for peer, found in await _look_at_all(peers, asked):
            found["chain"] = [relabel(row, peer.name, str(member_key(peer.number))) for row in found["chain"]]
            return found
        try:
            found = await self._local.perform(asked)
        except UsageError as error:
            if error.kind == "unknown_actor" and (silent := [peer.name for peer in peers if peer.quiet]):
                cause = f"{asked.key} may be on {' or '.join(silent)}, which is paused or cut off"
                raise BeamtreeError("loop_blocked", f"{cause}; its sessions move after journal.lease") from None
            raise
        for row in found["chain"]:
            row.setdefault("worker", HEAD)
        return found

    def _concerned(self, session: str | None) -> list[Peer]:
        anywhere = session is None or not session.startswith("_")
        return [peer for peer in self._peers() if anywhere or session == session_of(peer.name)]

    async def _dead_letters(self) -> answers.DeadLetterList:
        parts = [(HEAD, await self._local.perform(ops.DeadLetters()))]
        parts += [(peer.name, part) for peer, part in await _look_at_all(self._peers(), ops.DeadLetters())]
        letters = [{**letter, "worker": worker} for worker, part in parts for letter in part["dead_letters"]]
        return {"dead_letters": sorted(cast("list[answers.DeadLetter]", letters), key=lambda letter: letter["at"])}

    async def _health(self) -> answers.Condition:
        health = await self._local.perform(ops.Health())
        health["temporary"] = False
        if health["ready"] and not (self.started and any(not peer.quiet for peer in self._peers())):
            health["ready"], health["reason"] = False, "no worker answers" if self.started else "starting"
        return health

    async def _metrics(self) -> answers.Exposition:
        texts = {HEAD: (await self._local.perform(ops.Metrics()))["text"]}
        texts |= {peer.name: part["text"] for peer, part in await _look_at_all(self._peers(), ops.Metrics())}
        return {"text": merge_metrics(texts)}


async def _look_at_all(peers: list[Peer], operation: ops.Operation[T]) -> list[tuple[Peer, T]]:
    found = await asyncio.gather(*(_look_at(peer, operation) for peer in peers))
    return [(peer, answer) for peer, answer in zip(peers, found, strict=True) if answer is not None]


async def _look_at(peer: Peer, operation: ops.Operation[T]) -> T | None:
    """None if it has no answer. A worker whose loop is blocked is quiet too, but still answers, so it is asked."""
    look = asyncio.ensure_future(peer.process.look(as_its_own(operation, peer.name)))
    try:
        for waits in range(int(_LONGEST_LOOK / _LOOK_EVERY)):
            await asyncio.wait([look], timeout=_LOOK_EVERY)
            if look.done():
                return look.result()
            if waits and peer.quiet:
                break
    except (LinkClosed, BeamtreeError):
        pass
    finally:
        look.cancel()
    return None
