"""Starting a retry or a fork."""

from __future__ import annotations

import base64
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.agents import Limits, ProgramAsked, Started, Warned, check_name, check_size, find_role, is_code, message_of
from runtime.coordination import Team
from runtime.durable import Entry, Origin, Received
from runtime.errors import UsageError
from runtime.journal import ACTOR_RUN, Derive, Put, RunRecord
from runtime.reruns._copy import copy_of
from runtime.reruns._fork import cut_before, effects, find_step
from runtime.reruns._fork_session import session_at_cut
from runtime.reruns._original import AgentRecord, Original, PlacedEntry
from runtime.reruns._retry import unfinished
from runtime.reruns._retry_code import repeated_steps
from runtime.sessions import Ending, Result, RoleChange, RunRequest, Sessions, request_of, result_of

GivenLimits = Limits | Mapping[str, Any] | None

_PROMPT_CHARS = 1_000_000
_MOST_NAMED = 10
_MOST_RELATIVES = 100


async def retry(
    sessions: Sessions, id: str, *, model: str | None, timeout: float | str | None, limits: GivenLimits
) -> tuple[Result, Ending]:
    """Start a run's retry. Its id follows from the original's, so the journal accepts only one. Raises UsageError."""
    record = await _finished(sessions, id)
    new_id = _retry_id(record)
    if known := await _rejoin(sessions, new_id, id, None):
        return known
    original = await _read(sessions, record)
    if not (changes := unfinished(original)) and record.status == "completed":
        why = "no agent failed, or what followed the failure has had effects; to do a part of it again, use `fork`"
        raise UsageError("nothing_to_retry", f"run {id} completed, and {why}")
    before = _origin_of(original)
    retried = before.retried or id
    guarded = tuple(sorted({*before.guarded, *await _effects_of_forks(sessions, retried)}))
    origin = before.model_copy(
        update={"kind": "retry", "run": id, "step": None, "retried": retried, "guarded": guarded}
    )
    on_busy = {None: "parallel", "reject": "reject"}.get(original.request.on_busy, "queue")
    given = {"model": model, "timeout": timeout, "on_busy": on_busy, "origin": origin}
    request = _request(original, limits, id=new_id, session=record.session, **given)
    warned = {each.id: list(repeated_steps(each, changes)) for each in original.agents.values()}
    entries = copy_of(original, changes, new_id, record.session, _now(sessions), warned)
    accepted, ending = await sessions.submit(request, along=[Derive(new_id, "retry", id), *entries])
    warnings = dict.fromkeys((*accepted.warnings, *(x.text for each in warned.values() for x in each)))
    return accepted.model_copy(update={"warnings": tuple(warnings)}), ending


async def fork(
    sessions: Sessions,
    id: str,
    step: str,
    *,
    prompt: str | None,
    model: str | None,
    message: str | None,
    new_id: str | None,
    timeout: float | str | None,
    limits: GivenLimits,
) -> tuple[Result, Ending]:
    """Start a fork of a run at a step. Raises UsageError."""
    for what, text in (("step", step), ("prompt", prompt), ("model", model), ("message", message)):
        if not isinstance(text, str) and (text is not None or what == "step"):
            raise UsageError("bad_request", f"a fork's {what} is text, not {text!r:.40}")
    record = await _finished(sessions, id)
    check_name("id", new_id := _name("r", secrets.token_hex()) if new_id is None else new_id)
    if known := await _rejoin(sessions, new_id, id, step):
        return known
    original = await _read(sessions, record)
    agent, first = find_step(original, step)
    if message is not None and any(placed.seq < first.seq for placed, _ in agent.of(ProgramAsked)):
        why = f"{agent.assignment.role} is a program, which reads no message once it has begun; fork without one"
        raise UsageError("bad_request", f"{why}, or at {agent.entries[0].step_id}")
    role_changes = _role_changes(sessions, original, agent, prompt, model)
    changes = cut_before(original, agent, first)
    is_kept = {placed.seq for placed in original.entries if placed.seq not in changes}
    if model and agent.assignment.model and isinstance(started := agent.entries[0].entry, Started):
        assignment = agent.assignment.model_copy(update={"model": (model,)})  # a seat's model wins over its role's
        changes[agent.entries[0].seq] = started.model_copy(update={"assignment": assignment})

    session = _name("s", f"{new_id}\0{id}\0{record.accepted_at!r}")  # the same for a request that comes twice at once
    stored = await sessions.journal.values(record.session)
    start = session_at_cut(original, is_kept, stored, new_id, sessions.roles)
    added = [*_warnings(start.lost_files), *([] if message is None else [_message(sessions, message, first)])]
    before = _origin_of(original)
    guarded = tuple(sorted({*before.guarded, *await _effects_after(sessions, original, is_kept)}))
    origin = before.model_copy(update={"kind": "fork", "run": id, "step": step, "retried": None, "guarded": guarded})
    given = {"timeout": timeout, "on_busy": "parallel", "origin": origin, "role_changes": role_changes}
    request = _request(original, limits, id=new_id, session=session, **given)
    entries = copy_of(original, changes, new_id, session, _now(sessions), {agent.id: added})
    values = (Put(session, name, value) for name, value in start.values.items())
    return await sessions.submit(request, along=[Derive(new_id, "fork", id, step, start.blobs), *entries, *values])


async def _finished(sessions: Sessions, id: str) -> RunRecord:
    record = await sessions.directory.record(id)
    if id.startswith(ACTOR_RUN):
        raise UsageError("bad_request", f"{id} is a durable actor, which keeps no past; send it the message again")
    if record.finished_at is None:
        raise UsageError("not_finished", f"run {id} has not finished; wait for it, or cancel it first")
    if joined := result_of(record).joined:
        raise UsageError("bad_request", f"run {id} was a steer, which run {joined} answered; use that run")
    return record


async def _read(sessions: Sessions, record: RunRecord) -> Original:
    """Read the original. Should retention take it meanwhile, the commit that accepts the copy fails."""
    rows = await sessions.journal.entries(record.id)
    return Original(record, rows, _plain_bodies(sessions))


async def _rejoin(sessions: Sessions, id: str, original: str, step: str | None) -> tuple[Result, Ending] | None:
    """The run, if it has been asked for before."""
    if (record := await sessions.journal.run(id)) is None:
        return None
    request = request_of(record)
    if (origin := request.get("origin") or {}).get("run") != original or origin.get("step") != step:
        raise UsageError("id_taken", f"the id {id!r} belongs to another run; ids are shared by all, so choose another")
    return await sessions.submit(RunRequest.of(task="", id=id, account=request.get("account")))


def _origin_of(original: Original) -> Origin:
    """The original's own origin, or else one with which a lineage begins."""
    id, session = original.record.id, original.record.session
    return original.request.origin or Origin(kind="retry", run=id, first=id, first_session=session)


def _request(original: Original, limits: GivenLimits, **given: object) -> RunRequest:
    """The original's request, with what is given in the place of its own."""
    if isinstance(team := original.request.team, Team):
        team.to_json()  # refuses a function that only the original had in memory
    own = {name: getattr(original.request, name) for name in original.request.model_fields_set}
    lowered = RunRequest.of(task="", limits=limits).limits or {}
    given = {name: value for name, value in given.items() if value is not None}
    return RunRequest.of(**own | given | {"limits": {**(original.request.limits or {}), **lowered}})


def _role_changes(
    sessions: Sessions, original: Original, agent: AgentRecord, prompt: str | None, model: str | None
) -> dict[str, RoleChange] | None:
    changes, name = original.request.role_changes or {}, agent.assignment.role
    if prompt is None and model is None:
        return changes or None
    if is_code(find_role(sessions.roles, name)) and prompt is not None:
        raise UsageError("bad_request", f"{name} is code, and has no prompt; fork at a step of an agent that it asks")
    check_size("prompt", prompt or "", _PROMPT_CHARS)
    if model is not None:
        sessions.directory.environment.providers.check(model)
    given = {field: value for field, value in (("prompt", prompt), ("model", model)) if value is not None}
    return changes | {name: changes.get(name, RoleChange()).model_copy(update=given)}


def _message(sessions: Sessions, text: str, cut: PlacedEntry) -> Received:
    """The entry of a fork's message. Where the cut is at a message, it has that one's topic and question."""
    replaced = cut.entry if isinstance(cut.entry, Received) else Received(text="")
    message = message_of(text, replaced.topic, sessions.directory.configuration().settings.limits.task_chars)
    return message.model_copy(update={"question": replaced.question})


def _warnings(lost_files: Sequence[str]) -> list[Entry]:
    more = f" and {len(lost_files) - _MOST_NAMED} more" if len(lost_files) > _MOST_NAMED else ""
    why = "the journal does not hold these files as they were at the cut, so they are as the original's are now"
    return [Warned(text=f"{why}: {', '.join(lost_files[:_MOST_NAMED])}{more}")] if lost_files else []


async def _effects_after(sessions: Sessions, original: Original, is_kept: set[int]) -> set[str]:
    """The names of the effects past the cut: the original's, and those of its retries, which carried its work on."""
    found = effects(original.agents.values(), is_kept)
    record: RunRecord | None = original.record
    while record and (record := await sessions.journal.run(_retry_id(record))):
        found |= await _own_effects(sessions, record)
    return found


async def _effects_of_forks(sessions: Sessions, id: str) -> set[str]:
    """What the forks of a run and of its retries have done so far, with their own forks and retries."""
    journal, found = sessions.journal, set[str]()
    runs = [(id, False)]
    for each, is_forked in runs:  # it grows as we go
        if is_forked and (record := await journal.run(each)):
            found |= await _own_effects(sessions, record)
        derived = (await journal.derived(each))[::-1][: _MOST_RELATIVES - len(runs)]
        runs += ((x.run, is_forked or x.kind == "fork") for x in derived)
    return found


async def _own_effects(sessions: Sessions, record: RunRecord) -> set[str]:
    rerun = await _read(sessions, record)
    return effects(rerun.agents.values(), rerun.copied())


def _plain_bodies(sessions: Sessions) -> set[str]:
    bodies = ((name, sessions.directory.configuration().importable_body(name)) for name in sessions.roles)
    return {name for name, body in bodies if body and not body.is_durable}


def _retry_id(record: RunRecord) -> str:
    """The id of a run's retry. Retention frees an id, so the time tells two runs that had the same one apart."""
    return _name("r", f"retry\0{record.id}\0{record.accepted_at!r}")


def _name(prefix: str, seed: str) -> str:
    digest = hashlib.sha256(seed.encode(errors="surrogatepass")).digest()
    return f"{prefix}-{base64.b32encode(digest).decode().lower()[:12]}"


def _now(sessions: Sessions) -> float:
    return sessions.directory.environment.clock.now()
