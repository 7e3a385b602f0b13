"""Links, and the exit signals that travel along them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from actors._exits import NORMAL, Reason
from actors._node import Node

if TYPE_CHECKING:
    from actors._process import Process


def add_link(process: Process, other: Process) -> None:
    """Record one side of a link. That between a parent and its child is kept on the parent's side alone."""
    if other is not process.parent:
        if process.links is None:
            process.links = {}
        process.links[other] = None


def remove_link(process: Process, other: Process) -> None:
    if process.links is not None:
        process.links.pop(other, None)


def send_signal(process: Process, sender: Process | None, reason: Reason) -> None:
    """An exit signal ends an actor, or is queued if the actor traps exits."""
    if not process.alive:
        return
    if not process.actor.trap_exit:
        if reason != NORMAL or sender is process:
            process.kill(reason)
    elif sender is not None and sender is process.parent:
        process.request_stop(reason)
    else:
        process.post(process.cls.handle_exit, sender and sender.ref, reason)


def signal_links(process: Process) -> None:
    """Pass the exit of `process` on to those linked to it."""
    if process.parent is not None:
        remove_link(process.parent, process)
    if process.links:
        with exits_held(process.node) as exits:
            exits.append(process)


@contextmanager
def exits_held(node: Node) -> Iterator[deque[Process]]:
    """Exits spread along links only after the outermost such block: a chain may be longer than the call stack."""
    if node.exits is not None:
        yield node.exits
        return
    exits = node.exits = deque()
    try:
        yield exits
        while exits:
            process = exits.popleft()
            links, process.links = process.links, None
            for other in links or ():
                remove_link(other, process)
                send_signal(other, process, process.exit_reason)
    finally:
        node.exits = None
