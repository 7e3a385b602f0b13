"""Actors on asyncio, with OTP's semantics. Start them with the `supervisors` package.

class Counter(Actor):
    total = 0

    async def add(self, n: int) -> int:
        self.total += n
        return self.total

total = await ref.call(Counter.add, 2)
"""

from typing import TYPE_CHECKING

from actors._actor import Actor
from actors._exits import (
    KILLED,
    NOPROC,
    NORMAL,
    SHUTDOWN,
    ActorDied,
    ActorError,
    CallTimeout,
    Deadlock,
    Ignore,
    MailboxFull,
    Overloaded,
    Reason,
    Refusal,
    StartFailed,
    Stop,
)
from actors._node import DeadLetter
from actors._os_process import ProcessActor
from actors._owned import Monitor, Timer
from actors._process_group import Command, ProcessExited, ProcessGroup, open_process
from actors._ref import Ref
from actors._reply import Reply

if TYPE_CHECKING:
    from actors._pykka import PykkaActor, threaded
else:

    def __getattr__(name):
        """Import pykka only for those who use it."""
        if name not in ("PykkaActor", "threaded"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from actors import _pykka

        return getattr(_pykka, name)


__all__ = [
    "KILLED",
    "NOPROC",
    "NORMAL",
    "SHUTDOWN",
    "Actor",
    "ActorDied",
    "ActorError",
    "CallTimeout",
    "Command",
    "DeadLetter",
    "Deadlock",
    "Ignore",
    "MailboxFull",
    "Monitor",
    "Overloaded",
    "ProcessActor",
    "ProcessExited",
    "ProcessGroup",
    "PykkaActor",
    "Reason",
    "Ref",
    "Refusal",
    "Reply",
    "StartFailed",
    "Stop",
    "Timer",
    "open_process",
    "threaded",
]
