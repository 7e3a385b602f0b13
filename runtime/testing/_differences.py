"""How a replay differs from its recording, in words for a failed test."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import unified_diff
from textwrap import indent

from runtime._settings import suggest
from runtime.agents import NOTES_HEADING
from runtime.errors import UsageError
from runtime.model import Message, Request
from runtime.steps import Step

# Not the output cap, which follows what a budget has left.
_FIELDS = ("system", "tools", "messages", "temperature", "output_schema")
_MOST_LINES, _LINE_CHARS, _LEAD_CHARS = 40, 240, 60
_RUN_IN_HANDLE = re.compile(r'(?<=read_output\(handle=")[^"\n]*(?=#)')
_NOTES = re.compile(rf"(\n\n)?{re.escape(NOTES_HEADING)}.*?(?=\n\nAnswer with only JSON|\Z)", re.DOTALL)


class Comparison:
    """A comparison of requests that leaves out the fields to `ignore`, and notes, which a replay lacks."""

    def __init__(self, ignore: Collection[str]) -> None:
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        self._equal: dict[int, tuple[Message, Message]] = {}  # by the recorded one's identity
        if unknown := self._ignored.difference(_FIELDS):
            raise UsageError(
                "bad_request", f"ignore: no field is called {min(unknown)!r}; {suggest(min(unknown), _FIELDS)}"
            )

    def is_same(self, recorded: Request, now: Request) -> bool:
        return not any(self._changed(recorded, now))

    def difference(self, recorded: Request, now: Request) -> str:
        return "\n".join(f"{name}:\n{diff(old, new)}" for name, old, new in self._changed(recorded, now))

    def _changed(self, recorded: Request, now: Request) -> Iterator[tuple[str, str, str]]:
        for name in _FIELDS:
            if name not in self._ignored and not self._has_equal(name, recorded, now):
                old, new = _text_of(recorded, name), _text_of(now, name)
                if old != new:
                    yield name, old, new

    def _has_equal(self, field: str, recorded: Request, now: Request) -> bool:
        if field != "messages":
            return bool(getattr(recorded, field) == getattr(now, field))
        return len(recorded.messages) == len(now.messages) and all(map(self._is_equal, recorded.messages, now.messages))

    def _is_equal(self, recorded: Message, now: Message) -> bool:
        """Each request repeats the messages of the one before, which need not be compared again."""
        if (known := self._equal.get(id(recorded))) and known[1] is now:
            return True
        if is_equal := recorded == now:
            self._equal[id(recorded)] = recorded, now
        return is_equal


def _text_of(request: Request, field: str) -> str:
    match field:
        case "system":
            return _NOTES.sub("", request.system).strip()
        case "messages":
            return _RUN_IN_HANDLE.sub("", "\n".join(map(_message_text, request.messages)))
        case "tools":
            return "\n".join(f"{x.name}: {x.description}\n  {json.dumps(x.parameters)}" for x in request.tools)
    return json.dumps(getattr(request, field), indent=1)


def _message_text(message: Message) -> str:
    calls = (f"\n{call.name}({call.arguments})" for call in message.tool_calls)
    attached = (f"\n{each!r}" for each in message.attachments)
    return f"{message.role}{' (error)' * message.is_error}: {message.text}{''.join((*calls, *attached))}"


def diff(old: str, new: str) -> str:
    """Lines that start with "-" are the recording's, and those with "+" the replay's."""
    lines = list(unified_diff(old.split("\n"), new.split("\n"), n=1, lineterm=""))[2:]
    removed, added = (next((each[1:] for each in lines if each[0] == sign), "") for sign in "-+")
    same = next((n for n, (a, b) in enumerate(zip(f"{removed}-", f"{added}+", strict=False)) if a != b), 0)
    skipped = max(same - _LEAD_CHARS, 0)  # a long line is shown from where it differs

    def shown(line: str) -> str:
        is_late = skipped and len(line) > _LINE_CHARS and line[1:] in (removed, added)
        return f"{line[0]} {printable(f'…{line[1 + skipped :]}' if is_late else line[1:])}"

    kept = [shown(each) for each in lines if not each.startswith("@@")]
    more = [f"and {len(kept) - _MOST_LINES:,} more lines"] if len(kept) > _MOST_LINES else []
    return indent("\n".join([*kept[:_MOST_LINES], *more]), "  ")


def printable(text: str) -> str:
    """One short line that no terminal obeys."""
    text = text if len(text) <= _LINE_CHARS else f"{text[:_LINE_CHARS]}…"
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def name_of(step: Step) -> str:
    """Its agent, as "role/index"."""
    return printable("/".join((step.key or "the coordinator").split("/")[-2:]))


def action_of(step: Step) -> str | None:
    """What an agent did in that step, if a replay must do the same. Its model calls are compared as they are made."""
    match step.kind:
        case "task":
            return f"is given the task: {step.text}"
        case "tool":
            return f"calls {step.name}({step.arguments})" if step.details["attempts"] else None
        case "approval":
            return f"asks for approval of {step.name}({step.arguments})"
        case "step" if step.details["type"] != "timer":
            return f"makes the step {step.text}"
        case "question" if step.details["kind"] == "question":
            return f"asks: {step.text}"
        case "result":
            return f"ends, {step.name}, with {step.error.kind}" if step.error else f"answers: {step.text}"
    return None


def is_same_action(recorded: str | None, now: str | None) -> bool:
    """The journal may have only the start of a step's call."""
    if recorded and now and recorded.startswith("makes the step ") and recorded.endswith("...)"):
        return now.startswith(recorded.removesuffix("...)"))
    return recorded == now


def first_difference(recorded: Iterable[Step], now: Iterable[Step], was_cut_short: Callable[[str], bool]) -> str | None:
    """Between two runs' steps. What was under way as an agent ended may be in only one of them."""
    old, new = _actions(recorded), _actions(now)
    unlike = (each for each in old if each not in new or not is_same_action(action_of(old[each]), action_of(new[each])))
    lost = (old[each] for each in unlike if _is_sure(old[each], each in new))
    extra = [x for place, x in new.items() if place not in old and (_is_sure(x) or not was_cut_short(x.agent))]
    if (step := next(lost, None)) is None:
        return f"{name_of(extra[0])} now {printable(action_of(extra[0]) or '')}" if extra else None
    instead = new.get((step.agent, step.kind, step.call_id))
    instead = instead or next((each for each in extra if (each.agent, each.kind) == (step.agent, step.kind)), None)
    if instead:
        return changed(step, action_of(instead) or "")
    ending = new.get((step.agent, "result", None))
    why = f"\nIt fails: {printable(ending.error.message)}" if ending and ending.error else ""
    return no_longer(step) + why


def no_longer(recorded: Step) -> str:
    return f"At step {recorded.id}, {name_of(recorded)} no longer {printable(action_of(recorded) or '')}"


def changed(recorded: Step, now: str) -> str:
    return f"At step {recorded.id}, {name_of(recorded)}:\n{diff(action_of(recorded) or '', now)}"


def _is_sure(step: Step, is_in_both: bool = False) -> bool:
    return is_in_both or step.kind == "task" or step.status in ("done", "failed")


def _actions(steps: Iterable[Step]) -> dict[tuple[str, str, str | None], Step]:
    return {(step.agent, step.kind, step.call_id): step for step in steps if action_of(step)}
