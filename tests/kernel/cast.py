"""The actors that the kernel's tests share."""

import asyncio

from actors import Actor, Refusal
from registry import Key
from supervisors import ChildSpec, start_child


class No(Refusal):
    pass


class Puppet(Actor):
    """Does whatever the test hands it, and writes its callbacks in `log`."""

    def __init__(self, log=None, init=None, terminate=None):
        self.log = [] if log is None else log
        self._init, self._terminate = init, terminate

    async def init(self):
        if self._init:
            await self.do(self._init)

    async def terminate(self, reason):
        self.log.append(f"terminate {reason}")
        if self._terminate:
            await self.do(self._terminate)

    async def handle_exit(self, sender, reason):
        self.log.append(f"exit {reason}")

    async def handle_down(self, monitor, reason):
        self.log.append(f"down {reason}")

    async def do(self, action):
        result = action(self)
        return await result if asyncio.iscoroutine(result) else result

    async def note(self, what):
        self.log.append(what)
        return what

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)

    async def fail(self, error):
        raise error

    async def later(self, work):
        return self.defer(work())


class Trapper(Puppet):
    trap_exit = True


def key(role, index=0):
    return Key("s", role, index)


def spec(role, log=None, *, cls=Puppet, init=None, terminate=None, **options):
    return ChildSpec(cls, key(role), (log, init, terminate), **options)


async def spawn(root, role="a", log=None, **options):
    return await start_child(root, spec(role, log, **{"restart": "temporary", **options}))


async def forever(*_):
    await asyncio.Event().wait()


async def settle():
    """On virtual time the clock moves only once nothing is left to run."""
    await asyncio.sleep(0.001)


def now():
    return asyncio.get_running_loop().time()
