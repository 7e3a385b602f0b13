"""Asking things of a running supervisor, by Ref or by `via`.

These set no deadline of their own: a child's `start_timeout` and `shutdown` bound the wait. A request that has
reached the supervisor goes through even if the caller is cancelled. Each raises ActorDied if the supervisor is gone.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeAlias, TypeVar, cast

from actors import Actor, Ref
from registry import Via
from supervisors._base import BaseSupervisor, ChildCounts, ChildInfo
from supervisors._spec import ChildSpec, not_a_spec

A = TypeVar("A", bound=Actor)
AnySupervisor: TypeAlias = Ref[BaseSupervisor] | Via[BaseSupervisor]


async def start_child(supervisor: AnySupervisor, spec: ChildSpec[A], *, free_index: bool = False) -> Ref[A]:
    """Add a child, and return once its `init` has finished. With `free_index`, its key gets the lowest free index.

    Raises StartFailed, or ChildError: already_started, already_present, max_children or ignored.
    """
    if not isinstance(spec, ChildSpec):
        raise not_a_spec(spec)
    return cast("Ref[A]", await supervisor.call(BaseSupervisor._start_child, spec, free_index, timeout=None))


async def terminate_child(supervisor: AnySupervisor, child: Hashable) -> None:
    """Shut down a child, named by Ref or id (by default its key), and leave it down. Raises ChildError: not_found."""
    await supervisor.call(BaseSupervisor._terminate_child, _hashable(child), timeout=None)


async def restart_child(supervisor: AnySupervisor, child: Hashable) -> Ref[Any]:
    """Start a stopped or dropped child. Raises StartFailed, or ChildError: not_found, running, restarting, ignored."""
    return cast("Ref[Any]", await supervisor.call(BaseSupervisor._restart_child, _hashable(child), timeout=None))


async def recycle_child(supervisor: AnySupervisor, child: Hashable) -> Ref[Any]:
    """Shut a child down and start it again, with the siblings that its strategy ties to it.

    It keeps its key meanwhile, skips any backoff, and counts against no budget. A start that fails is retried as
    after a crash. Raises StartFailed, or ChildError: not_found, restarting, ignored, or invalid if it is temporary.
    """
    return await supervisor.call(BaseSupervisor._recycle_child, _hashable(child), timeout=None)


async def delete_child(supervisor: AnySupervisor, child: Hashable) -> None:
    """Forget a stopped or dropped child. Raises ChildError: not_found, running or restarting."""
    await supervisor.call(BaseSupervisor._delete_child, _hashable(child), timeout=None)


async def which_children(supervisor: AnySupervisor) -> list[ChildInfo]:
    """The direct children, in the order that they were added."""
    return await supervisor.call(BaseSupervisor._which_children, timeout=None)


async def count_children(supervisor: AnySupervisor) -> ChildCounts:
    return await supervisor.call(BaseSupervisor._count_children, timeout=None)


def _hashable(child: Hashable) -> Hashable:
    hash(child)  # Fail here, in the caller, rather than crash the supervisor.
    return child
