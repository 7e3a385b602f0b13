"""Each `type: ignore` marks a mistake that mypy must catch, or it is reported as unused."""

from typing import assert_type

from actors import Actor, Ref, Reply
from registry import Key, Registry
from supervisors import ChildSpec, TaskSupervisor, async_task, run_task, start_child, supervise


async def length(text: str) -> int:
    return len(text)


class Counter(Actor):
    async def add(self, n: int) -> int:
        self.send_after(1, Counter.add, 1)
        self.send_after(1, Counter.add, "1")  # type: ignore[arg-type]
        return self.defer(length("x"))

    async def label(self) -> str:
        return self.defer(length("x"))  # type: ignore[return-value]

    async def later(self) -> int:
        replies: list[Reply[int]] = []
        self.continue_with(Counter.add, "1")  # type: ignore[arg-type]
        replies[0].send("1")  # type: ignore[arg-type]
        return self.reply_later(replies.append)

    def plain(self) -> None: ...


class Special(Counter):
    pass


class Other(Actor):
    async def add(self, n: int) -> int:
        return n


async def usage(registry: Registry, key: Key) -> None:
    async with supervise(TaskSupervisor.spec(), registry) as root:
        ref = assert_type(await start_child(root, ChildSpec(Special, key)), Ref[Special])
        via = registry.via(key, Counter)
        assert_type(await ref.call(Counter.add, 1, timeout=None), int)
        assert_type(await via.call(Counter.label), str)
        assert_type(await run_task(root, length, "x"), int)
        assert_type(await (await async_task(root, length, "x")).result(), int)

        await ref.call(Other.add, 1)  # type: ignore[arg-type]
        await ref.call(Counter.add, "1")  # type: ignore[arg-type]
        await ref.call(Counter.add)  # type: ignore[arg-type]
        await ref.cast(Counter.add, 1, 2)  # type: ignore[arg-type]
        await ref.cast(Counter.plain)  # type: ignore[arg-type]
        ref.cast_nowait(Other.add, 1)  # type: ignore[arg-type]
        await via.call(Other.add, 1)  # type: ignore[arg-type]
        await length(await ref.call(Counter.add, 1))  # type: ignore[arg-type]
        registry.broadcast(Counter, Counter.add, "1")  # type: ignore[arg-type]
        await start_child(ref, ChildSpec(Counter))  # type: ignore[arg-type]
        ChildSpec(Counter, restart="always")  # type: ignore[arg-type]
