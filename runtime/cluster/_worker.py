"""A worker: one Runtime, and a replica like any other, except that it resumes no session unless it is given it."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path
from typing import Any

from actors.lowlevel import log
from runtime._assembly import Parts, Tree
from runtime._descriptors import allow_many_sockets
from runtime._runtime import HostedRuntime
from runtime.cluster._contact import Contact, now
from runtime.cluster._link import Link
from runtime.cluster._progress import ProgressSender
from runtime.cluster._protocol import TRUSTED_BEATS, Identity, ToHead, Topic, beat_for
from runtime.cluster._remote import RemoteAdmission, RemoteBudget
from runtime.cluster._reporter import Reporter, log_through
from runtime.cluster._setup import Setup
from runtime.config import Config, check_references
from runtime.control import Operation
from runtime.errors import UsageError
from runtime.journal import relayed_journal


class Worker:
    """Serves `ToWorker` on its `link`.

    This end is never closed. Without a head, calls wait until the process ends: if they failed, so would runs that
    another worker could finish.
    """

    def __init__(self) -> None:
        self.link = Link(self)
        self.contact = Contact()
        self.config: Config | None = None
        """What it started with, once it has."""
        self._admission = RemoteAdmission(self.link)
        self._spare = Path(tempfile.gettempdir(), f"beamtree-{secrets.token_hex(8)}")
        self._followed: dict[str, ProgressSender] = {}
        self._stopping = asyncio.Event()
        self._tree: Tree | None = None
        self._life: asyncio.Task[None] | None = None

    async def start(self, setup: Setup, head: str) -> Identity:
        allow_many_sockets()
        log_through(self.link, setup.log_level)
        started = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(setup, head, started))
        await asyncio.wait([started, self._life], return_when=asyncio.FIRST_COMPLETED)
        if self._life.done():
            self._life.result()
        return Identity(self._runtime.tree.sessions.directory.owner, os.uname().nodename, os.getpid())

    async def _live(self, setup: Setup, head: str, started: asyncio.Future[None]) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(shutil.rmtree, self._spare, ignore_errors=True)
            config, journal = setup.install(self._spare), None
            await _import_code(config)
            if config.journal.postgres_url() is None:
                relay = relayed_journal(
                    lambda batch: self.link.call(ToHead.run_batch, batch), self.link.wait_last_call, self._listen
                )
                journal = await stack.enter_async_context(relay)
            parts = Parts(journal, self._admission, RemoteBudget(self.link), self.contact.wait_confirmed, head=head)
            self._runtime = HostedRuntime(config, parts=parts, resume=False)
            self._heartbeats = asyncio.create_task(self._send_heartbeats(beat_for(config.journal.lease)))
            await stack.enter_async_context(self._runtime)
            self._join(self._runtime.tree)
            self.config = config
            started.set_result(None)
            await self._stopping.wait()
            await self._runtime.drain()
        await self.link.call(ToHead.heartbeat, 0)  # once it is answered, the head has all that was cast before it

    def _join(self, tree: Tree) -> None:
        """Have the head hear of what it does, and only then offer to take sessions."""
        self._tree, bus, directory = tree, tree.services.bus, tree.sessions.directory
        self._progress = bus.progress
        self._progress.watch = lambda *_: nullcontext()  # it follows runs only for the head, which watches them itself
        self._reporter = Reporter(self.link, bus, directory.held)
        directory.on_parking = lambda change, wake_at: self.link.cast(ToHead.count_parked, change, wake_at)
        directory.on_adopt = lambda run: self.link.cast(ToHead.note_adopted, run)
        directory.on_remove = lambda run, has_ended: self.link.cast(ToHead.note_removed, run, has_ended)
        tree.services.replicas.update(resumes=True)

    async def _listen(self, replica: str, hear: Callable[[str], None]) -> None:
        self._hear = hear
        await self.link.call(ToHead.listen, replica)

    def hear(self, notices: str) -> None:
        self._hear(notices)

    async def stop(self) -> None:
        self._stopping.set()
        if self._life:
            await self._life

    async def stop_without_head(self) -> None:
        """A head that was only paused may be back before the process has ended."""
        self.link.cast(ToHead.resign, "it had not heard from the head for twice journal.lease")
        await self.stop()

    async def _send_heartbeats(self, beat: float) -> None:
        """From before the runtime starts, since that joins the replicas only while the head answers."""
        while (tree := self._tree) is None or tree.root.alive:
            self.link.runs = runs = len(tree.sessions.directory.runs) if tree else 0
            sent = now()
            await self.link.call(ToHead.heartbeat, runs)
            self.contact.confirm(sent + TRUSTED_BEATS * beat)
            await asyncio.sleep(beat)
        if not self._stopping.is_set():
            self.link.cast(ToHead.resign, f"its root supervisor has died: {await tree.root.wait()}")

    async def perform(self, operation: Operation[Any]) -> Any:
        """One that only looks may come from any thread."""
        return await self._runtime.tree.operations.perform(operation)

    async def serve(self, name: str, data: str) -> str:
        return await self._runtime.tree.services.replicas.calls.serve(name, data)

    async def reload(self, setup: Setup) -> None:
        config = setup.install(self._spare)
        try:
            await _import_code(config)
        except UsageError as error:  # the head and the other workers have taken it, so this one does too
            log(logging.ERROR, "cluster.import_failed", cause=error.message)
        await self._runtime.reload(config)

    async def drain(self, seconds: float) -> bool:
        self._runtime.tree.services.replicas.head_drains = True
        return await self._runtime.drain(seconds)

    def resume(self, session: str, named: bool) -> None:
        self._runtime.tree.sessions.directory.session(session).named |= named

    async def announce(self, run: str, session: str) -> None:
        await self._runtime.tree.sessions.directory.announce(run, session)

    def watch(self, topic: Topic, wanted: bool) -> None:
        self._reporter.watch(topic, wanted)

    def follow(self, run: str, wanted: bool) -> None:
        if sender := self._followed.pop(run, None):
            sender.close()
        if wanted:
            self._followed[run] = ProgressSender(self.link, self._progress, run)

    def waiting(self, ticket: str, what: str) -> None:
        self._admission.tell(ticket, what)


async def _import_code(config: Config) -> None:
    """As the head did on reading it. At first use, a module might have changed, or be missing, and fail a run."""
    try:
        await asyncio.to_thread(check_references, config)
    except UsageError as error:
        raise UsageError(error.kind, f"on {os.uname().nodename}: {error.message}") from None
