"""The request of a model call, put together again from its agent's history and its run's blobs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from pydantic import BaseModel

from runtime import agents
from runtime.agents import History, StoredView, Turn, TurnGroup, View
from runtime.model import Message, Request
from runtime.steps._fold import AgentSteps, RunSteps
from runtime.steps._step import Step

M = TypeVar("M", bound=BaseModel)

_LOST = "The journal has lost parts of some requests; a backup may have them."


class Requests:
    """The requests of a run's model calls. It holds each message once, so its size follows the run's.

    Asking for an agent's requests in order folds its entries once.
    """

    def __init__(self, fold: RunSteps, blob: Callable[[str], Awaitable[bytes | None]]) -> None:
        self._fold = fold
        self._blob = blob
        self._loaded: dict[str, Any] = {}
        self._json: dict[str, bytes] = {}  # of foreign programs' requests, by hash
        self._loaded_up_to: dict[str, int] = {}
        self._histories: dict[str, History] = {}
        self._latest: dict[tuple[str, object], tuple[Step, Request]] = {}  # by agent and purpose

    async def load(self, steps: Iterable[Step]) -> None:
        """Read the blobs that `of` needs for these."""
        for step in steps:
            stream = self._fold.streams[step.agent]
            first, last = self._loaded_up_to.get(step.agent, 0), stream.calls.get(step.id, -1)
            for entry in stream.entries[first : last + 1]:
                if isinstance(entry, agents.Called):
                    await self._load_parts(entry)
                elif isinstance(entry, agents.ProgramAsked):
                    await self._load_json(entry)
            self._loaded_up_to[step.agent] = max(first, last + 1)

    def of(self, step: Step) -> Request | None:
        """A model step's request, or None if the journal lacks any part of it."""
        stream = self._fold.streams[step.agent]
        if (place := stream.calls.get(step.id)) is None or stream.is_damaged:
            return None
        entry = stream.entries[place]
        assert isinstance(entry, agents.Called)
        try:
            if isinstance(entry, agents.ProgramAnswered):
                from runtime.foreign import recorded_request

                return recorded_request(stream.exchanges, entry.exchange, self._json)
            rest: Request = self._loaded[entry.sent or ""]
            messages = self._messages(stream, place, entry)
        except LookupError:
            return None
        return rest.model_copy(update={"messages": messages, "max_output_tokens": entry.max_output_tokens})

    def changes_in(self, step: Step) -> dict[str, Any] | None:
        """As JSON, what differs from the request that it `follows`, of which it `keeps` so many messages."""
        before, place = self._fold.streams[step.agent].before.get(step.id), (step.agent, step.details.get("purpose"))
        last, request = self._latest.get(place, (None, None))
        old = before and (request if last is before else self.of(before))
        if (new := self.of(step)) is None:
            return None
        self._latest[place] = step, new
        if not (before and old):
            return {"follows": None, "keeps": 0, **new.model_dump(mode="json")}
        pairs = enumerate(zip(old.messages, new.messages, strict=False))
        keeps = next((n for n, (a, b) in pairs if a is not b and a != b), min(len(old.messages), len(new.messages)))
        changed = {name for name, value in new if name == "messages" or value != getattr(old, name)}
        rest = new.model_copy(update={"messages": new.messages[keeps:]})
        return {"follows": before.id, "keeps": keeps, **rest.model_dump(mode="json", include=changed)}

    def views(self) -> list[View]:
        """The views that have been loaded."""
        return [each for each in self._loaded.values() if isinstance(each, View)]

    def _messages(self, stream: AgentSteps, place: int, entry: agents.Called) -> tuple[Message, ...]:
        if entry.messages:
            history = self._history(stream, place + 1)
            seen = self._loaded[entry.view].conversation(history) if entry.view else []
            places = ((each, agents.place_in_conversation(each)) for each in history.sent_messages)
            return tuple(self._loaded[agents.sent_blob(each)] if n is None else seen[n] for each, n in places)
        if isinstance(entry, agents.Requested):
            return ()
        histories = [self._history(stream, place)]
        while earlier := self._fold.streams.get(histories[-1].started.assignment.continues or ""):
            histories.append(self._history(earlier, len(earlier.entries)))
        view: View = self._loaded[entry.view] if entry.view else agents.PLAIN
        return view.sent(histories[0], [(each, each.intended) for each in histories[1:]])

    def _history(self, stream: AgentSteps, length: int) -> History:
        """An agent's history after so many entries."""
        if (history := self._histories.get(stream.id)) is None or history.length > length:
            if not isinstance(started := stream.entries[0], agents.Started):
                raise LookupError(stream.id)
            history = self._histories[stream.id] = History(started)
        for entry in stream.entries[history.length : length]:
            history.add(entry, 0.0)
        return history

    async def _load_parts(self, entry: agents.Called) -> None:
        if entry.sent:
            await self._load(entry.sent, Request)
        for digest in entry.messages:
            if isinstance(digest, str) and agents.place_in_conversation(digest) is None:
                await self._load(agents.sent_blob(digest), Message)
        if entry.view and entry.view not in self._loaded and (view := await self._read(entry.view, StoredView)):
            groups = [await self._turns_in(each) for each in view.turns]
            if all(groups):
                turns = tuple(turn for group in groups for turn in group)
                self._loaded[entry.view] = View(turns, frozenset(view.omitted), view.text_only, view.gone)

    async def _turns_in(self, part: tuple[int, str] | str) -> tuple[tuple[int, Turn], ...]:
        """The turns of one blob, or none if it is gone."""
        if isinstance(part, str):
            return group.turns if (group := await self._load(part, TurnGroup)) else ()
        return ((part[0], turn),) if (turn := await self._load(part[1], Turn)) else ()

    async def _load_json(self, entry: agents.ProgramAsked) -> None:
        for digest in (each for each in (entry.frame, *entry.items) if isinstance(each, str)):
            if data := self._json.get(digest) or await self._blob(agents.sent_blob(digest)):
                self._json[digest] = data
            else:
                self._fold.lacks[_LOST] = None

    async def _load(self, name: str, model: type[M]) -> M | None:
        if name not in self._loaded and (value := await self._read(name, model)):
            self._loaded[name] = value
        return self._loaded.get(name)

    async def _read(self, name: str, model: type[M]) -> M | None:
        try:
            return model.model_validate_json(await self._blob(name) or b"")
        except ValueError:
            self._fold.lacks[_LOST] = None
            return None
