"""One seed's world: its processes, storage, model and ledger of effects, and the clients' way to them."""

import asyncio
import itertools
import logging
import traceback
from collections import Counter
from contextlib import nullcontext
from random import Random

from actors import ActorError, StartFailed
from runtime import BeamtreeError
from runtime.control._watchdog import Watchdog
from supervisors import TooManyRestarts

from .application import Bug
from .model import Model
from .outcome import Outcome
from .process import ConnectionLost, Process
from .scheduler import Scheduler
from .storage import Storage

# The errors after which the manual tells a caller to try again.
PASSING = ["busy", "storage_unavailable", "draining", "stopped", "journal_closed", "restarting", "not_running"]
_LATENCIES = [(1e-5, 1e-4), (1e-5, 1e-4, 1e-3, 5e-3), (1e-4, 1e-3, 1e-2, 5e-2)]


class World:
    """
    Attributes:
        effects: How often each effect was made, by its token.
        under_way: The process of each call that has begun and not ended, by its token.
        version: Of the application's code, for processes that start from now on.
    """

    def __init__(self, seed, replicas=None):
        self.outcome = Outcome(seed)
        self.random = random = Random(seed)
        self.scheduler = Scheduler(seed, self._on_loop_error)
        self.replicas = replicas or random.choice([1, 1, 1, 2, 3])
        self.lease = random.choice([3, 6, 15])
        self.session_idle = random.choice([0.02, 0.5, 5, 30])
        self.storage = Storage(self, shared=self.replicas > 1)
        self.model = Model(self)
        self.loop = self.scheduler.new_loop("client")
        self.processes = []
        self.effects, self.under_way, self.approved, self.denied = Counter(), {}, set(), set()
        self.results, self.at_work, self.forked = {}, {}, set()
        self.schedule, self.skipped = None, []
        self.version = 1
        self.healed = False
        self._latencies = random.choice(_LATENCIES)
        self._numbers = itertools.count(1)
        self._changed = asyncio.Event()

    @property
    def now(self):
        return self.scheduler.now

    @property
    def running_process(self):
        return self.scheduler.running.process

    def latency(self):
        return self.random.choice(self._latencies)

    def new_name(self, prefix):
        return f"{prefix}{next(self._numbers)}x"  # so that none is the start of another

    # The trace and the verdict

    def note(self, text):
        if not self.outcome.rule:
            self.outcome.lines.append(f"{self.now:11.6f} {self.scheduler.running.name:7} {text}")

    def count(self, what):
        self.outcome.counts[what] += 1

    def fault(self, kind, text):
        self.count(f"fault: {kind}")
        self.note(f"FAULT {text}")

    def require(self, holds, rule, why):
        if not holds:
            self.fail(rule, why)

    def fail(self, rule, why, error=None):
        """The simulation ends with this turn."""
        if not self.outcome.rule:
            self.note("".join(traceback.format_exception(error)) if error else f"BROKEN {why}")
            self.outcome.rule, self.outcome.why = rule, why

    def _on_loop_error(self, loop, context):
        self.fail("isolation", f"the loop of {loop.name} reports: {context['message']}", context.get("exception"))

    def _on_log(self, record):
        text, error = record.getMessage(), record.exc_info and record.exc_info[1]
        self.note(f"log {text}")
        if "schedule.skipped" in text:
            self.skipped.append(text)
        if error and not isinstance(error, BeamtreeError | ActorError | StartFailed | TooManyRestarts | Bug):
            self.fail("isolation", f"the runtime's own code raised {error!r}", error)
        return False

    # Processes

    async def keep_one_running(self):
        """As systemd would."""
        skew = 0.0
        while True:
            self.processes.append(process := Process(self, f"p{self.outcome.counts['starts'] + 1}"))
            self.count("starts")
            process.loop.skew = skew
            self.processes_changed()
            await process.ended.wait()
            self.processes.remove(process)
            skew = process.loop.skew
            await asyncio.sleep(self.random.choice([0.001, 0.05, 0.05, 1, 4]))

    def processes_changed(self):
        self._changed.set()

    async def any_process(self, *, started=True):
        while not (up := [each for each in self.processes if each.alive and (each.rt or not started)]):
            self._changed.clear()
            await self._changed.wait()
        return self.random.choice(up)

    # Clients

    async def try_once(self, action):
        """`action(rt)`, in any process."""
        return await (await self.any_process()).request(action)

    async def request(self, action, what=None, *, passing=()):
        """`action(rt)`, again after each error that may pass. So it must be safe to repeat."""
        while True:
            process = await self.any_process()
            if what:
                self.note(f"{what}, through {process.name}")
            try:
                return await process.request(action)
            except (ConnectionLost, ActorError, BeamtreeError) as error:
                if isinstance(error, BeamtreeError) and error.kind not in (*PASSING, *passing):
                    raise
                if what:
                    self.note(f"{what} raised {error!r}")
            await asyncio.sleep(self.random.choice([0.01, 0.2, 1]))

    async def pause(self):
        await asyncio.sleep(self.random.choice([0, 0, 0.002, 0.05, 0.4, 2]))

    def run(self, main):
        """It takes over this Python process for good."""
        self.scheduler.install()
        self.storage.install()
        Watchdog.watching = lambda _: nullcontext()  # a thread, which looks for a blocked loop
        logger = logging.getLogger("beamtree")
        logger.filters = [self._on_log]
        logger.setLevel(logging.INFO)
        task = self.loop.create_task(main)
        self.scheduler.run(lambda: task.done() or self.outcome.rule)
        if task.done() and (error := task.exception()):
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.fail("errors", f"a client got {error!r}", error)
