"""One child across its incarnations: starting it, stopping it, and holding its key in between.

Nothing here waits. A child's start and end arrive as callbacks, so a supervisor blocks only where order matters.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import Any, Literal, Protocol, Self, TypeAlias

from actors import SHUTDOWN, Reason, Ref, Refusal, StartFailed
from actors.lowlevel import STARTING, Alarm, Process, Wait, log, report_crash
from registry import Registry
from registry.lowlevel import label_of, node_of, table_of
from supervisors._restarts import RestartWindow
from supervisors._spec import ChildSpec

ChildErrorKind: TypeAlias = Literal[
    "already_started", "already_present", "max_children", "ignored", "not_found", "running", "restarting", "invalid"
]

# Where a child is between its starts and stops. Not an Enum, whose members are slow to reach on Python 3.11.
Phase: TypeAlias = Literal[
    "stopped",
    "starting",  # In `init`, because somebody asked.
    "restarting",  # In `init`, because the supervisor is restarting it.
    "running",
    "exited",  # Ended by itself; the supervisor has yet to decide.
    "stopping",
    "recycling",  # Stopping, to be restarted with its siblings.
    "pending",  # Down until its backoff is over, or its turn comes.
]


class ChildError(Refusal):
    """A supervisor refused a request. `kind` is OTP's word for why.

    With already_started, `ref` is the actor that is in the way, unless that is between two incarnations.
    """

    def __init__(self, kind: ChildErrorKind, message: str, ref: Ref[Any] | None = None) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.ref = ref if ref is not None and ref.alive else None

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), self.args  # A Ref means nothing in another process.

    def __str__(self) -> str:
        return str(self.args[1])


class Parent(Protocol):
    """What a child needs from whoever looks after it."""

    _registry: Registry
    _process: Process | None

    def _child_exited(self, child: Child) -> None:
        """It ended by itself. Sooner or later, call `retire` or `hold`."""

    def _child_stopped(self, child: Child) -> None:
        """It is down, and nothing is going to restart it."""

    def _forget(self, child: Child) -> None:
        """Drop its record."""


class _Forgotten:
    """The starter of a dead process whose record is gone."""

    restarts = 0
    last_exit: str | None = None

    def started(self, process: Process) -> None: ...
    def exited(self, process: Process) -> None: ...


class Child:
    """A supervisor's record of one child: its spec, its present process, and its restarts."""

    __slots__ = (
        "alarm", "caller", "delay", "id", "kept", "last_exit", "on_trial", "parent", "phase", "process", "restarts",
        "spec", "up_since", "window",
    )  # fmt: skip

    process: Process

    def __init__(self, parent: Parent, spec: ChildSpec[Any], known_as: Hashable = None) -> None:
        self.parent = parent
        self.spec = spec
        self.id = object() if known_as is None else known_as
        self.phase: Phase = "stopped"
        self.on_trial = False  # Added by start_child, and forgotten if that start fails.
        self.kept = False  # Dropped, and listed as such whenever it is down, until a start succeeds.
        self.restarts = 0
        self.last_exit: str | None = None
        self.caller: Wait | None = None  # Who waits for the start.
        self.alarm: Alarm | None = None  # The start timeout, the shutdown timeout or the backoff.
        self.window: RestartWindow | None = None
        self.delay = 0.0
        self.up_since: float | None = None

    @property
    def name(self) -> str:
        return str(self.spec.key or self.spec.id or self.spec.cls.__name__)

    @property
    def in_init(self) -> bool:
        return self.phase in ("starting", "restarting")

    @property
    def wants_restart(self) -> bool:
        if self.up_since is None:  # A failed restart is tried again, whatever its reason.
            return True
        restart = self.spec.restart
        return restart == "permanent" or (restart == "transient" and not self.process.exit_reason.clean)

    def start(self, phase: Phase = "starting") -> None:
        """Take the key and begin `init`. Raises ChildError if the key is taken, or StartFailed."""
        spec, table = self.spec, table_of(self.parent._registry)
        key, node = spec.key, node_of(self.parent._registry)
        holder = None if key is None else table.get(key)
        taken = holder is not None and not self._may_replace(holder)
        if holder is not None and taken and phase == "starting":
            raise ChildError("already_started", f"{key} is already registered", holder.ref)
        try:
            process = Process(node, spec.cls, self, key, self.parent._process, spec.capacity, spec.overflow)
        except Exception as error:  # Such as an abstract class.
            raise StartFailed(self.name, Reason.of(error)) from error
        if table.down:
            self._unlist()
            other = table.down[key][0].starter if key in table.down else None
            if isinstance(other, Child):  # A new child under its key takes the place of a dropped one.
                other.parent._forget(other)
        if phase == "restarting":
            self.restarts += 1
            node.restarts += hasattr(self, "process")
        self.process, self.phase, self.up_since = process, phase, None
        process.start(spec.args)
        if taken:
            process.kill(Reason.of(ChildError("already_started", f"{key} was taken by another actor")))
            return
        if key is not None:
            table.put(key, process)
        self.set_alarm(spec.start_timeout, self._start_timed_out)

    async def wait_started(self) -> Ref[Any]:
        """Raises StartFailed or ChildError."""
        wait = self.caller = Wait(self.process, "init")
        ref: Ref[Any] = await wait.outcome()
        return ref

    def _may_replace(self, holder: Process) -> bool:
        """A key kept for a restart goes to its owner or, as in OTP, to whoever that same restart starts first."""
        owner = holder.starter
        if not holder.reported or not isinstance(owner, Child):
            return False
        if owner is self:
            return True
        ancestor = self.parent._process
        while ancestor is not None and ancestor is not holder.parent:
            ancestor = ancestor.parent
        return ancestor is not None and owner.phase == "pending" and owner.alarm is None

    def stop(self, phase: Phase = "stopping", reason: Reason = SHUTDOWN) -> Process | None:
        """Begin to shut down. Returns the process to wait for, if there is one."""
        if self.kept:
            self.kept = False
            self._unlist()
            if self.phase == "stopped" and phase == "stopping":
                self.parent._child_stopped(self)
        if self.phase == "stopped":
            self.phase = "pending" if phase == "recycling" else "stopped"
            return None
        if self.phase in ("exited", "pending"):
            self._conclude(phase)
            return None
        process, shutdown = self.process, self.spec.shutdown
        already_asked, self.phase = self.phase in ("stopping", "recycling"), phase
        if shutdown == "brutal_kill":
            process.kill()
        elif not already_asked:
            _ask_to_shut_down(process, reason)
            table_of(self.parent._registry).nudge(process)
            if process.idle is not None and not process.alive:
                self.set_alarm(None)  # It ends at once.
            elif shutdown == 0 and process.alive:
                process.kill()
            elif shutdown != "infinity":  # Otherwise an `init` that is under way keeps its start timeout.
                self.set_alarm(shutdown, process.kill)
        return process

    def _conclude(self, phase: Phase) -> None:
        if phase == "stopping":
            self.retire("stopped")
        elif self.phase != "pending":
            self.hold("restarted")

    def hold(self, action: str, **fields: object) -> None:
        """Stay down for now, and keep the key."""
        if self.spec.key is None:
            self._list("restarting")
        self._tell(action, restarting=True, **fields)
        self.phase = "pending"

    def retire(self, action: str) -> None:
        """Stay down for good."""
        self._release()
        self._tell(action, restarting=False)
        self._stay_down()

    def keep(self) -> None:
        """Stay down, listed as dropped, until somebody asks for a start. That start has a new budget."""
        self.kept, self.window, self.delay = True, None, 0.0
        self.retire("dropped")

    def _stay_down(self) -> None:
        self.phase = "stopped"
        if self.kept and self.parent._process is not None and self.parent._process.alive:
            self._list("dropped")
        else:
            self.parent._child_stopped(self)

    def _list(self, status: str) -> None:
        table_of(self.parent._registry).down[label_of(self.process)] = (self.process, status)

    def _unlist(self) -> None:
        down = table_of(self.parent._registry).down
        if down and self.last_exit is not None:
            label = label_of(self.process)
            if label in down and down[label][0] is self.process:
                del down[label]

    def forget(self) -> None:
        """Free the spec and its arguments now, however long somebody keeps a Ref."""
        if self.kept:
            self._unlist()
        if self.last_exit is not None:
            self.process.starter = _Forgotten()

    def set_alarm(self, seconds: float | None, action: Callable[[], object] | None = None) -> None:
        if self.alarm is not None:
            self.alarm.cancel()
        self.alarm = None if seconds is None or action is None else Alarm(self.process.node, seconds, action)

    def _start_timed_out(self) -> None:
        if self.process.state == STARTING:
            late = TimeoutError(f"init took over {self.spec.start_timeout:g} s (its start_timeout)")
            self.process.kill(Reason.of(late))

    def _release(self) -> None:
        self.set_alarm(None)
        if self.spec.key is not None:
            table_of(self.parent._registry).release(self.spec.key, self.process)
        elif self.phase == "pending":
            self._unlist()

    def _tell(self, action: str, *, restarting: bool, **fields: object) -> None:
        process = self.process
        reason = SHUTDOWN if self.phase == "pending" else process.exit_reason
        if self._worth_reporting(reason, action):
            report_crash(process, action, **fields)
        if self.spec.on_exit is not None:
            try:
                self.spec.on_exit(reason, restarting)
            except Exception as error:
                log(logging.ERROR, "supervisor.on_exit_failed", key=self.name, exc_info=error)

    def _worth_reporting(self, reason: Reason, action: str) -> bool:
        if reason.clean:
            return reason.exception is not None or action in ("dropped", "escalated")
        parent = self.process.parent
        if parent is not None and parent.reason is reason and not parent.alive:
            return False  # It only went down with its parent, which has its own report.
        return self.phase == "exited" or self.spec.shutdown != "brutal_kill"

    # Called by the process

    def started(self, process: Process) -> None:
        self.up_since, self.kept = process.node.loop.time(), False
        if self.in_init:
            self.phase = "running"
            if self.alarm is not None:
                self.set_alarm(None)
        if self.restarts and self.spec.key is not None:
            table_of(self.parent._registry).announce(self.spec.key)
        caller, self.caller = self.caller, None
        if caller is not None:
            caller.resolve(process.ref)

    def exited(self, process: Process) -> None:
        self.set_alarm(None)
        self.last_exit = str(process.exit_reason)
        caller, self.caller = self.caller, None
        if self.phase == "starting":
            self._release()
            if (caller is None or caller.finished) and self._worth_reporting(process.exit_reason, "left stopped"):
                report_crash(process, "left stopped")  # Whoever asked has gone, and will not hear of it.
            self._stay_down()
        elif self.phase in ("stopping", "recycling"):
            self._conclude(self.phase)
        elif process.ignored:
            self.retire("left stopped")
        else:
            self.phase = "exited"
            if not self.wants_restart:
                self._release()
            self.parent._child_exited(self)
        if caller is not None and process.ignored:
            caller.fail(ChildError("ignored", f"{self.name} declined to start"))
        elif caller is not None:
            caller.fail(StartFailed(self.name, process.exit_reason))


def _ask_to_shut_down(process: Process, reason: Reason) -> None:
    """What an exit signal from its parent does, also for a root, which has none."""
    if process.alive and process.actor.trap_exit:
        process.request_stop(reason)
    else:
        process.kill(reason)
