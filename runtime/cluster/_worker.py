"""A worker: one Runtime, and a replica like any other, except that it resumes no session unless it is given it."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path
from typing import Any

from actors.lowlevel import log
from runtime._assembly import Parts, Tree
from runtime._descriptors import allow_many_sockets
from runtime._runtime import HostedRuntime
from runtime._signals import Condition
from runtime.cluster._link import Link
from runtime.cluster._progress import ProgressSender
from runtime.cluster._protocol import TRUSTED_HEARTBEATS, Identity, ToHead, Topic, heartbeat_interval
from runtime.cluster._remote import RemoteAdmission, RemoteBudget
from runtime.cluster._reporter import Reporter, log_through
from runtime.cluster._setup import Setup
from runtime.config import Config, check_references
from runtime.control import Operation
from runtime.errors import UsageError
from runtime.journal import relayed_journal

_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # it goes on while the machine sleeps


def _now() -> float:
    return time.clock_gettime(_CLOCK)


class HeadContact:
    """A worker's knowledge that its head is alive, and has not given it up.

    A permit or a commit's answer may have been delayed by a pause, so neither shows that a call may still begin. An
    answered heartbeat does, for a time that is counted from its sending and ends before the head would give up.
    """

    def __init__(self) -> None:
        self._parent = os.getppid()
        self._until = 0.0
        self._confirmed = Condition()

    @property
    def orphaned(self) -> bool:
        """Ray on this machine has died, as a private one does with the head. From any thread."""
        return os.getppid() != self._parent

    def confirm(self, until: float) -> None:
        self._until = until
        self._confirmed.notify()

    async def wait_confirmed(self) -> None:
        while _now() >= self._until or self.orphaned:
            await self._confirmed.wait()


class Worker:
    """A worker's runtime, and its end of the `link`, which serves `ToWorker`.

    This end is never closed. Without a head, calls wait until the process ends: if they failed, so would runs that
    another worker could finish.
    """

    def __init__(self) -> None:
        self.link = Link(self)
        self.contact = HeadContact()
        self.config: Config | None = None
        """What it started with, once it has."""
        self._admission = RemoteAdmission(self.link)
        self._copy_folder = Path(tempfile.gettempdir(), f"beamtree-{secrets.token_hex(8)}")
        self._followed: dict[str, ProgressSender] = {}
        self._stopping = asyncio.Event()
        self._tree: Tree | None = None
        self._running: asyncio.Task[None] | None = None

    async def start(self, setup: Setup, head: str) -> Identity:
        allow_many_sockets()
        log_through(self.link, setup.log_level)
        started = asyncio.get_running_loop().create_future()
        self._running = asyncio.create_task(self._run(setup, head, started))
        await asyncio.wait([started, self._running], return_when=asyncio.FIRST_COMPLETED)
        if self._running.done():
            self._running.result()
        return Identity(self._runtime.tree.sessions.directory.owner, os.uname().nodename, os.getpid())

    async def _run(self, setup: Setup, head: str, started: asyncio.Future[None]) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(shutil.rmtree, self._copy_folder, ignore_errors=True)
            config, journal = setup.install(self._copy_folder), None
            await _import_code(config)
            if config.journal.postgres_url() is None:
                relay = relayed_journal(
                    lambda batch: self.link.call(ToHead.run_batch, batch), self.link.wait_until_due, self._listen
                )
                journal = await stack.enter_async_context(relay)
            parts = Parts(journal, self._admission, RemoteBudget(self.link), self.contact.wait_confirmed, head=head)
            self._runtime = HostedRuntime(config, parts=parts, resume=False)
            self._heartbeats = asyncio.create_task(self._send_heartbeats(heartbeat_interval(config.journal.lease)))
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
        if self._running:
            await self._running

    async def stop_without_head(self) -> None:
        """A head that was only paused may be back before the process has ended."""
        self.link.cast(ToHead.report_stopped, "it had not heard from the head for twice journal.lease")
        await self.stop()

    async def _send_heartbeats(self, interval: float) -> None:
        """From before the runtime starts, since that joins the replicas only while the head answers."""
        while (tree := self._tree) is None or tree.root.alive:
            self.link.runs = runs = len(tree.sessions.directory.runs) if tree else 0
            sent = _now()
            await self.link.call(ToHead.heartbeat, runs)
            self.contact.confirm(sent + TRUSTED_HEARTBEATS * interval)
            await asyncio.sleep(interval)
        if not self._stopping.is_set():
            self.link.cast(ToHead.report_stopped, f"its root supervisor has died: {await tree.root.wait()}")

    async def perform(self, operation: Operation[Any]) -> Any:
        """One that only reads may come from any thread."""
        return await self._runtime.tree.operations.perform(operation)

    async def serve(self, name: str, data: str) -> str:
        return await self._runtime.tree.services.replicas.calls.serve(name, data)

    async def reload(self, setup: Setup) -> None:
        config = setup.install(self._copy_folder)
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
