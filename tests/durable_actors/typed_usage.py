"""Each `type: ignore` marks a mistake that mypy must catch, or it is reported as unused."""

from typing import assert_type

from pydantic import BaseModel

from registry import Key
from runtime import DurableActor, Runtime


class Count(BaseModel):
    value: int = 0


class Counter(DurableActor[Count]):
    async def add(self, n: int) -> int:
        assert_type(self.state, Count)
        self.send_after(1, Counter.add, 1)
        self.send_after(1, Counter.add, "1")  # type: ignore[arg-type]
        self.cast(self.key, Other.greet, "you")
        self.cast(self.key, Other.greet, 1)  # type: ignore[arg-type]
        return n


class Other(DurableActor[Count]):
    async def greet(self, whom: str) -> None: ...


async def use(rt: Runtime, key: Key) -> None:
    assert_type(await rt.actor(key, Counter).call(Counter.add, 1, id="a"), int)
    assert_type(Counter.at(key).call_blocking(Counter.add, 1), int)
    await rt.actor(key, Counter).cast(Counter.add, "1")  # type: ignore[arg-type]
    await rt.actor(key, Counter).call(Other.greet, "you")  # type: ignore[arg-type]
    rt.actor(key, Count)  # type: ignore[type-var]
