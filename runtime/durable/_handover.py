"""Gives sessions to other replicas: all of them in a drain, and any that needs what only another's config has."""

from __future__ import annotations

from typing import Any

from runtime.durable._directory import Directory
from runtime.durable._session import Session

_RETRY = 0.02  # seconds between tries


async def keep_handing_over(directory: Directory[Any]) -> None:
    directory.environment.replicas.on_heartbeat.append(listener := lambda _: directory.handover_due.notify())
    try:
        while True:
            await directory.handover_due.wait_at_most(None if hand_over(directory) else _RETRY)
    finally:
        directory.environment.replicas.on_heartbeat.remove(listener)


def hand_over(directory: Directory[Any]) -> bool:
    """Give away each session that has no step under way. Returns whether none is left that could go."""
    replicas, drain = directory.environment.replicas, directory.environment.drain
    if replicas.successor() is None:
        return True
    at_work, is_done = drain.sessions(), True
    for name in list(directory.sessions if drain.begun else directory.lacking):
        if (session := directory.sessions.get(name)) is None:
            continue
        if name in at_work or session.fault or not session.store or not all(map(_is_settled, session.runs.values())):
            is_done = False  # it is busy, or on its way in or out
            continue
        needs = _needs_of(session) | directory.lacking.get(name, set())
        if not drain.begun and needs <= set(replicas.own.offers):
            del directory.lacking[name]
        elif successor := replicas.successor(needs):
            is_done = False
            session.evict(successor if session.runs else None)
    return is_done


def _is_settled(run: Any) -> bool:
    return bool(run.ready and not run.is_wrapping_up)


def _needs_of(session: Session) -> set[str]:
    return {need for run in session.runs.values() for need in run.needs()}
