"""`chat`: one run for each thing said, all in one session."""

from __future__ import annotations

import asyncio
import re
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

from runtime.config import is_undecoded
from runtime.control import Operations, answers
from runtime.control import operations as ops

from . import _waiting
from ._exit import Status
from ._hosting import with_runtime
from ._paths import Paths
from ._progress import ALWAYS_TOLD, TOLD_IF_VERBOSE, narrate
from ._prompt import Prompt
from ._questions import QuestionAsker
from ._request import cancel_quietly, finished, new_id, problem_lines, submit, task_group
from ._terminal import one_line, out_text, results, safe, styled, tell, write

DEFAULT_LEAD = "coordinator"
_MAY_BE_JSON = re.compile(r"\s*(?:`{1,3}|```(?:j|js|jso|json)\s*|```\s+)?(?:\{|\Z)")
_TOLD = (*ALWAYS_TOLD, *TOLD_IF_VERBOSE)


async def chat(paths: Paths, role: str | None, team: str | None, session: str | None, **options: Any) -> Status:
    role = DEFAULT_LEAD if role is None and team is None else role
    session = new_id("chat") if session is None else session
    if sys.stdin.isatty():
        tell(styled(f"{role or team}, in session {session}. Ctrl-C cancels a turn; Ctrl-D leaves.", dim=True))
    return await with_runtime(paths, _ChatSession({"role": role, "team": team, "session": session, **options}).run)


class _ChatSession:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._turn: ops.Submit | None = None
        self._unsent: dict[str, str] = {}
        self._prompt = Prompt()
        self._interrupted = asyncio.Event()
        self._status = Status.DONE

    async def run(self, runtime: Operations) -> Status:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        loop.add_signal_handler(signal.SIGINT, self._interrupt, task)
        try:
            while turn := self._turn or await self._read_turn():
                self._turn = turn
                result = await self._take_turn(runtime, turn)
                self._turn = None
                self._unsent.clear()
                self._tell_ending(result)
        finally:
            loop.remove_signal_handler(signal.SIGINT)
        if sys.stdin.isatty():
            tell("", styled(f"To carry on: beamtree chat --session {self._options['session']}", dim=True))
        return self._status

    def _interrupt(self, chatting: asyncio.Task[object] | None) -> None:
        if self._turn:
            self._interrupted.set()
        elif sys.stdin.isatty():
            tell(styled("  (Ctrl-D leaves)", dim=True))
            self._prompt.show()
        elif chatting:
            chatting.cancel()

    def _tell_ending(self, result: answers.Result) -> None:
        if result["status"] == "cancelled":
            tell(styled("cancelled", "yellow"))
            return
        tell(*problem_lines(result))
        if result["status"] != "completed":
            self._status = Status.FAILED

    async def _read_turn(self) -> ops.Submit | None:
        if (text := await self._read_text()) is None:
            return None
        self._interrupted.clear()
        return ops.Submit(text, id=new_id(), **self._options)

    async def _read_text(self) -> str | None:
        while True:
            if (line := await self._prompt.read()) is None:
                return None
            text = line.lstrip("\ufeff").strip()
            if is_undecoded(text) or "\0" in text:
                tell("beamtree: that line is not UTF-8, so it was left out; set the terminal or the file to UTF-8")
            elif text:
                return text

    async def _take_turn(self, runtime: Operations, turn: ops.Submit) -> answers.Result:
        streams = results().isatty() and turn.team is None
        types = (*_TOLD, *_waiting.EVENTS, *(("text", "reset", "model_started") if streams else ()))
        questions = QuestionAsker(runtime, str(turn.id), self._read_text, self._unsent)
        reply = _StreamedReply(questions, lead_is_told=turn.team is not None)
        async with runtime.follow(ops.Events(run=turn.id, types=types)) as events:
            accepted = await submit(runtime, turn)
            tell(*_waiting.queue_lines(accepted))
            for waiting in accepted.get("waiting_for", ()):  # from before the runtime changed hands
                questions.add(waiting)
            async with task_group() as tasks:
                tasks.create_task(questions.ask())
                cancelling = tasks.create_task(self._cancel_on_interrupt(runtime, accepted["id"]))
                tasks.create_task(reply.stream(events))
                try:
                    result = await finished(runtime, accepted)
                except asyncio.CancelledError:
                    await cancel_quietly(runtime, accepted["id"])
                    raise
                cancelling.cancel()
                questions.close()
        reply.finish(result["output"])
        return result

    async def _cancel_on_interrupt(self, runtime: Operations, id: str) -> None:
        await self._interrupted.wait()
        await runtime.perform(ops.Cancel(id))


class _StreamedReply:
    """The lead's text as it comes. A pipe cannot take text back, so it gets only the final answer."""

    def __init__(self, questions: QuestionAsker, *, lead_is_told: bool) -> None:
        self._questions = questions
        self._lead_is_told = lead_is_told
        self._shown: list[str] = []
        self._opening = ""
        self._in_line = False

    async def stream(self, events: AsyncIterator[answers.Event]) -> None:
        async for event in events:
            kind, is_lead = event["type"], not event["depth"]
            if kind == "text" and is_lead:
                self._show(event["data"]["text"])
            elif kind in ("reset", "model_started") and is_lead:
                self._end_line()
                if kind == "reset" and self._shown:
                    tell(styled(f"(that was cut off: {one_line(event['data']['reason'])}; starting again)", "yellow"))
                self._shown, self._opening = [], ""
            elif kind in _waiting.EVENTS:
                self._end_line()
                self._questions.hear(event)
            elif kind in _TOLD and (
                self._lead_is_told or not is_lead or kind not in ("agent_started", "agent_finished")
            ):
                self._end_line()
                tell(*narrate(event))

    def finish(self, output: str | None) -> None:
        self._end_line()
        if output and output.strip() != "".join(self._shown).strip():
            out_text(output)

    def _show(self, text: str) -> None:
        if not self._shown:
            text = self._opening + text
            if opening := _MAY_BE_JSON.match(text):  # a delegation is narrated, and an answer is left to `finish`
                self._opening = opening[0]
                return
        self._shown.append(text)
        self._in_line = not text.endswith("\n")
        write(results(), safe(text))

    def _end_line(self) -> None:
        if self._in_line:
            out_text("")
        self._in_line = False
