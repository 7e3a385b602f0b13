"""A state machine with the core of OTP's gen_statem, on the kernel's public names alone.

python -m examples.state_machine
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

from actors import Actor, Reply, Timer
from supervisors import ChildSpec, supervise


@dataclass(frozen=True)
class Event:
    content: object
    reply: Reply[Any] | None = None

    def answer(self, value: object) -> None:
        if self.reply is not None:
            self.reply.send(value)


@dataclass(frozen=True)
class Next:
    """What a state returns. Returning None keeps everything as it is."""

    state: "State | None" = None
    postpone: bool = False
    """Try the event again after the next change of state."""
    timeout: float | None = None
    """Seconds until the event STATE_TIMEOUT, unless the state changes first."""


State: TypeAlias = Callable[[Event], Awaitable[Next | None]]
STATE_TIMEOUT: Final = "state_timeout"


class StateMachine(Actor):
    """Each state is a method that takes an Event. A subclass sets `state` in its `init`."""

    state: State
    max_postponed = 1000

    def __init__(self) -> None:
        self._postponed: list[Event] = []
        self._timer: Timer | None = None

    def describe(self) -> dict[str, object]:
        return {"state": self.state.__name__, "postponed": len(self._postponed)}

    async def tell(self, content: object) -> None:
        await self._take(Event(content))

    async def ask(self, content: object) -> Any:
        """The reply comes whenever a state answers the event, which may be after it was postponed."""
        return self.reply_later(lambda reply: self.continue_with(StateMachine._take, Event(content, reply)))

    async def _take(self, event: Event) -> None:
        events = deque([event])
        while events:
            event = events.popleft()
            step = await self.state(event) or Next()
            changed = step.state not in (None, self.state)
            if step.postpone:
                if len(self._postponed) >= self.max_postponed:
                    raise OverflowError(f"over {self.max_postponed} events are postponed in {self.state.__name__}")
                self._postponed.append(event)
            if self._timer is not None and (changed or step.timeout is not None):
                self._timer.cancel()
            if step.timeout is not None:
                self._timer = self.send_after(step.timeout, StateMachine.tell, STATE_TIMEOUT)
            if changed and step.state is not None:
                self.state = step.state
                events.extendleft(reversed(self._postponed))  # Oldest first, and ahead of the mailbox.
                self._postponed.clear()


class Door(StateMachine):
    """It opens to its code and locks again by itself. Those who want to pass wait until it is open."""

    def __init__(self, code: str, open_for: float, note: Callable[[str], object] = print) -> None:
        super().__init__()
        self.code, self.open_for, self.note = code, open_for, note

    async def init(self) -> None:
        self.state = self.locked

    async def locked(self, event: Event) -> Next | None:
        match event.content:
            case ("code", self.code):
                self.note("open")
                return Next(self.open, timeout=self.open_for)
            case ("pass", _):
                return Next(postpone=True)
        self.note("still locked")
        return None

    async def open(self, event: Event) -> Next | None:
        match event.content:
            case ("pass", who):
                self.note(f"{who} passes")
                event.answer("through")
                return None
            case ("code", _):
                return Next(postpone=True)
        self.note(f"locked by {event.content}")
        return Next(self.locked)


async def main() -> None:
    async with supervise(ChildSpec(Door, args=("1234", 0.2))) as door:
        await door.cast(Door.tell, ("pass", "Ada"))
        await door.cast(Door.tell, ("code", "0000"))
        await door.cast(Door.tell, ("code", "1234"))
        print(await door.call(Door.ask, ("pass", "Grace")))
        await asyncio.sleep(0.3)


if __name__ == "__main__":
    asyncio.run(main())
