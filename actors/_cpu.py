"""Measuring the time that each actor has the loop for. While nobody measures, none of this runs.

Every step of a task is scheduled by the loop's `call_soon` or by the node's run queue, with the context that names
its actor. So those two are wrapped for as long as a measurement lasts.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from time import monotonic, thread_time
from typing import TYPE_CHECKING, Any, TypeAlias

from actors._node import Node
from actors._waiting import current

if TYPE_CHECKING:
    from actors._process import Process

Charge: TypeAlias = Callable[["Process", float, float], object]
"""Hears of one step: its actor, its CPU seconds, and its seconds by the clock."""

_lock = threading.Lock()


class _Meter:
    """Stands in for the `call_soon` of one loop, which several nodes may share."""

    def __init__(self, loop: Any) -> None:
        self.charges: tuple[tuple[Node, Charge], ...] = ()
        self.shadowed = vars(loop).get("call_soon")
        self._call_soon = loop.call_soon

    def __call__(self, callback: Callable[..., object], *args: object, context: Context | None = None) -> Any:
        return self._call_soon(self.run, callback, *args, context=context)

    def run(self, callback: Callable[..., object], *args: object) -> None:
        process, cpu, began = current.get(), thread_time(), monotonic()
        try:
            callback(*args)
        finally:
            if process is not None:
                cpu, held = thread_time() - cpu, monotonic() - began
                for node, charge in self.charges:
                    if node is process.node:
                        charge(process, cpu, held)


@contextmanager
def metered(node: Node, charge: Charge) -> Iterator[None]:
    """It may be entered from any thread. `charge` is called on the loop's."""
    loop: Any = node.loop
    entry = (node, charge)
    with _lock:
        meter = loop.call_soon if isinstance(loop.call_soon, _Meter) else _Meter(loop)
        meter.charges += (entry,)
        loop.call_soon, node.meter = meter, meter.run
    try:
        yield
    finally:
        with _lock:
            meter.charges = tuple(each for each in meter.charges if each is not entry)
            if all(other is not node for other, _ in meter.charges):
                node.meter = None
            if not meter.charges and meter.shadowed is None:
                del loop.call_soon
            elif not meter.charges:
                loop.call_soon = meter.shadowed
