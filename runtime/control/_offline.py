"""What can be asked of a runtime that is not running: whatever its journal holds."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, cast

from registry import Key
from runtime.control import answers
from runtime.control import operations as ops
from runtime.control._rows import is_wanted, without_prompts
from runtime.control._runs import check_amounts, list_runs
from runtime.errors import UsageError
from runtime.journal import JournalReader, JournalSettings, read_journal
from runtime.sessions import AgentReport, Report, report_of, result_of


class OfflineOperations:
    """Answers `Dump`, `Runs` and `Show`. It takes no lock and writes nothing, but blocks while it reads."""

    def __init__(self, settings: JournalSettings, state_dir: Path) -> None:
        self._settings = settings
        self._state_dir = state_dir

    async def perform(self, operation: ops.Operation[ops.A]) -> ops.A:
        check_amounts(operation)
        with read_journal(self._settings, self._state_dir) as journal:
            return cast("ops.A", await _answer(operation, journal))

    def follow(self, events: ops.Events) -> AbstractAsyncContextManager[AsyncIterator[answers.Event]]:
        raise _needs_a_runtime(events)


async def _answer(operation: ops.Operation[Any], journal: JournalReader) -> object:
    match operation:
        case ops.Dump():
            return _dump(journal, operation)
        case ops.Runs():
            records = journal.runs(session=operation.session, unfinished=operation.unfinished, limit=operation.limit)
            listed = ((each, None if each.result else result_of(each, journal.entries(each.id))) for each in records)
            return await list_runs(operation, listed)
        case ops.Show(id):
            if (record := journal.run(id)) is None:
                raise UsageError("unknown_run", f"the journal has no run {id!r}; `runs` lists them")
            return report_of(record, journal.entries(id)).model_dump(mode="json")
    raise _needs_a_runtime(operation)


def _dump(journal: JournalReader, wanted: ops.Dump) -> answers.Tree:
    """Progress is measured against the journal's last entry, so the stuck are those that were when it died."""
    records = journal.runs(session=wanted.session, unfinished=True)
    reports = [report_of(record, journal.entries(record.id)) for record in reversed(records)]
    moments = [agent.progressed_at for report in reports for agent in report.agents]
    moments += [record.finished_at or record.accepted_at for record in journal.runs(limit=1)]
    last_heard = max(moments, default=time.time())
    actors = [row for row in _unfinished_agents(reports, wanted, last_heard) if is_wanted(row, wanted)]
    return {"actors": actors, "providers": [], "blocked": None, "offline": True, "at": last_heard}


def _unfinished_agents(reports: list[Report], wanted: ops.Dump, last_heard: float) -> Iterator[answers.Actor]:
    for report in reports:
        working = {agent.id: agent for agent in report.agents if agent.finished_at is None}
        awaited: dict[str | None, list[str]] = {}
        for agent in working.values():
            awaited.setdefault(agent.parent, []).append(agent.key)
        for agent in working.values():
            row = _row(agent, working.get(agent.parent or ""), awaited.get(agent.id, []), last_heard)
            row.update(run=report.id, stuck=row["idle"] >= wanted.stuck_after and not row["waits_for"])
            yield cast("answers.Actor", row if wanted.prompts else without_prompts(row))


def _row(agent: AgentReport, parent: AgentReport | None, waits_for: list[str], now: float) -> answers.Json:
    key = Key.parse(agent.key)
    return {
        "key": agent.key,
        "session": key.session,
        "role": key.role,
        "index": key.index,
        "parent": parent and parent.key,
        "type": "Agent",
        "status": "interrupted",
        "waiting_on": _waited_on(agent, waits_for),
        "idle": round(now - agent.progressed_at, 3),
        "mailbox": 0,
        "capacity": 0,
        "dropped": 0,
        "restarts": 0,
        "last_exit": agent.last_crash,
        "handler": None,
        "waits_for": waits_for,
        "task_id": agent.id,
        "parent_key": parent and parent.key,
        "depth": agent.depth,
        "tokens": agent.usage.tokens,
        "cost": agent.usage.cost,
        "tags": [f"{name}={value}" for name, value in agent.tags.items()],
        "todos": [todo.model_dump() for todo in agent.todos],
        "task": agent.task,
    }


def _waited_on(agent: AgentReport, waits_for: list[str]) -> str:
    tools = ", ".join(call.name for call in agent.open_calls)
    if agent.status == "waiting":
        return f"approval of {tools}"
    if waits_for:
        return f"{len(waits_for)} subagent{'s' * (len(waits_for) > 1)}"
    return f"tool {tools}" if tools else "the model"


def _needs_a_runtime(operation: ops.Operation[Any]) -> UsageError:
    return UsageError("offline", f"{operation.name} needs a running daemon; offline there are dump, runs and show")
