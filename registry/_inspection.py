"""The inside of one actor. Like a snapshot, it is only read, and from any thread."""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from actors import Monitor, Timer
from actors.lowlevel import (
    SIGNAL,
    Message,
    Process,
    handler_name,
    process_of,
    signal_handler,
    state_of,
    timer_handler,
    watcher_of,
)
from registry._groups import Membership
from registry._key import Key
from registry._snapshots import Snapshot, label_of

MESSAGES_SHOWN = 100
_LONGEST = 200
_MOST_ITEMS = 100


class _Brief(reprlib.Repr):
    """A bounded `repr`. reprlib sorts a whole dict or set, and writes a whole subclass, while no actor runs."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = _LONGEST
        self.maxlevel = 3

    def repr1(self, x: object, level: int) -> str:
        if isinstance(x, bytes | bytearray) and len(x) > _LONGEST:
            return f"{x[: _LONGEST // 4]!r}... ({len(x):,} bytes)"
        if isinstance(x, dict | set | frozenset | list | tuple | deque) and len(x) > _MOST_ITEMS:
            first = dict(islice(x.items(), _MOST_ITEMS)) if isinstance(x, dict) else list(islice(x, _MOST_ITEMS))
            return f"<{type(x).__name__} of {len(x):,}: {super().repr1(first, level)}>"
        return super().repr1(x, level)


_brief = _Brief()


@dataclass(frozen=True, slots=True)
class MessageInfo:
    """A message, with its arguments as text."""

    kind: Literal["call", "cast", "signal"]
    handler: str
    args: tuple[str, ...]
    caller: Key | None


@dataclass(frozen=True, slots=True)
class Inspection:
    """What one actor holds at one moment, as text and keys."""

    snapshot: Snapshot
    state: Mapping[str, str]
    """The attributes of the instance, as text."""
    messages: tuple[MessageInfo, ...]
    """The next to be handled, up to 100."""
    links: tuple[Key, ...]
    """Its parent, its children, and the others that it is linked to."""
    monitors: tuple[Key, ...]
    monitored_by: tuple[Key, ...]
    groups: tuple[str, ...]
    timers: tuple[str, ...]
    tasks: tuple[str, ...]


def show(value: object, values: bool) -> str:
    """A short text for a value. Without `values` it gives only the type, and runs none of the user's code."""
    if not values:
        return f"<{type(value).__name__}>"
    try:
        return _brief.repr(value)
    except Exception:  # It may be changing on the loop.
        return f"<{type(value).__name__}>"


def inspect(snapshot: Snapshot, process: Process, values: bool) -> Inspection:
    owned, actor = process.owned, getattr(process, "actor", None)
    pending, watchers = list(owned.pending) if owned else [], list(process.watchers or ())
    parent = [process.parent] if process.parent is not None and process.alive else []
    return Inspection(
        snapshot=snapshot,
        state={name: show(value, values) for name, value in state_of(actor).items()} if actor is not None else {},
        messages=tuple(_info(each, values) for each in list(process.queue or ())[:MESSAGES_SHOWN]),
        links=_labels([*parent, *list(process.links or ())]),
        monitors=_labels(process_of(each.ref) for each in pending if isinstance(each, Monitor)),
        monitored_by=_labels(watcher_of(each) for each in watchers if isinstance(each, Monitor)),
        groups=tuple(str(each.group) for each in watchers if isinstance(each, Membership)),
        timers=tuple(sorted(handler_name(timer_handler(each)) for each in pending if isinstance(each, Timer))),
        tasks=tuple(task.get_name() for task in list(owned.tasks)) if owned else (),
    )


def _info(message: Message, values: bool) -> MessageInfo:
    handler, args, call = message
    if call is SIGNAL:
        return MessageInfo("signal", handler_name(signal_handler(message)), (), None)
    shown = tuple(show(each, values) for each in args)
    caller = label_of(call.sender) if call and call.sender else None
    return MessageInfo("call" if call else "cast", handler_name(handler), shown, caller)


def _labels(processes: Iterable[Process]) -> tuple[Key, ...]:
    return tuple(sorted(map(label_of, processes)))
