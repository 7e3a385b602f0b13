"""The three replicas, and a load balancer that knows only which of them have been started and not stopped."""

import asyncio
import itertools
import random
import time
from contextlib import ExitStack, asynccontextmanager

from benchmarks.replicas import audit
from benchmarks.replicas.network import NETWORK, Namespace, check_isolated
from benchmarks.replicas.pipes import Process
from runtime import Runtime
from tests.support.postgres import PASSWORD, postgres_server

REPLICAS = 3
_HEDGE = 1.0  # after so many seconds without an answer, a client asks another replica as well
_WAITS = ("result", "approval", "events")


class Fleet:
    """`serving` has the process of each namespace that takes requests, and `open` what they have yet to answer."""

    def __init__(self, folder, history, database, namespaces, seed, day_limit):
        self.folder = folder
        self.history = history
        self.database = database
        self.namespaces = namespaces
        self.serving = {}
        self.open = {}
        self._seed = seed
        self._day_limit = day_limit
        self._numbers = itertools.count()
        self._started = []
        self._stopped = set()

    async def start(self, number):
        name, namespace = f"{'abc'[number]}{next(self._numbers)}", self.namespaces[number]
        url = f"postgresql://beamtree:{PASSWORD}@{namespace.database}/postgres?options=-c%20audit.process%3D{name}"
        place = {"folder": self.folder, "url": url, "within": namespace.enter}
        process = await Process.start(name, "benchmarks.replicas.replica", self._day_limit, **place)
        self._started.append(process)
        process.ended.add_done_callback(lambda _: self._check_end(process))
        while outcome := await process.ask("ready"):
            if "value" in outcome:
                self.serving[number] = process
                return
            await asyncio.sleep(0.1)
        raise RuntimeError(f"replica {name} did not start: {(self.folder / f'{name}.log').read_text()[-2000:]}")

    async def kill(self, number):
        self._stopped.add(process := self.serving.pop(number))
        await process.kill()

    async def stop(self, number):
        """As a web server stops: it takes no more requests, and answers those that it has, but for long waits."""
        self._stopped.add(process := self.serving.pop(number))
        if short := [
            x for x, about in self.open.items() if about["process"] == process.name and about["op"] not in _WAITS
        ]:
            await asyncio.wait(short)
        process.child.stdin.close()
        if status := await asyncio.shield(process.ended):
            self.history.record("broken", what=f"{process.name} ended a drain with status {status}")

    async def request(self, op, *, first=None, final=(), **args):
        """The first value that any replica gives; or None after an error in `final`. Any other is tried again.

        `first` is a process to ask before any other.
        """
        chance, asked = random.Random(f"{self._seed}/{op}/{args}"), {}
        while True:
            if others := [each for _, each in sorted(self.serving.items()) if each not in asked.values()]:
                process, first = first or chance.choice(others), None
                asked[self.ask(process, op, **args)] = process
            if not asked:
                await asyncio.sleep(0.1)
                continue
            done, _ = await asyncio.wait(asked, timeout=_HEDGE, return_when=asyncio.FIRST_COMPLETED)
            for answered in done:
                del asked[answered]
                if (outcome := answered.result()) and ("value" in outcome or outcome["error"] in final):
                    return outcome.get("value")
                await asyncio.sleep(0.2)

    async def try_once(self, op, **args):
        """What one replica answers, or None if it dies first."""
        chance = random.Random(f"{self._seed}/{op}/{args}")
        return await asyncio.shield(self.ask(self.serving[chance.choice(sorted(self.serving))], op, **args))

    def ask(self, process, op, **args):
        """One request to one process. Its answer is recorded even if nobody waits for it any more."""
        self.history.record("request", **(about := {"process": process.name, "op": op, "args": args}))
        answer = process.ask(op, **args)
        self.open[answer] = about | {"sent_at": time.time()}
        answer.add_done_callback(self._answered)
        return answer

    async def close(self):
        self._stopped.update(self._started)
        for process in self._started:
            await process.kill()

    def _answered(self, answer):
        about = self.open.pop(answer)
        if not answer.cancelled() and (outcome := answer.result()):
            self.history.record("answer", **about, **outcome)

    def _check_end(self, process):
        if process not in self._stopped:
            self.history.record("broken", what=f"{process.name} ended unasked")


@asynccontextmanager
async def running_fleet(folder, history, *, seed, lease, day_limit):
    """At its end, the database's audit trail is added to the history."""
    check_isolated()
    with ExitStack() as stack:
        namespaces = []
        for number in range(REPLICAS):
            namespaces.append(Namespace(number, folder, seed))
            stack.callback(namespaces[-1].close)
        for namespace in namespaces:
            namespace.connect()
        database = stack.enter_context(postgres_server(clients=NETWORK))
        (config := folder / "beamtree.toml").write_text(f'[journal]\nurl = "{database.url()}"')
        async with Runtime(config):  # it creates the tables
            audit.install(database.url())
        config.write_text(f'[journal]\nurl_env = "JOURNAL_URL"\nlease = {lease}')
        fleet = Fleet(folder, history, database, namespaces, seed, day_limit)
        try:
            await asyncio.gather(*map(fleet.start, range(REPLICAS)))
            yield fleet
        finally:
            await fleet.close()
        database.start()
        for event in audit.events(database.url()):
            history.record(**event)
