"""Doing a recorded run again: the user's runtime in memory, and the people and messages of the recording."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, cast

from actors import ActorError
from actors.lowlevel import virtual_clock
from registry import Key
from runtime._assembly import Parts
from runtime._result import Result
from runtime._run import Run
from runtime._runtime import Runtime, config_of, replace_parts, tree_of
from runtime._values import FinalStatus
from runtime.agents import Body, Role, turn_name
from runtime.calls import keep_attachments
from runtime.config import Config, HttpSettings
from runtime.coordination import Team
from runtime.errors import BeamtreeError, UsageError
from runtime.events import Event
from runtime.journal import ACTOR_RUN, JournalSettings, Put, Write
from runtime.providers import ProviderSettings
from runtime.sessions import RunRequest, request_of
from runtime.steps import Step
from runtime.testing._differences import Comparison, changed, diff, first_difference, name_of, printable
from runtime.testing._recorded_run import RecordedRun, ReplayTime
from runtime.testing._scripted import ScriptedModel
from runtime.testing._stand_ins import Playback, RecordedProviders, RecordedToolbox
from runtime.testing._virtual_time import virtual_time

_WAIT_AFTER_END = 3600.0  # virtual seconds after the recorded end
_SETTLED = 0.001
_NOT_REPEATED = ("id", "session", "on_busy", "arrived", "model")

_Act = tuple[ReplayTime, Callable[[], Awaitable[object]]]


async def replay(original: RecordedRun, runtime: Runtime, comparison: Comparison, team: Team | None) -> Result | str:
    """The result, or else the first difference in words."""
    if not isinstance(runtime, Runtime):
        raise UsageError("bad_request", f"replay takes a Runtime that is not yet entered, not {runtime!r:.80}")
    if original.record.id.startswith(ACTOR_RUN):
        raise UsageError(
            "bad_recording", f"{original.source} is a durable actor's, whose run holds only its last message"
        )
    with nullcontext() if virtual_clock() else virtual_time(original.began):
        playback = Playback(original, comparison)
        parts = Parts(
            new_providers=partial(RecordedProviders, playback),
            new_toolbox=partial(RecordedToolbox, playback),
            on_step=playback.on_step,
        )
        replace_parts(runtime, _with_no_effect(config_of(runtime), playback), parts)
        async with runtime:
            return await _Driver(runtime, playback).drive(team)


def _with_no_effect(config: Config, playback: Playback) -> Config:
    def role(name: str, role: Role) -> Role:
        if role.command or (role.body and not Body(name, role.body, config.folder).is_durable):
            return role.model_copy(update={"body": playback.body, "command": None, "pass_env": ()})
        return role

    # A provider that the test's config leaves out stands for one whose models have no settings.
    models = {
        step.name or "" for calls in playback.original.calls.values() for step in calls if "/" in (step.name or "")
    }
    models |= {model for each in config.roles.values() for model in each.model}
    names = {model.partition("/")[0] for model in models} - {"local"}
    providers = {name: ProviderSettings(wire=ScriptedModel([])) for name in (*names, "recording")} | config.providers
    used = {step.name for calls in playback.original.calls.values() for step in calls}
    settings = {
        "state_dir": None,
        "deps": None,
        "middleware": (playback, *config.runtime.middleware),
        "model": config.runtime.model or (() if "local" in used else ("recording",)),
    }
    return config.model_copy(
        update={
            "runtime": config.runtime.model_copy(update=settings),
            "roles": {name: role(name, each) for name, each in config.roles.items()},
            "providers": providers,
            "journal": JournalSettings(),
            "http": HttpSettings(),
            "actors": {},
            "schedules": {},
        }
    )


class _Driver:
    """The outside world of a replay: it submits the run, decides and sends as people did, and compares the end."""

    def __init__(self, runtime: Runtime, playback: Playback) -> None:
        self._runtime, self._playback, self._original = runtime, playback, playback.original
        self._keys: dict[str, Key] = {}
        self._approvals = {step.call_id: step for step in self._original.steps if step.kind == "approval"}
        # A fork asks before it repeats an effect, and in a replay it makes even those that it had kept.
        origin = request_of(self._original.record).get("origin")
        effects = self._original.effects.items() if origin else ()
        self._kept = {id: step for id, step in effects if "kept_from" in step.details and id not in self._approvals}

    async def drive(self, team: Team | None) -> Result | str:
        original, difference = self._original, self._playback.difference
        tree_of(self._runtime).services.bus.listen(self._note, ["agent_started", "approval_requested"])
        run = await self._submit(team)
        ending, acting = asyncio.create_task(run.result()), asyncio.create_task(self._act(run))
        try:
            ends: list[asyncio.Future[Any]] = [ending, acting, difference]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if acting.done():
                acting.result()
        finally:
            ending.cancel()
            acting.cancel()
            await asyncio.wait([ending, acting])
        if difference.done():
            return difference.result()
        result: Result = await run.report() if ending.cancelled() else ending.result()
        recorded, steps = filter(self._counts, original.steps), filter(self._counts, await run.steps())
        return first_difference(recorded, steps, original.was_cut_short) or self._difference_in(result) or result

    def _counts(self, step: Step) -> bool:
        if step.kind == "approval":
            return step.call_id in self._approvals
        return step.kind in ("task", "result") or step.agent not in self._playback.stood_in_for

    async def _submit(self, team: Team | None) -> Run:
        """In a session that holds the turns which the run saw, and all its attachments."""
        original, id, session = self._original, self._original.record.id, self._original.record.session
        stored = request_of(original.record)
        fields = {name: value for name, value in stored.items() if name not in _NOT_REPEATED}
        fields |= {"team": team} if team else {}
        if (model := stored.get("model")) and model.partition("/")[0] in config_of(self._runtime).providers:
            fields["model"] = model
        request = RunRequest.of(**fields, id=id, session=session, on_busy="parallel")
        request = request.model_copy(update={"attachments": original.loaded(request.attachments)})
        turns = {number: turn for view in original.views for number, turn in view.turns}
        writes: list[Write] = [Put(session, turn_name(n), turn.model_dump_json()) for n, turn in turns.items()]
        writes += keep_attachments(id, original.attachments)
        await tree_of(self._runtime).sessions.submit(request, along=writes)
        return await self._runtime.attach(id)

    def _note(self, event: Event) -> None:
        if event.type == "agent_started":
            self._keys[event.task or ""] = Key.parse(event.key or "")
            return
        now = f"asks for approval of {event.data['name']}({event.data['arguments']})"
        if (recorded := self._approvals.get(id := event.data["call_id"])) is None:
            if id in self._kept:
                return
            self._playback.differs(printable(f"{(event.key or '').partition('/')[2]} now {now}"))
        elif (recorded.name, recorded.arguments) != (event.data["name"], event.data["arguments"]):
            self._playback.differs(changed(recorded, now))

    async def _act(self, run: Run) -> None:
        """Do what people and other runs did, each at its time. Returns when the run should have ended long since."""
        original = self._original
        for moment, act in sorted([*self._decisions(run), *self._messages(), *self._stops(run)], key=itemgetter(0)):
            await self._playback.wait_until(moment)
            with suppress(BeamtreeError, ActorError):  # then the run has taken another way, as its steps will show
                await act()
        await self._playback.wait_until(original.last_moment.plus(_WAIT_AFTER_END if original.result else _SETTLED))
        if original.result and original.result.status == "cancelled":  # before it had any agent, or between two
            await run.cancel()

    def _decisions(self, run: Run) -> Iterator[_Act]:
        yield from ((self._original.began_at(step), partial(run.approve, id)) for id, step in self._kept.items())
        for id, step in self._approvals.items():
            if moment := self._original.ended_at(step):
                approve = partial(run.approve, id, arguments=step.details.get("arguments"))
                yield moment, approve if step.details.get("approved") else partial(run.deny, id, reason=step.text)

    def _messages(self) -> Iterator[_Act]:
        """One to the run is also in the stream of each agent that it reached."""
        original = self._original
        messages = [step for step in original.steps if step.kind == "message"]
        first_task = min((step.seq for step in original.tasks.values()), default=0)
        to_run = Counter((step.name, step.text) for step in messages if step.key is None)
        copies: Counter[tuple[str, str | None, str]] = Counter()
        for step in messages:
            copies[step.agent, step.name, step.text] += 1
            if step.key is None:
                yield original.began_at(step) if step.seq > first_task else ReplayTime(0.0), partial(self._send, step)
            elif copies[step.agent, step.name, step.text] > to_run[step.name, step.text]:
                is_early = (
                    (moment := original.sent_at(step)).seconds == 0 and len(original.tasks) > 1 and step.agent != "0"
                )
                yield original.began_at(step) if is_early else moment, partial(self._send, step)

    async def _send(self, step: Step) -> None:
        message, attachments = self._original.message_of(step), self._original.loaded(step.attachments)
        to = self._keys.get(step.agent, self._original.record.id)
        await self._runtime.send(to, message, topic=step.name, attachments=attachments)

    def _stops(self, run: Run) -> Iterator[_Act]:
        original = self._original
        for ending in filter(original.came_from_outside, original.endings.values()):
            yield original.began_at(ending), partial(self._stop, ending)
        if original.result and original.result.status == "cancelled" and (error := original.result.error):
            told = (
                step for step in original.steps if step.kind in ("cancel", "result") and _reason(step) == error.message
            )
            yield from ((original.began_at(step), run.cancel) for step in islice(told, 1))

    async def _stop(self, ending: Step) -> None:
        run = await tree_of(self._runtime).sessions.directory.awake(
            self._original.record.id, self._original.record.session
        )
        if run and ending.error and (agent := run.processes.get(ending.agent)):
            agent.stop(cast("FinalStatus", ending.name), ending.error)

    def _difference_in(self, result: Result) -> str | None:
        if unmade := self._playback.unmade_calls():
            return f"At step {unmade[0].id}, {name_of(unmade[0])} no longer asks the model"
        if (recorded := self._original.result) and _ending(recorded) != _ending(result):
            why = f"\n{printable(result.error.message)}" if result.error else ""
            return f"The run ends differently:\n{diff(_ending(recorded), _ending(result))}{why}"
        return None


def _reason(step: Step) -> str:
    return step.error.message if step.error else step.text


def _ending(result: Result) -> str:
    return f"{result.status}: {result.error.kind if result.error else result.output or ''}"
