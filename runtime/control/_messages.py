"""`Send`, `Steer` and `Resolve`: what a person gives to a run."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from actors import CallTimeout
from registry import Key
from runtime._attachment import Attachment
from runtime.control import operations as ops
from runtime.control.remedies import remedies
from runtime.durable import Waiting
from runtime.errors import BeamtreeError, UsageError
from runtime.sessions import Sessions

_WITHIN = 30.0
_SHOWN = 200
_WORDS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_MEANS_NO = re.compile(
    r"\W*(?:(?:no|nope|nah|not|never|false|don['\u2019]?t|do not|deny|denied|reject(?:ed)?)\b|n\W*\Z)", re.I
)


class OperatorMessages:
    """What an operator sends to runs. Each method returns what was done, in one line."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    async def steer(self, run: str, text: str, attachments: Sequence[Attachment]) -> str:
        if _means_no(text):
            await self._check_no_answer([run])
        return _sent_to(await self._sessions.messages.steer(run, text, attachments)) + await self._unanswered(run, None)

    async def send(self, send: ops.Send) -> str:
        _check(send)
        attachments = attachments_of(send.attachments)
        is_answer = send.topic is not None or send.question is not None
        if send.text is not None and not is_answer:
            if send.run is not None and send.id is None:
                return await self.steer(send.run, send.text, attachments)
            if _means_no(send.text):
                await self._check_no_answer(await self._runs_of(send), send.role, send.index)
            if send.session is not None and send.id is None:
                count = await self._sessions.messages.tell_all(
                    send.text, send.session, send.role, send.index, attachments
                )
                return _sent_to(count)
        to, topic, message = _recipient(send), send.topic, send.value if send.text is None else send.text
        asked = await self._question(send) if is_answer else None
        if asked and send.question is not None:
            topic = asked.topic
        elif send.question is not None and send.id is None:  # with an id, it may be a repeat of what closed it
            why = f"run {send.run} has no open question {send.question[:80]!r}{_on(topic)}, so nothing was sent"
            raise UsageError("not_waiting", f"{why}; `show` lists those that are open")
        if send.text is not None and is_answer and not (asked and await self._is_for_a_model(str(send.run), asked)):
            message = read_answer(send.text)
        try:
            await self._sessions.messages.send(
                to, message, send.id, _WITHIN, topic=topic, question=send.question, waits=False, attachments=attachments
            )
        except CallTimeout as late:
            raise BeamtreeError("busy", str(late)) from None
        if isinstance(to, Key):
            return f"sent {_in_words(message)} to {to}{_on(topic)}"
        return f"sent {_in_words(message)} to run {to}{_on(topic)}" + (
            "" if asked else await self._unanswered(to, topic)
        )

    async def resolve(self, resolve: ops.Resolve) -> str:
        run, action, is_given = resolve.id, resolve.action, resolve.value is not ops.Absent.ABSENT
        if is_given != (action == "result"):
            raise UsageError("bad_request", "the action result needs a value, even if null, and no other takes one")
        await self._sessions.commands.resolve(run, action, resolve.value if is_given else None, resolve.step)
        if is_given:
            return f"run {run} goes on, with {_in_words(resolve.value)} as the step's result"
        return f"run {run} goes on, and " + ("makes the call" if action == "retry" else "reuses the recorded result")

    async def _question(self, send: ops.Send) -> Waiting | None:
        """The open question that this would answer."""
        if send.run is None:
            return None
        for each in (await self._sessions.result(send.run)).waiting_for:
            if each.kind == "question" and send.question in (None, each.id) and send.topic in (None, each.topic):
                return each
        return None

    async def _unanswered(self, run: str, topic: str | None) -> str:
        """A message on the wrong topic is kept, so its sender would not otherwise learn that it answered nothing."""
        with suppress(BeamtreeError):  # it has been sent
            topics = [each.topic for each in (await self._sessions.result(run)).waiting_for if each.kind == "question"]
            if topics and topic not in topics:
                return f"; that does not answer its open question{_on(topics[0])}, which `show` prints"
        return ""

    async def _is_for_a_model(self, run: str, question: Waiting) -> bool:
        """A model understands "no, the blue one", so it gets the text as it was typed."""
        if question.topic is not None:
            return False
        report = await self._sessions.report(run)
        calls = (call for agent in report.agents if agent.key == question.key for call in agent.open_calls)
        return any(call.name == "ask_user" and _asks(call.arguments, question.prompt) for call in calls)

    async def _runs_of(self, send: ops.Send) -> list[str]:
        if send.run is not None:
            return [send.run]
        journal = self._sessions.directory.environment.journal.fail_fast
        return [each.id for each in await journal.runs(session=send.session, unfinished=True)]

    async def _check_no_answer(self, runs: Iterable[str], role: str | None = None, index: int | None = None) -> None:
        """Text with no topic is delivered as it is, so a no must not get to a question that has none either."""
        for run in runs:
            for each in (await self._sessions.result(run)).waiting_for:
                if each.kind != "question" or each.topic is not None:
                    continue
                asker = Key.parse(each.key)
                is_reached = role in (None, asker.role) and index in (None, asker.index)
                if is_reached and not await self._is_for_a_model(run, each):
                    [(_, command)] = remedies(run, each.model_dump())
                    why = "this text would answer an open question, and count as true, so nothing was sent"
                    raise UsageError("unclear_answer", f"{why}; use `{command}`")


def _means_no(text: str) -> bool:
    return _MEANS_NO.match(text) is not None


def read_answer(text: str) -> bool | str:
    """What a person's typed answer is sent as. Code will write `if await ctx.receive(...)`, and any text is true.

    So yes and no are booleans, and quotes keep text as it is. Other text that begins as a refusal does is refused.
    """
    bare = text.strip().lstrip("\ufeff")
    if not bare:
        raise UsageError("empty_message", "the answer is empty; type yes, no or some text")
    if (word := bare.rstrip(".! ").lower()) in _WORDS:
        return _WORDS[word]
    if len(bare) > 1 and bare[0] == bare[-1] == '"' and '"' not in bare[1:-1]:
        return bare[1:-1]
    if _means_no(bare):
        raise UsageError(
            "unclear_answer",
            f"{bare[:40]!r} looks like a no, but as text it would count as true, so nothing was sent; "
            "answer just no, or put double quotes around it to send the text",
        )
    return text


def attachments_of(uploads: Sequence[ops.Upload]) -> list[Attachment]:
    """Attachments from the form in which JSON carries them. Raises UsageError."""
    if not all("data" in each and "media_type" in each for each in uploads):
        raise UsageError("bad_attachment", "an attachment needs its data, as base64, and its media_type")
    return [Attachment(_decoded(each["data"]), each["media_type"], each.get("name", "")) for each in uploads]


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise UsageError("bad_attachment", "an attachment's data is not base64; encode the file's bytes") from None


def _check(send: ops.Send) -> None:
    if (send.text is None) == (send.value is ops.Absent.ABSENT):
        raise UsageError(
            "bad_request", "text is missing; add it" if send.text is None else "give text or value, not both"
        )
    if (send.session is None) == (send.run is None):
        raise UsageError(
            "bad_request", "session is missing; add it, or run" if send.run is None else "give session or run, not both"
        )
    if send.run is not None and (send.role is not None or send.index is not None):
        raise UsageError("bad_request", "role and index go with a session, not with a run")
    if send.question is not None and send.run is None:
        raise UsageError("bad_request", "a question belongs to a run; name the run")
    if None not in (send.session, send.role, send.index):
        _recipient(send)  # for its check of the key


def _recipient(send: ops.Send) -> Key | str:
    if send.run is not None:
        return send.run
    if send.session is None or send.role is None or send.index is None:
        why = (
            "a message with a topic, an id or a JSON value goes to one run or one agent; name the run or the whole key"
        )
        raise UsageError("bad_request", why)
    try:
        return Key(send.session, send.role, send.index)
    except ValueError as error:
        raise UsageError("bad_request", str(error)) from None


def _asks(arguments: str, prompt: str | None) -> bool:
    try:
        return bool(json.loads(arguments) == {"question": prompt})
    except ValueError:  # another call, which the model got wrong
        return False


def _on(topic: str | None) -> str:
    return "" if topic is None else f" on topic {topic}"


def _in_words(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "the text " * isinstance(value, str) + (text if len(text) <= _SHOWN else f"{text[: _SHOWN - 1]}…")


def _sent_to(agents: int) -> str:
    return f"sent to {agents} agent{'s' * (agents != 1)}"
