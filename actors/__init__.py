"""Actors on asyncio, with OTP's semantics. Start them with the `supervisors` package.

class Counter(Actor):
    total = 0

    async def add(self, n: int) -> int:
        self.total += n
        return self.total

total = await ref.call(Counter.add, 2)
"""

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
from actors._owned import Monitor, Timer
from actors._ref import Ref

__all__ = [
    "KILLED",
    "NOPROC",
    "NORMAL",
    "SHUTDOWN",
    "Actor",
    "ActorDied",
    "ActorError",
    "CallTimeout",
    "DeadLetter",
    "Deadlock",
    "Ignore",
    "MailboxFull",
    "Monitor",
    "Overloaded",
    "Reason",
    "Ref",
    "Refusal",
    "StartFailed",
    "Stop",
    "Timer",
]
