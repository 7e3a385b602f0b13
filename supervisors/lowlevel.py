"""What the runtime is built on. Unlike `supervisors` itself, it may change between releases."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from actors import SHUTDOWN, Reason, Ref
from actors.lowlevel import process_of
from registry import Via
from supervisors._dynamic import DynamicSupervisor
from supervisors._spec import SUPERVISOR_DEFAULTS, ChildSpec
from supervisors._supervisor import Supervisor

__all__ = ["SUPERVISOR_DEFAULTS", "ChildHandle", "reorder_children", "restore_child"]


async def restore_child(supervisor: Via[Supervisor], spec: ChildSpec[Any]) -> None:
    """Add a child to a one_for_one supervisor without waiting for its start, whose failure is retried like a crash."""
    await supervisor.call(Supervisor._restore, spec, timeout=None)


async def reorder_children(supervisor: Via[Supervisor], ids: Sequence[Hashable]) -> None:
    """Have these children count as started in this order, before any others. None is stopped or started."""
    await supervisor.call(Supervisor._reorder, ids, timeout=None)


class ChildHandle:
    """Starts and stops one child of a dynamic supervisor by signal, so that neither waits or needs a mailbox slot.

    A start that fails is retried like a crash. The spec's last `on_exit` must call `exited`.
    """

    __slots__ = ("_supervisor",)

    def __init__(self) -> None:
        self._supervisor: Ref[DynamicSupervisor] | None = None

    @property
    def supervised(self) -> bool:
        """The child is up, starting, stopping, or about to be restarted."""
        return self._supervisor is not None and self._supervisor.alive

    def start(self, supervisor: Ref[DynamicSupervisor], spec: ChildSpec[Any]) -> None:
        self._supervisor = supervisor
        if supervisor.alive:
            process_of(supervisor).post(DynamicSupervisor._launch, spec, self)

    def stop(self, reason: Reason = SHUTDOWN) -> None:
        if self._supervisor is not None and self._supervisor.alive:
            process_of(self._supervisor).post(DynamicSupervisor._stop_launched, self, reason)

    def exited(self, supervisor: Ref[DynamicSupervisor]) -> bool:
        """Note that the child that was started under `supervisor` is gone. False if it has a successor already."""
        if supervisor is not self._supervisor:
            return False
        self._supervisor = None
        return True
