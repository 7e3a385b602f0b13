"""What the other packages of beamtree are built on. Unlike `actors` itself, it may change between releases."""

import sys
from typing import Any

from actors._actor import Actor
from actors._cpu import metered
from actors._links import exits_held, send_signal
from actors._log import log, mute_this_thread, report_crash
from actors._mailbox import DEFAULT_CAPACITY, SIGNAL, Handler, Message, Overflow
from actors._node import Alarm, Node, handler_name
from actors._output import Output, rest_after
from actors._owned import Monitor, Timer
from actors._process import KILL_GRACE, Process, run_continuation
from actors._ref import CALL_TIMEOUT, STOP_TIMEOUT, Ref, deliver
from actors._states import RUNNING, STARTING, STOPPING
from actors._threads import CrossThreadCall, LoopInbox, send_blocking
from actors._virtual import real_work, virtual_clock, virtual_clocks
from actors._waiting import Cancellable, Wait, current, refuse_cycle, refuse_held_cycle

__all__ = [
    "CALL_TIMEOUT",
    "DEFAULT_CAPACITY",
    "KILL_GRACE",
    "RUNNING",
    "SIGNAL",
    "STARTING",
    "STOPPING",
    "STOP_TIMEOUT",
    "Alarm",
    "Cancellable",
    "CrossThreadCall",
    "Handler",
    "LoopInbox",
    "Message",
    "Node",
    "Output",
    "Overflow",
    "Process",
    "Wait",
    "actor_class",
    "current",
    "deliver",
    "exits_held",
    "handler_name",
    "log",
    "metered",
    "mute_this_thread",
    "process_of",
    "real_work",
    "refuse_cycle",
    "refuse_held_cycle",
    "report_crash",
    "rest_after",
    "send_blocking",
    "send_signal",
    "signal_handler",
    "state_of",
    "timer_handler",
    "virtual_clock",
    "virtual_clocks",
    "watcher_of",
]


def actor_class(cls: Any) -> Any:
    """The Actor class that stands for a pykka class. Anything else is returned as it is."""
    if "pykka" in sys.modules and isinstance(cls, type) and issubclass(cls, sys.modules["pykka"].ThreadingActor):
        from actors._pykka import threaded

        return threaded(cls)
    return cls


def process_of(ref: Ref[Any]) -> Process:
    return ref._process


def state_of(actor: Actor) -> dict[str, object]:
    return actor._state_()


def watcher_of(monitor: Monitor) -> Process:
    return monitor._owned.process


def timer_handler(timer: Timer) -> Handler:
    return timer._handler


def signal_handler(signal: Message) -> object:
    """The actor's own handler that a queued signal will run."""
    handler, args, _ = signal
    source = getattr(handler, "__self__", None)
    if isinstance(source, Monitor):
        return watcher_of(source).cls.handle_down
    if isinstance(source, Timer):
        return timer_handler(source)
    return args[1] if handler is run_continuation else handler
