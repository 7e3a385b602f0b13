"""The answers to `Steps` and `Export`, from a running runtime's journal or offline."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, fields
from typing import Any, cast

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from runtime._values import json_of
from runtime.control import answers
from runtime.control import operations as ops
from runtime.errors import UsageError
from runtime.journal import ACTOR_RUN
from runtime.model import Attachment, Request
from runtime.steps import Step, StepReader, Stored, export_run
from runtime.streams import number_of

_MOST_KEPT, _KEPT_FOR = 8, 30.0  # readers, and seconds: a poll costs only what is new
_PAGE_CHARS = 8_000_000  # an answer ends with the step that passes this
_TURN_CHARS = 100_000  # before the loop gets a turn
_STEP_CHARS = 1000  # what a step or a message counts for, beside its text
_FIELDS = [each.name for each in fields(Step) if each.repr]
_ATTACHMENTS = TypeAdapter(tuple[Attachment, ...])
_TEXTS = ("text", "arguments", "result")


@dataclass(slots=True)
class _CachedReader:
    """A run's reader, kept for the next poll."""

    reader: StepReader
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry: asyncio.TimerHandle | None = None


class StepReaders:
    """The readers of the runs whose steps were last asked for. Use it on the journal's loop."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._kept: dict[str, _CachedReader] = {}

    async def answer(self, wanted: ops.Steps | ops.Export) -> object:
        if isinstance(wanted, ops.Export):
            return await export_run(self._stored, wanted.id)
        kept = self._keep(wanted.id)
        async with kept.lock:
            await kept.reader.catch_up()
            return await _page(kept.reader, wanted)

    def clear(self) -> None:
        self._kept.clear()

    def _keep(self, id: str) -> _CachedReader:
        kept = self._kept.pop(id) if id in self._kept else _CachedReader(StepReader(self._stored, id))
        self._kept[id] = kept  # as the latest
        if kept.expiry:
            kept.expiry.cancel()
        kept.expiry = asyncio.get_running_loop().call_later(_KEPT_FOR, self._drop, id)
        if len(self._kept) > _MOST_KEPT:
            self._drop(next(iter(self._kept)))
        return kept

    def _drop(self, id: str) -> None:
        self._kept.pop(id, None)


async def _page(reader: StepReader, wanted: ops.Steps) -> answers.StepList:
    fold, cursor = reader.fold, number_of(reader.fold.position - 1)
    reset = wanted.after > cursor or (wanted.after > 0 and wanted.id.startswith(ACTOR_RUN))
    chosen = _chosen(reader, wanted, 0 if reset else wanted.after)
    steps, size, since_turn, more = list[answers.Json](), 0, 0, False
    for n, step in enumerate(chosen):
        # A cursor cannot part the steps that one entry changed; and an actor's run is always read from its start.
        is_full = (n >= wanted.limit or size > _PAGE_CHARS) and not wanted.id.startswith(ACTOR_RUN)
        if n and is_full and fold.changed[step.id] > fold.changed[chosen[n - 1].id]:
            cursor, more = fold.changed[chosen[n - 1].id], True
            break
        steps.append(shown := await _as_json(reader, step, wanted.chars))
        step_size = _STEP_CHARS + sum(len(shown[name] or "") for name in _TEXTS)
        if wanted.requests or wanted.step:
            await reader.requests.load([step])
            if request := reader.requests.of(step):
                shown["request"], step_size = request.model_dump(mode="json"), step_size + _size_of(request)
        if wanted.changes and step.kind == "model":
            await reader.requests.load([step])
            shown["changes"] = reader.requests.changes_in(step)
            step_size += len(json_of(shown["changes"]))
            await asyncio.sleep(0)
        size, since_turn = size + step_size, since_turn + step_size
        if since_turn > _TURN_CHARS:
            since_turn = await asyncio.sleep(0, 0)
    return {
        "id": wanted.id,
        "status": reader.status,
        "finished": reader.record.finished_at is not None,
        "cursor": cursor,
        "more": more,
        "reset": reset,
        "lacks": list(fold.lacks),
        "usage": cast("answers.Usage", fold.usage.model_dump()),
        "steps": sorted(steps, key=lambda each: each["seq"]),
    }


def _chosen(reader: StepReader, wanted: ops.Steps, after: int) -> list[Step]:
    fold, remedy = reader.fold, f"`show {wanted.id} --steps` lists them"
    if wanted.step is not None:
        if wanted.step not in fold.steps:
            raise UsageError("unknown_step", f"run {wanted.id} has no step {wanted.step!r:.200}; {remedy}")
        return [fold.steps[wanted.step]]
    if wanted.agent is not None and wanted.agent not in fold.streams:
        raise UsageError("unknown_agent", f"run {wanted.id} has no agent with the id {wanted.agent!r:.200}; {remedy}")
    return [step for step in fold.since(after) if wanted.agent in (None, step.agent)]


async def _as_json(reader: StepReader, step: Step, chars: int | None) -> answers.Json:
    cut: dict[str, int] = {}
    if chars is not None and (start := reader.start_of(step, chars)):
        step, cut["result"] = start
    else:
        step = await reader.whole(step)
    shown = {name: getattr(step, name) for name in _FIELDS}
    shown["attachments"] = _ATTACHMENTS.dump_python(step.attachments, mode="json")
    if chars is not None:
        shown |= {name: _cut(shown[name], chars, name, cut) for name in (*_TEXTS, "details")}
    return {**to_jsonable_python(shown), "cut": cut, "request": None, "changes": None}


def _cut(value: Any, chars: int, name: str, cut: dict[str, int]) -> Any:
    """`cut` gets the length of the longest text in it that was cut. The words that say what a step is stay whole."""
    if isinstance(value, dict):
        texts = ("context", "prompt", "summary", "arguments", "tool_calls")
        return {key: _cut(each, chars, name, cut) if key in texts else each for key, each in value.items()}
    if isinstance(value, list):
        return [_cut(each, chars, name, cut) for each in value]
    if isinstance(value, str) and len(value) > chars:
        cut[name] = max(len(value), cut.get(name, 0))
        return value[:chars]
    return value


def _size_of(request: Request) -> int:
    return len(request.system) + sum(_STEP_CHARS + len(each.text) for each in request.messages)
