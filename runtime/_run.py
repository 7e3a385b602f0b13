"""A handle on one run, and what `Runtime.runs` takes and gives."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

from runtime._attachment import Attachment
from runtime._moments import Moment
from runtime._settings import suggest
from runtime.calls import Limits
from runtime.durable import Action
from runtime.errors import UsageError
from runtime.events import DropStrategy, Event, EventBus, known_types
from runtime.sessions import Ending, Filters, Report, Result, Sessions

if TYPE_CHECKING:
    from runtime.steps import Steps


class Run:
    """A handle on a run. Dropping it, or cancelling a wait on it, leaves the run working."""

    def __init__(self, id: str, session: str, ending: Ending, sessions: Sessions, bus: EventBus) -> None:
        self.id = id
        self.session = session
        self._sessions = sessions
        self._bus = bus
        self._ending = ending  # it keeps the result, whatever retention does

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    async def result(self) -> Result:
        """Wait for the end. A run that failed is a result too; this raises if the runtime stops first.

        It raises `actors.Deadlock` in a tool or a body whose own run is ahead of this one in its session's queue.
        """
        self._ending.result = self._ending.result or await self._sessions.wait(self.id)
        return self._ending.result

    async def report(self) -> Report:
        """How it stands now, with each of its agents."""
        return await self._sessions.report(self.id)

    async def steps(self) -> Steps:
        """Every step that it has taken so far, in all its agents, as the journal has them."""
        from runtime.steps import read_steps

        return await read_steps(self._sessions.directory.environment.journal, self.id)

    def events(
        self,
        types: Iterable[str] | None = None,
        *,
        max_queue: int = 1000,
        drop_strategy: DropStrategy = "drop_oldest",
        after: int | str | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Its events until it has finished: from the first iteration on, or else those `after` an event's `seq`.

        With `after`, 0 is the start. Each committed event comes once and in order, with the text so far and whatever
        waits for a person. None is dropped, however slow the reader; a `gap` stands for what the journal has lost.

        While another replica has the run, only its committed events come, and each reply's text comes whole.
        """
        if after is None:
            return self._events_from_now(types, max_queue, drop_strategy)
        from runtime.streams import EventReader, follow

        wanted, directory = known_types(types), self._sessions.directory
        reader = EventReader(self.id, self.session, after, lambda event: event.type in wanted)
        return follow(
            reader, directory.environment.journal, self._bus.progress, lambda: directory.session(self.session)
        )

    async def _events_from_now(
        self, types: Iterable[str] | None, max_queue: int, drop_strategy: DropStrategy
    ) -> AsyncGenerator[Event, None]:
        with self._bus.subscribe(run=self.id, types=types, max_queue=max_queue, drop_strategy=drop_strategy) as events:
            if finished := await self._sessions.finished_event(self.id):
                if types is None or finished.type in types:
                    yield finished
                return
            self._sessions.directory.session(self.session)
            async for event in events:
                yield event

    async def steer(self, text: str, *, attachments: Sequence[Attachment] = ()) -> None:
        """Give it a further message, which its top-level agents read before their next step."""
        await self._sessions.messages.steer(self.id, text, attachments)

    async def send(
        self,
        message: object,
        *,
        topic: str | None = None,
        id: str | None = None,
        timeout: float | None = 5.0,
        attachments: Sequence[Attachment] = (),
    ) -> None:
        """As `Runtime.send`. If the run asks a question on that topic, this answers it."""
        await self._sessions.messages.send(self.id, message, id, timeout, topic=topic, attachments=attachments)

    async def resolve(self, action: Action, value: object = None, *, id: str | None = None) -> None:
        """Decide on a step whose outcome is unknown, or that the code no longer makes; `id` says which, if several.

        "result" makes `value` the step's result. "retry" lets the code's call run, although that may repeat an effect.
        "reuse" gives the recorded result to the call that the code now makes. Raises UsageError.
        """
        await self._sessions.commands.resolve(self.id, action, value, id)

    async def retry(
        self, *, model: str | None = None, timeout: float | str | None = None, limits: Limits | None = None
    ) -> Run:
        """A new run, in the same session, that keeps this one's finished work and does the rest.

        A run has one retry, so asking again gives that one. The options take the place of those that it was submitted
        with. Raises UsageError: "not_finished" or "nothing_to_retry".
        """
        from runtime import reruns

        return self._of(*await reruns.retry(self._sessions, self.id, model=model, timeout=timeout, limits=limits))

    async def fork(
        self,
        step_id: str,
        *,
        prompt: str | None = None,
        model: str | None = None,
        message: str | None = None,
        id: str | None = None,
        timeout: float | str | None = None,
        limits: Limits | None = None,
    ) -> Run:
        """A new run, in a new session, that keeps what came before that step. A repeated effect needs approval.

        `prompt` and `model` are for the role of the step's agent, and `message` is said to that agent. An `id` that
        names such a fork gives that one. Raises UsageError: "not_finished", "unknown_step" or "bad_step".
        """
        from runtime import reruns

        changes = {"prompt": prompt, "model": model, "message": message, "new_id": id}
        return self._of(*await reruns.fork(self._sessions, self.id, step_id, **changes, timeout=timeout, limits=limits))

    def _of(self, accepted: Result, ending: Ending) -> Run:
        return Run(accepted.id, accepted.session, ending, self._sessions, self._bus)

    async def cancel(self) -> Result:
        """End it and all its agents. If it has finished, its result stands."""
        return await self._sessions.cancel(self.id)

    async def approve(self, call_id: str | None = None, *, arguments: Mapping[str, object] | str | None = None) -> None:
        """Let a waiting tool call go ahead. `call_id` is needed only if several wait.

        `arguments`, a mapping or JSON text, take the place of all the call's own. If the tool would not take them, this
        raises UsageError, "bad_arguments", and the call goes on waiting.
        """
        await self._sessions.commands.decide(self.id, True, call_id, arguments=arguments)

    async def deny(self, call_id: str | None = None, *, reason: str = "") -> None:
        """Refuse a waiting tool call. The model reads the reason."""
        await self._sessions.commands.decide(self.id, False, call_id, reason)


class RunFilters(TypedDict, total=False):
    """The keyword filters of `Runtime.runs`."""

    status: str | Sequence[str]
    role: str | None
    team: str | None
    account: str | None
    error: str | None
    origin: str | None
    since: Moment | None
    until: Moment | None
    text: str | None


class RunPage(list[Run]):
    """One page of runs. `next` is the cursor of the following page, or None on the last.

    Runs that arrive meanwhile shift nothing.
    """

    def __init__(self, runs: Iterable[Run], next: str | None) -> None:
        super().__init__(runs)
        self.next = next


def filters_of(session: str | None, unfinished: bool, given: RunFilters) -> Filters:
    if unknown := given.keys() - RunFilters.__optional_keys__:
        remedy = suggest(min(unknown), RunFilters.__optional_keys__)
        raise UsageError("bad_request", f"runs have no filter {min(unknown)!r}; {remedy}")
    return Filters(session, unfinished, **given)
