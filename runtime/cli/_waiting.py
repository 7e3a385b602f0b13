"""What a run needs from a person, and the commands that give it."""

from __future__ import annotations

import json
from collections.abc import Iterator

from runtime.control import answers
from runtime.control.remedies import command_on_run, remedies

from ._layout import Json, count, moment
from ._terminal import one_line, safe, styled

EVENTS = ("question_asked", "question_closed")
_LONGEST_CALL = 2000


def agent_name(key: str | None) -> str:
    """role/index, since all of a run's agents share its session."""
    return "/".join((key or "").rsplit("/", 2)[-2:])


def waiting_lines(run: str, waiting: Json) -> list[str]:
    return [*about(waiting), *(one_line(f"  {when}: {command}") for when, command in remedies(run, waiting))]


def about(waiting: Json) -> Iterator[str]:
    """A prompt's own lines are marked, so that none can pass for one of ours."""
    name = agent_name(waiting["key"])
    if waiting["kind"] == "question":
        topic = f" on topic {waiting['topic']}" if waiting["topic"] is not None else ""
        until = f", until {moment(waiting['deadline'])}" if waiting["deadline"] else ""
        yield styled(f"{name} asks{topic}{until}:", "yellow")
        prompt = "(--prompts shows it)" if waiting["prompt"] is None else waiting["prompt"]
        yield from (f"  │ {line}" for line in safe(prompt).split("\n"))
        return
    if waiting["kind"] == "outcome_unknown":
        yield styled(f"{name} was cut off in a step, which may or may not have taken effect:", "yellow")
        yield f"  call:     {one_line(waiting['call'], _LONGEST_CALL)}"
        if schema := waiting["result_schema"]:
            yield styled(f"  returns:  {one_line(json.dumps(schema), _LONGEST_CALL)}", dim=True)
        return
    yield styled(f"{name} has diverged: {one_line(waiting['message'], _LONGEST_CALL)}", "yellow")
    yield f"  recorded: {one_line(waiting['call'], _LONGEST_CALL)}"
    yield f"  now:      {one_line(waiting['instead'] or 'no call in its place', _LONGEST_CALL)}"
    yield "  If the change was a mistake, mend the code and restart the daemon."


def unread_flag(run: str, unread: int) -> str:
    read = f"read {'it' if unread == 1 else 'them'} before you approve: {command_on_run('show', run)}"
    return styled(one_line(f"The run has {count(unread, 'unread message')}; {read}"), "red")


def unread_lines(result: Json) -> Iterator[str]:
    """For under an approval. Each is one marked line, so that none can pass for ours."""
    if unread := result.get("unread"):
        yield styled(f"  It has {count(len(unread), 'unread message')}, which may withdraw this:", "red")
        yield from (f"  │ {one_line(each['text'], _LONGEST_CALL)}" for each in unread)


def queue_lines(result: Json) -> list[str]:
    """Where a run is in its session's queue."""
    if joined := result.get("joined"):
        return [one_line(f"Its task went to run {joined}, as a message.")]
    if behind := result.get("behind"):
        return [one_line(f"Queued behind run {behind}; `beamtree why {result['id']}` tells what that waits for.")]
    return []


class WaitNotices:
    """Gives lines for each need once, whether a run's result or an event brings it first."""

    def __init__(self) -> None:
        self._told: set[tuple[str, str]] = set()

    def in_result(self, result: answers.Result) -> list[str]:
        return [line for each in result.get("waiting_for", ()) for line in self._once(result["id"], each)]

    def in_event(self, event: answers.Event) -> list[str]:
        if event["type"] == "question_closed":
            self._told.discard((str(event["run"]), event["data"]["id"]))
        return self._once(str(event["run"]), event["data"]) if event["type"] == "question_asked" else []

    def _once(self, run: str, waiting: Json) -> list[str]:
        if (run, waiting["id"]) in self._told:
            return []
        self._told.add((run, waiting["id"]))
        return waiting_lines(run, waiting)
