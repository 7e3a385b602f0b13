"""What can be asked of a runtime that is not running: whatever its journal holds."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, cast

from registry import Key
from runtime._keys import system_key
from runtime.agents import FILE_PREFIX, History, SessionFiles, fold_run, notes_in, notes_prefix
from runtime.calls import read_spending
from runtime.control import answers
from runtime.control import operations as ops
from runtime.control._actions import note_list, spending_list
from runtime.control._arguments import check_amounts
from runtime.control._events import since
from runtime.control._rows import (
    MOST_PARKED,
    agent_row,
    is_meant_to_wait,
    is_wanted,
    needing_person,
    parked_to_list,
    replica_row,
)
from runtime.control._runs import list_runs, search_for
from runtime.control._top import top_of
from runtime.durable import MAILBOX
from runtime.errors import UsageError
from runtime.journal import JournalReader, JournalSettings, RunRecord, read_consistently
from runtime.replicas import Replica
from runtime.sessions import ACTOR_RUN, QUEUE, AgentReport, Report, Result, read_transcript, report_of, result_of


class OfflineOperations:
    """The operations that a journal alone can answer. It only reads, but blocks.

    `mailboxes` has the capacity of each role that sets one, since the journal has that only for parked agents.
    """

    def __init__(self, settings: JournalSettings, state_dir: Path, mailboxes: Mapping[str, int] | None = None) -> None:
        self._mailboxes = mailboxes or {}
        self._settings = settings
        self._state_dir = state_dir

    async def perform(self, operation: ops.Operation[ops.A]) -> ops.A:
        check_amounts(operation)
        answer = partial(_answer, operation, mailboxes=self._mailboxes)
        return cast("ops.A", await read_consistently(self._settings, self._state_dir, answer))

    def follow(self, events: ops.Events) -> AbstractAsyncContextManager[AsyncIterator[answers.Event]]:
        raise _needs_a_runtime(events.name)

    def trace(self, trace: ops.Trace) -> AbstractAsyncContextManager[AsyncIterator[answers.Handled]]:
        raise _needs_a_runtime("trace")


async def _answer(operation: ops.Operation[Any], journal: JournalReader, mailboxes: Mapping[str, int]) -> object:
    match operation:
        case ops.Dump(top="cpu" | "restarts"):
            raise _needs_a_runtime(f"top {operation.top}")
        case ops.Dump():
            return await _dump(journal, operation, mailboxes)
        case ops.Runs():
            read_result = partial(_result_so_far, journal)
            return await list_runs(operation, *await search_for(operation, journal, time.time(), read_result))
        case ops.Show(id):
            if (record := await journal.run(id)) is None:
                raise UsageError("unknown_run", f"the journal has no run {id!r}; `runs` lists them")
            parts = await journal.entries(id), await journal.values(record.session, QUEUE), await journal.derived(id)
            return report_of(record, *parts).model_dump(mode="json")
        case ops.Events(after=int()):
            return await since(operation, journal)
        case ops.Steps() | ops.Export():
            from runtime.control._steps import StepReaders

            return await StepReaders(journal).answer(operation)
        case ops.Files(session):
            return {"files": SessionFiles(await journal.values(session, FILE_PREFIX)).texts()}
        case ops.Transcript(session, limit):
            return (await read_transcript(journal, session, limit)).model_dump(mode="json")
        case ops.Memory(role, session):
            return note_list(notes_in(await journal.values(session or "", notes_prefix(role))))
        case ops.Spending(account, days, until):
            return spending_list(await read_spending(journal.values, account, days, until, time.time()))
    raise _needs_a_runtime(operation.name)


async def _result_so_far(journal: JournalReader, record: RunRecord) -> Result:
    return result_of(record, await journal.entries(record.id))


async def _dump(journal: JournalReader, wanted: ops.Dump, mailboxes: Mapping[str, int]) -> answers.Tree:
    """Progress is measured against the journal's last entry, so the stuck are those that were when it died."""
    find = partial(journal.parked, session=wanted.session, role=wanted.role, run=wanted.run)
    asking = await find(asking=sys.maxsize)
    waiters = [*asking, *parked_to_list(asking, await find(limit=MOST_PARKED), wanted)]
    parked = filter(None, [await journal.run(id) for id in {each.run for each in waiters}])
    unparked = await journal.runs(session=wanted.session, unfinished=True, unparked=True)
    records = {each.id: each for each in (*reversed(unparked), *parked)}
    reports, histories, actors_facts = [], {}, {}
    for record in sorted(records.values(), key=lambda each: each.accepted_at):
        entries = await journal.entries(record.id)
        reports.append(report := report_of(record, entries, await journal.values(record.session, QUEUE)))
        for history in fold_run(entries)[1] if report.agents else ():  # one that is unreadable has no agents
            histories[record.id, history.started.assignment.id] = history
        if record.id.startswith(ACTOR_RUN) and report.agents:
            from runtime.durable_actors import facts_of

            actors_facts[record.id.removeprefix(ACTOR_RUN)] = facts_of(report.notes)
    moments = [agent.progressed_at for report in reports for agent in report.agents]
    moments += [record.finished_at or record.accepted_at for record in await journal.runs(limit=1)]
    last_heard = max(moments, default=time.time())
    capacities = {each.key: json.loads(each.data)["capacity"] for each in waiters}
    rows = []
    for row in _unfinished_agents(reports, last_heard):
        history = histories[row["run"], row["task_id"]]
        if row["key"] in actors_facts and not row["waits_for"]:
            row["waiting_on"] = "its handler"
        row |= {**_wait_facts(history), "mailbox": len(history.unread), **actors_facts.get(row["key"], {})}
        row["restarts"] = history.restarts
        may_wait = row["waits_for"] or row["status"] == "idle" or is_meant_to_wait(row["status"], row["waiting_on"])
        row["stuck"] = row["idle"] >= wanted.stuck_after and not may_wait
        row["capacity"] = capacities.get(row["key"]) or max(mailboxes.get(row["role"], MAILBOX), row["mailbox"])
        if is_wanted(shown := agent_row(row, wanted), replace(wanted, stuck=False)):
            rows.append(shown)
    keys = {each.run: each.key for each in waiters}
    queued = (_queued_row(each, keys.get(each.id), last_heard) for each in reports if each.behind)
    rows += [row for row in queued if is_wanted(row, replace(wanted, stuck=False))]
    owners = journal.owners()
    for each in rows:
        if owner := owners.get(each["session"]):
            each["replica"] = owner
            each["status"] = "running" if each["status"] == "interrupted" else each["status"]
    actors = [row for row in rows if row["stuck"] or not wanted.stuck]
    tree: answers.Tree = {
        "actors": top_of(actors, wanted.top) if wanted.top else actors,
        "providers": [],
        "blocked": None,
        "offline": True,
        "at": last_heard,
        "parked_runs": journal.count_parked(),
        "needing_person": needing_person(rows),
    }
    if replicas := journal.replicas():
        tree["replicas"] = [replica_row(Replica.model_validate_json(each.facts), each.sessions) for each in replicas]
        run = await journal.run(wanted.run) if wanted.run else None
        if session := wanted.session or (run and run.session):
            tree["owner"] = owners.get(session)
    return tree


def _unfinished_agents(reports: list[Report], last_heard: float) -> Iterator[answers.Json]:
    for report in reports:
        working = {agent.id: agent for agent in report.agents if agent.finished_at is None}
        awaited: dict[str | None, list[str]] = {}
        for agent in working.values():
            awaited.setdefault(agent.parent, []).append(agent.key)
        for agent in working.values():
            row = _row(agent, working.get(agent.parent or ""), awaited.get(agent.id, []), last_heard)
            flag = {"unread": len(report.unread)} if report.unread and agent.status == "waiting" else {}
            yield {**row, "run": report.id, **flag}


def _queued_row(report: Report, parked_key: str | None, now: float) -> answers.Actor:
    """Its coordinator's, whose index the journal has only if it was parked."""
    key = Key.parse(parked_key) if parked_key else system_key("run", report.session)
    return {
        "key": str(key),
        "session": key.session,
        "role": key.role,
        "index": key.index,
        "parent": None,
        "type": "RunCoordinator",
        "status": "in_queue",
        "waiting_on": f"run {report.behind}",
        "idle": round(now - report.accepted_at, 3),
        "stuck": False,
        "mailbox": 0,
        "capacity": MAILBOX,
        "dropped": 0,
        "restarts": 0,
        "last_exit": None,
        "handler": None,
        "run": report.id,
        "behind": str(report.behind),
    }


def _wait_facts(history: History) -> answers.Json:
    """Its approval, or what its durable code was in. A wait that a restart would not change has its live status."""
    needs, steps = history.waiting_for(), history.steps.open_records() if history.steps else []
    if undecided := next((each for each in needs if each.kind != "question"), None):
        return {"status": undecided.kind, "waiting_on": f"an operator: {undecided.message:.500}", "waits_for": []}
    if effect := next((each for each in steps if each.type == "effect"), None):
        return {"waiting_on": f"step {effect.call.partition('(')[0]}", "waits_for": []}
    if calls := history.calls_to_approve():
        return {"waiting_on": f"approval of {', '.join(call.name for call in calls)}"}
    if needs:
        return {"status": "waiting", "waiting_on": f"an answer to {needs[0].prompt!r:.200}", "waits_for": []}
    if any(each.type == "resumable" for each in steps):
        return {}
    if receive := next((each for each in steps if each.type == "receive"), None):
        topic = "" if receive.topic is None else f" on topic {receive.topic!r}"
        return {"status": "receiving", "waiting_on": f"a message{topic}"}
    if steps:
        until = datetime.fromtimestamp(min(1e11, *(each.until or 1e11 for each in steps)), UTC)
        return {"status": "sleeping", "waiting_on": f"{until:%Y-%m-%d %H:%M:%S} UTC"}
    return (
        {"waiting_on": "its code"} if history.steps and not any(history.open_calls()) and not history.last_reply else {}
    )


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
        "dropped": 0,
        "restarts": 0,
        "last_exit": agent.last_crash,
        "handler": None,
        "waits_for": waits_for,
        "waits_for_person": agent.status == "waiting",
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
    if waits_for:
        return f"{len(waits_for)} subagent{'s' * (len(waits_for) > 1)}"
    return f"tool {tools}" if tools else "the model"


def _needs_a_runtime(what: str) -> UsageError:
    offline = "dump, runs, show, export, transcript, spending, files and memory"
    return UsageError("offline", f"{what} needs a running daemon; offline there are {offline}")
