"""Calls and casts from another thread."""

import asyncio
import threading

import pytest

from actors import Actor, ActorDied, CallTimeout, Refusal
from registry import Key, Registry
from supervisors import ChildSpec, Portal, Supervisor, supervise

KEY = Key("app", "counter")


class Counter(Actor):
    total = 0

    async def add(self, n):
        if n < 0:
            raise Refusal("only upwards")
        self.total += n
        return self.total

    async def hang(self, entered):
        entered.set()
        await asyncio.Event().wait()

    async def block(self, entered, release):
        entered.set()
        release.wait(30)


@pytest.fixture
def tree():
    registry = Registry()
    with Portal(supervise(Supervisor.spec(children=[ChildSpec(Counter, KEY)]), registry)) as portal:
        yield portal, registry


@pytest.mark.parametrize("find", [Registry.lookup, lambda registry, key: registry.via(key, Counter)])
def test_a_thread_gets_replies_refusals_and_timeouts(tree, find):
    portal, registry = tree
    counter = find(registry, KEY)
    counter.cast_blocking(Counter.add, 1)
    assert counter.call_blocking(Counter.add, 2) == 3
    with pytest.raises(Refusal, match="only upwards"):
        counter.call_blocking(Counter.add, -1)
    with pytest.raises(RuntimeError, match="own event loop"):
        portal.call(counter.call_blocking, Counter.add, 1)
    with pytest.raises(CallTimeout, match=r"in Counter\.hang"):
        counter.call_blocking(Counter.hang, threading.Event(), timeout=0.01)
    portal.close()
    with pytest.raises(ActorDied, match="not running"):
        counter.call_blocking(Counter.add, 1)


def test_the_timeout_holds_while_the_loop_is_blocked_and_the_message_is_then_not_sent(tree):
    counter, entered, release = tree[1].via(KEY, Counter), threading.Event(), threading.Event()
    tree[0].submit(counter.cast, Counter.block, entered, release)
    entered.wait(30)
    try:
        with pytest.raises(CallTimeout, match="event loop is blocked"):
            counter.call_blocking(Counter.add, 1, timeout=0.01)
    finally:
        release.set()
    assert counter.call_blocking(Counter.add, 0) == 0
