"""Runtimes whose journal injects a fault at a chosen commit. For tests marked `virtual_time`."""

from contextlib import asynccontextmanager, suppress

from actors import ActorDied
from actors.lowlevel import virtual_clock as loop_clock
from registry import Key
from runtime._assembly import Parts
from runtime._clock import Clock
from runtime._runtime import HostedRuntime
from runtime.testing._faulty_journal import FaultyJournal, storage

__all__ = ["NOON", "FaultyJournal", "kill", "runtime_on", "storage", "virtual_clock", "virtual_runtime"]

NOON = 1_800_014_400.0  # of a UTC day, and when each such test begins


def virtual_clock(start=NOON):
    """A clock by which the test began at `start`."""
    wall = loop_clock().wall
    return Clock(lambda: wall() + (start - NOON))


def virtual_runtime(config=None, *, clock=None, **options):
    return HostedRuntime(config, parts=Parts(clock=clock), **options)


@asynccontextmanager
async def runtime_on(journal, *, clock=None, shared=True, **options):
    """Leaving the block kills the runtime, and frees its sessions for the next."""
    with suppress(ActorDied):
        async with HostedRuntime(parts=Parts(journal=journal, clock=clock, shares_journal=shared), **options) as rt:
            try:
                yield rt
            finally:
                journal.die()
                rt.registry.lookup(Key("_runtime", "_root")).kill()
    await journal.end_leases()


def kill(rt, role):
    """Kill every actor that has the role."""
    for victim in rt.registry.select(role=role).values():
        victim.kill()
