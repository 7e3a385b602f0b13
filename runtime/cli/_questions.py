"""The questions of a chat's turn, put to the person one at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from runtime.control import Operations, answers
from runtime.control import operations as ops

from ._exit import kind_of
from ._hosting import LEAVING
from ._layout import Json
from ._terminal import note, styled, tell
from ._waiting import about, waiting_lines


class QuestionAsker:
    """The open questions of one run, which it asks in turn and answers with the person's next line.

    `read` gives that line, or None at the end of the input. Cancelling it must lose no line.

    `unsent` has, by question, an answer that a runtime left without acknowledging. A question takes only one, so if it
    is still open that is sent again, and the next line stays for what it was meant for.
    """

    def __init__(
        self, runtime: Operations, run: str, read: Callable[[], Awaitable[str | None]], unsent: dict[str, str]
    ) -> None:
        self._unsent = unsent
        self._runtime = runtime
        self._run = run
        self._read = read
        self._open: dict[str, asyncio.Event] = {}  # each is set when its question closes
        self._unasked: asyncio.Queue[tuple[Json, asyncio.Event] | None] = asyncio.Queue()

    def hear(self, event: answers.Event) -> None:
        if event["type"] == "question_asked":
            self.add(event["data"])
        elif closed := self._open.pop(event["data"]["id"], None):
            closed.set()

    def add(self, waiting: Json) -> None:
        if waiting["id"] not in self._open:
            closed = self._open[waiting["id"]] = asyncio.Event()
            if waiting["kind"] == "question":
                self._unasked.put_nowait((waiting, closed))
            else:
                tell(*waiting_lines(self._run, waiting))

    def close(self) -> None:
        """The run has ended, which may be heard before its last events are."""
        for closed in self._open.values():
            closed.set()
        self._unasked.put_nowait(None)

    async def ask(self) -> None:
        """Returns after `close`."""
        while unasked := await self._unasked.get():
            question, closed = unasked
            if not closed.is_set() and not (question["id"] in self._unsent and await self._send(question["id"])):
                tell(*about(question))
                await self._answer(question, closed)

    async def _answer(self, question: Json, closed: asyncio.Event) -> None:
        while True:
            line, closing = asyncio.ensure_future(self._read()), asyncio.ensure_future(closed.wait())
            try:
                done, _ = await asyncio.wait([line, closing], return_when=asyncio.FIRST_COMPLETED)
            finally:
                line.cancel()
                closing.cancel()
            if line not in done:
                return tell("", styled("That question is closed, and takes no answer now.", "yellow"))
            if (text := line.result()) is None:
                return tell("", "The input has ended, and the run waits on.", waiting_lines(self._run, question)[-1])
            self._unsent[question["id"]] = text
            if await self._send(question["id"]):
                return None

    async def _send(self, question: str) -> bool:
        """Returns whether the question needs no other answer."""
        try:
            sent = await self._runtime.perform(ops.Send(self._unsent[question], run=self._run, question=question))
            tell(styled(sent["message"], dim=True))
            is_closed = True
        except Exception as error:
            if kind_of(error) in (None, *LEAVING):
                raise
            note(str(error))
            is_closed = kind_of(error) in ("not_waiting", "not_working")
        del self._unsent[question]
        return is_closed
