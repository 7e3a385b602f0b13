"""A run's first and last events. They are the same whether they are published live or read back from the journal."""

from __future__ import annotations

from runtime._result import Result
from runtime.events import Event
from runtime.sessions._request import TEAM


def run_accepted(id: str, session: str, target: str, at: float) -> Event:
    """`target` is as in `RunRequest`."""
    data = {"team": target.removeprefix(TEAM) or "inline"} if target.startswith(TEAM) else {"role": target}
    return Event("run_accepted", session, id, data=data, at=at)


def run_finished(result: Result, accepted_at: float | None, at: float) -> Event:
    data = result.model_dump(include={"status", "error", "usage", "output", "joined"})
    data["seconds"] = None if accepted_at is None else max(at - accepted_at, 0.0)
    return Event("run_finished", result.session, result.id, data=data, at=at)
