"""`dump`, `why` and `dead-letters`: a look inside a runtime."""

from __future__ import annotations

import asyncio
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, cast

from runtime.control import CommandClient, Operations, answers
from runtime.control import operations as ops
from runtime.control.remedies import command_on_run

from ._arguments import split_key
from ._events import event_line
from ._exit import CommandError, Status, ignoring, kind_of
from ._layout import Json, count, duration, facts, moment, money, status, table, todo_lines, tree
from ._paths import Paths
from ._terminal import is_interactive, note, one_line, out, out_json, results, styled
from ._waiting import unread_flag, waiting_lines

_WATCH_EVERY = 1.0
_AT_REST = ("idle", "dropped", "sleeping", "receiving")
_NO_TOP = {"cpu": "no actor ran in that second", "mailbox": "every mailbox is empty", "restarts": "no restarts"}
_INSTALLED = re.compile(r"/.*/(?:site|dist)-packages/")


async def dump(paths: Paths, json: bool, watch: bool, offline: bool, stuck_after: float | None, **filters: Any) -> None:
    wanted = ops.Dump(stuck_after=ops.STUCK_AFTER if stuck_after is None else stuck_after, **filters)
    while True:
        source = paths.offline() if offline else paths.daemon()
        try:
            return await _dump(source, wanted, json=json, watch=watch)
        except Exception as error:
            if kind_of(error) == "no_daemon":
                remedy = "`dump --offline` reads what one left unfinished"
                raise CommandError(Status.NO_DAEMON, f"{error}; {remedy}") from None
            if not (kind_of(error) == "daemon_gone" and isinstance(source, CommandClient) and source.pid):
                raise
        await asyncio.sleep(_WATCH_EVERY)  # then another replica in the folder may answer


async def _dump(source: AbstractAsyncContextManager[Operations], wanted: ops.Dump, *, json: bool, watch: bool) -> None:
    async with source as runtime:
        for pid, reason in runtime.not_ready.items() if isinstance(runtime, CommandClient) else ():
            note(f"the replica with pid {pid} is not ready: {reason}. `dump --pid {pid}` asks that one")
        if watch and not json and is_interactive(results()):
            await _watch_in_place(runtime, wanted)
        while True:
            answer = await runtime.perform(wanted)
            out_json(answer) if json else out(*dump_lines(answer, wanted), *([""] if watch else []))
            if not watch:
                return
            await asyncio.sleep(_WATCH_EVERY)


async def _watch_in_place(runtime: Operations, wanted: ops.Dump) -> None:
    from ._screen import redrawn

    with redrawn(results()) as draw:
        while True:
            draw(list(dump_lines(await runtime.perform(wanted), wanted)))
            await asyncio.sleep(_WATCH_EVERY)


async def why(paths: Paths, key: str, prompts: bool, json: bool) -> None:
    async with paths.daemon() as daemon:
        answer = await daemon.perform(ops.Why(key if split_key(key) else await _slowest_in(daemon, key), prompts))
    out_json(answer) if json else out(*why_lines(answer))


async def _slowest_in(runtime: Operations, run: str) -> str:
    """The key of the actor that holds a run up the most."""
    if agents := (await runtime.perform(ops.Dump(run=run)))["actors"]:
        return max(
            agents, key=lambda agent: (not agent.get("waits_for"), "needs" in agent, agent["stuck"], agent["idle"])
        )["key"]
    why = f"{run!r} is neither a key (session/role/index) nor a run's id; `dump` and `runs` list them"
    with ignoring("unknown_run"):
        report = await runtime.perform(ops.Show(run))
        why = f"run {run} has no agent at work ({report['status']}); `show` tells how it stands"
    raise CommandError(Status.USAGE, why)


async def dead_letters(paths: Paths, json: bool) -> None:
    async with paths.daemon() as daemon:
        answer = await daemon.perform(ops.DeadLetters())
    if json:
        out_json(answer)
    elif letters := answer["dead_letters"]:
        rows = ([moment(each["at"]), *map(one_line, (each["to"], each["handler"], each["reason"]))] for each in letters)
        out(*table(("TIME", "TO", "MESSAGE", "REASON"), rows))
    else:
        out("no dead letters")


def dump_lines(answer: answers.Tree, wanted: ops.Dump) -> Iterator[str]:
    if answer["offline"]:
        which = "the unfinished agents" if answer.get("replicas") else "the agents that a daemon would resume"
        yield styled(f"From the journal, as of {moment(answer['at'])}: {which}.", dim=True)
    if "replicas" in answer and (wanted.session or wanted.run):
        yield from (styled(one_line(_whereabouts(answer, wanted)), dim=True), "")
    if answer["blocked"]:
        yield from (*_blockage_lines(answer["blocked"]), "")
    if silent := answer.get("unanswered"):
        yield from (styled(f"No answer from {', '.join(silent)}: the actors there are not listed.", "red"), "")
    if wanted.top:
        yield from _top_lines(answer["actors"], wanted.top)
        return
    if not answer["actors"]:
        yield "nothing is stuck" if wanted.stuck else "no agents" if answer["offline"] else "no actors"
    yield from tree(answer["actors"], lambda actor: actor["key"], _parent_of, actor_lines)
    if wanted.stuck and (needing := answer.get("needing_person")):
        news = f"Not stuck, but waiting for a person: {count(needing, 'agent')}. `dump` without --stuck lists them."
        yield from ("", styled(news, "yellow"))
    if answer["offline"] and (parked := answer.get("parked_runs")) and not wanted.stuck:
        yield from (
            "",
            styled(f"{count(parked, 'run')} parked; of those that need no person, only some are listed.", dim=True),
        )
    elif (parked := answer.get("parked_runs")) and (listed := sum("parked" in row for row in answer["actors"])):
        news = f"Parked runs only wait, and have left memory: {parked:,} in all, with {count(listed, 'agent')} listed."
        yield from ("", styled(news, dim=True))
    if answer["providers"]:
        header = ("PROVIDER", "BREAKER", "IN FLIGHT", "QUEUED", "LIMITS", "")
        yield from ("", *table(header, map(_provider_row, answer["providers"])))
    if "replicas" in answer:
        yield from ("", *_replica_lines(answer, is_whole=not (wanted.session or wanted.run)))


def _whereabouts(answer: answers.Tree, wanted: ops.Dump) -> str:
    what = f"session {wanted.session}" if wanted.session else f"the session of run {wanted.run}"
    if "owner" not in answer:
        return f"The journal cannot be asked just now which replica has {what}. These are this replica's actors."
    if (owner := answer["owner"]) is None:
        return f"No replica has {what} open."
    return f"{'This replica' if owner == answer.get('replica') else f'Replica {owner}'} has {what}."


def _replica_lines(answer: answers.Tree, *, is_whole: bool) -> Iterator[str]:
    """A cluster's workers go under their head."""
    replicas = sorted(answer["replicas"], key=lambda x: (x["head"] or x["name"], _is_worker(x), x["name"]))
    rows = (
        [
            "  " * _is_worker(each) + one_line(each["name"]),
            one_line(each["host"]),
            str(each["pid"]),
            moment(each["started_at"]),
            f"{each['sessions']:,}",
            facts(
                each["name"] == answer.get("replica") and styled("this one", bold=True),
                each["head"] and ("worker" if _is_worker(each) else "head"),
                each["draining"] and styled("draining", "yellow"),
                each["full"] and styled("full", "yellow"),
            ),
        ]
        for each in replicas
    )
    yield from table(("REPLICA", "HOST", "PID", "STARTED", "SESSIONS", ""), rows)
    if "replica" in answer and any(answer["replica"] not in (x["name"], x["head"]) for x in replicas):
        news = f"The others are as they were {duration(answer['replicas_age'])} ago."
        more = " For other replicas' actors, use --session, --run or --pid." if is_whole else ""
        yield styled(news + more, dim=True)
    elif answer["offline"]:
        yield styled("One that has died is listed until its lease ends.", dim=True)


def _is_worker(replica: answers.Replica) -> bool:
    return replica["head"] not in (None, replica["name"])


def _parent_of(actor: answers.Actor) -> str | None:
    """A parked agent has no supervisor, so it goes under the agent that waits for it."""
    return actor.get("parent_key") if actor.get("parked") else actor["parent"]


def _top_lines(actors: Sequence[answers.Actor], by: str) -> Iterator[str]:
    if not actors:
        yield _NO_TOP[by]
        return
    rows = (
        [
            *((f"{actor['cpu']:.1%}", f"{actor['held']:.1%}") if by == "cpu" else ()),
            f"{actor['mailbox']:,}/{actor['capacity']:,}",
            f"{actor['restarts']:,}",
            one_line(actor["key"]),
            facts(_kind(actor), status(actor["status"]), one_line(_doing(actor), 100)),
        ]
        for actor in actors
    )
    yield from table((*(("CPU", "LOOP") if by == "cpu" else ()), "MAILBOX", "RESTARTS", "KEY", ""), rows)


def why_lines(answer: answers.Explanation) -> Iterator[str]:
    yield from (styled(answer["cause"], bold=True), "")
    links = list(enumerate(answer["chain"]))
    yield from tree(links, lambda link: link[0], lambda link: link[0] - 1, lambda link: actor_lines(link[1]))
    for waiting in answer.get("waiting_for", ()):
        yield from ("", *waiting_lines(answer["chain"][-1]["run"], waiting))
    if answer["blocked"]:
        yield from ("", *_blockage_lines(answer["blocked"]))
    if answer["stack"]:
        yield from ("", "Waiting at (innermost last):", *_stack_lines(answer["stack"]))
    if answer["events"]:
        yield from ("", "Latest events:", *(f"  {event_line(event)}" for event in answer["events"]))


def actor_lines(actor: answers.Actor) -> list[str]:
    is_dropped = actor["status"] == "dropped"
    has_work = actor["status"] not in _AT_REST and not _function(actor)  # a task reports no progress
    head = facts(
        styled(actor["key"], bold="run" in actor),
        _kind(actor),
        status(actor["status"]),
        actor.get("parked") and styled("parked", dim=True),
        actor["stuck"] and not is_dropped and styled("STUCK", "red", bold=True),
        one_line(_doing(actor)),
        has_work and styled(f"progress {duration(actor['idle'])} ago", dim=True),
        actor["mailbox"] and f"mailbox {actor['mailbox']:,}/{actor['capacity']:,}",
        actor["dropped"] and styled(f"{count(actor['dropped'], 'message')} dropped", "yellow"),
        actor["restarts"] and styled(count(actor["restarts"], "restart"), "yellow"),
        actor["last_exit"] and styled(f"last exit: {one_line(actor['last_exit'], 200)}", "yellow"),
        "pid" in actor and one_line(f"pid {actor['pid']}"),
        "layer" in actor and f"layer {actor['layer']}",
        actor.get("tokens") and count(actor["tokens"], "token"),
        money(actor.get("cost", 0)),
        "run" in actor and styled(f"run {actor['run']}", dim=True),
        (place := actor.get("replica") or actor.get("worker")) and styled(one_line(f"on {place}"), dim=True),
    )
    return [head, *_details(actor)]


def _kind(actor: answers.Actor) -> str:
    return "" if "run" in actor else styled(_function(actor) or actor["type"], dim=True)


def _function(actor: answers.Actor) -> str | None:
    return actor.get("function") if actor["type"] == "Task" else None


def _doing(actor: answers.Actor) -> str:
    if actor["status"] == "dropped":
        return ""
    if actor["status"] == "sleeping" and "task_id" in actor:
        return f"until {actor['waiting_on']}"
    return actor["waiting_on"] or (f"in {actor['handler']}" if actor["handler"] else "")


def _details(actor: answers.Actor) -> Iterator[str]:
    if actor["status"] == "dropped":
        yield styled(f"It ran out of restarts. To start it again: beamtree restart {shlex.quote(actor['key'])}", "red")
    if actor.get("needs") not in (None, "approval"):
        yield styled(f"It needs a person: {command_on_run('show', actor['run'])}", "yellow")
    if unread := actor.get("unread"):
        yield unread_flag(actor["run"], unread)
    if held := actor.get("suppression"):
        yield styled(_suppression(held), "magenta")
    for held in cast("Json", actor).get("suppressions", ()):
        yield styled(f"{held['target']} is {_suppression(held)}", "magenta")
    if actor["role"].startswith("_schedule.") and (firing := cast("Json", actor)).get("next_at"):
        running, queued = ", ".join(firing["running"]), firing["queued"]
        state = facts(
            f"next {moment(firing['next_at'])}", running and f"running {running}", queued and f"{queued} queued"
        )
        yield styled(one_line(state), dim=True)
    if "task" in actor:
        yield styled(f"task: {one_line(actor['task'], 200)}", dim=True)
    if (todos := actor.get("todos")) and "content" in todos[0]:
        yield from todo_lines(todos)
    elif todos:
        yield styled(f"TODOs: {sum(todo['status'] == 'completed' for todo in todos)} of {len(todos)} done", dim=True)


def _suppression(held: Json) -> str:
    return f"suppressed by {held['suppressor_id']}, {count(held['turns_remaining'], 'turn')} left: {held['reason']}"


def _provider_row(provider: Json) -> list[str]:
    units = {"concurrency": "at once", "requests_per_minute": "requests/min", "tokens_per_minute": "tokens/min"}
    limits = ", ".join(f"{_amount(provider[name])} {unit}" for name, unit in units.items() if provider.get(name))
    news = facts(
        provider.get("shared_among", 1) > 1 and styled(f"shared by {provider['shared_among']} replicas", dim=True),
        provider.get("paused_for") and styled(f"paused for {duration(provider['paused_for'])}", "yellow"),
        provider.get("keys_held") and styled(f"{count(provider['keys_held'], 'account key')} held", "yellow"),
        provider.get("current_error") and styled(_current_error(provider), dim=True),
    )
    counts = (f"{provider[name]:,}" for name in ("in_flight", "queued"))
    return [one_line(provider["name"]), status(provider["breaker"]), *counts, limits, news]


def _amount(limit: float) -> str:
    return f"{limit:,.0f}" if limit >= 10 else f"{limit:.2g}"


def _current_error(provider: Json) -> str:
    when = "" if (age := provider.get("current_error_age")) is None else f", {duration(age)} ago"
    return f"last error{when}: {one_line(provider['current_error'], 2000)}"


def _blockage_lines(blocked: answers.Blockage) -> Iterator[str]:
    who = blocked["actor"] or "code that is no actor's"
    where = f"{blocked['file']}:{blocked['line']} in {blocked['function']}"
    yield styled(f"The event loop is blocked, for {duration(blocked['seconds'])} now, by {who} at {where}", "red")
    yield from _stack_lines(blocked["stack"][-5:])


def _stack_lines(stack: Sequence[str]) -> Iterator[str]:
    return (styled(f"  {_INSTALLED.sub('', frame)}", dim=True) for frame in stack)
