"""All that a client can ask of a runtime, whether that is in this process, behind a socket or a cluster.

    tree = await runtime.perform(Dump(stuck=True))
    async with runtime.follow(Events(run="nightly")) as events:
        async for event in events:
            ...

An operation is plain data that names the type of its answer. Its route and its JSON follow from its class, so
transports list no operations. Failures are `BeamtreeError`, or `UsageError` for the caller's own mistake.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from runtime._on_busy import OnBusy
from runtime.control import answers

A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)

STUCK_AFTER = 10.0

Upload = Mapping[Literal["data", "media_type", "name"], str]
"""An attachment, whose `data` is base64. Its `name` is optional."""

Speaker = Literal["user", "assistant"]
Turn = tuple[Speaker, str] | tuple[Speaker, str, Sequence[Upload]]


class Absent(Enum):
    """The default of an argument for which null is a value."""

    ABSENT = "absent"


class Operation(Generic[A_co]):
    """A request to a runtime. `name` is its route, and one that only `reads` may be sent as a GET."""

    name: ClassVar[str]
    reads: ClassVar[bool]
    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}

    def __init_subclass__(cls, *, name: str, reads: bool = False) -> None:
        super().__init_subclass__()
        cls.name, cls.reads = name, reads


class Operations(Protocol):
    """A runtime as its clients see it. Each method works from any thread's event loop."""

    async def perform(self, operation: Operation[A]) -> A:
        """Thousands may be in flight. Cancelling one ends the wait, and does not undo what it began."""

    def follow(self, events: Events) -> AbstractAsyncContextManager[AsyncIterator[answers.Event]]:
        """Every matching event from the moment of entry; a reader that falls behind gets a "gap" for those it lost.

        Following one run ends with its "run_finished", also if that is past. The run need not exist yet.
        """

    def trace(self, trace: Trace) -> AbstractAsyncContextManager[AsyncIterator[answers.Handled]]:
        """One actor's messages from the moment of entry, each once it has been handled."""


# These answer even while the event loop is blocked.


@dataclass(frozen=True)
class Dump(Operation[answers.Tree], name="dump", reads=True):
    """The actors and providers. One that has work, yet made no progress in `stuck_after` seconds, is stuck.

    With `top`, only the 20 actors that have the most of that, highest first. Measuring "cpu" takes a second.
    """

    session: str | None = None
    role: str | None = None
    run: str | None = None
    stuck: bool = False
    stuck_after: float = STUCK_AFTER
    prompts: bool = False
    top: Literal["cpu", "mailbox", "restarts"] | None = None


@dataclass(frozen=True)
class Why(Operation[answers.Explanation], name="why", reads=True):
    """What one actor waits for, down to the cause."""

    key: str
    prompts: bool = False


@dataclass(frozen=True)
class Inspect(Operation[answers.Inspection], name="inspect", reads=True):
    """One actor's state, queued messages, links and monitors. Without `prompts`, values show as their types."""

    key: str
    prompts: bool = False


@dataclass(frozen=True)
class Events(Operation[answers.EventList], name="events", reads=True):
    """The latest `limit` events, streamed text aside. No `types` means all. Also the filter that `follow` takes.

    With `after`, the events of one `run` since that `seq`, from the journal: the first `limit`, with their text.
    """

    session: str | None = None
    run: str | None = None
    key: str | None = None
    types: Sequence[str] = ()
    limit: int = 100
    after: int | None = None


@dataclass(frozen=True)
class DeadLetters(Operation[answers.DeadLetterList], name="dead-letters", reads=True):
    """The latest messages that nobody handled."""


@dataclass(frozen=True)
class Models(Operation[answers.ModelList], name="models", reads=True):
    """The roles and teams that can be given a task."""


@dataclass(frozen=True)
class Health(Operation[answers.Condition], name="health", reads=True):
    """Whether the runtime is alive, and ready for work."""


@dataclass(frozen=True)
class Metrics(Operation[answers.Exposition], name="metrics", reads=True):
    """The Prometheus metrics."""


# These need the event loop. While it is blocked they fail with "loop_blocked", except a Wait, which waits on.


@dataclass(frozen=True)
class Trace:
    """What `trace` takes. It ends at `count` messages, after `seconds`, or with that incarnation of the actor."""

    __pydantic_config__: ClassVar = Operation.__pydantic_config__

    key: str
    count: int = 100
    seconds: float = 60.0
    prompts: bool = False


@dataclass(frozen=True)
class Runs(Operation[answers.RunList], name="runs", reads=True):
    """The runs that pass all the filters, newest first. `cursor` is the `next` of the page before.

    `error` is an error's kind, and `origin` the run that they are retries or forks of. `since` and `until` bound the
    moment of acceptance, in Unix time or as in "2h" and "yesterday 22:00". `text` is looked for in any letter case.
    """

    session: str | None = None
    unfinished: bool = False
    limit: int = 50
    prompts: bool = False
    status: str | Sequence[str] = ()
    role: str | None = None
    team: str | None = None
    account: str | None = None
    error: str | None = None
    origin: str | None = None
    since: float | str | None = None
    until: float | str | None = None
    text: str | None = None
    cursor: str | None = None


@dataclass(frozen=True)
class Show(Operation[answers.Report], name="show", reads=True):
    """One run, with its delegation tree."""

    id: str


@dataclass(frozen=True)
class Steps(Operation[answers.StepList], name="steps", reads=True):
    """A run's steps: the first `limit` that are new or have changed `after` an earlier answer's `cursor`.

    Texts are cut to `chars`. With `requests`, each model call has its whole request; so has the one `step` asked for.
    With `changes`, each has what is new in its request, which is far less.
    """

    id: str
    after: int = 0
    agent: str | None = None
    step: str | None = None
    requests: bool = False
    changes: bool = False
    chars: int | None = None
    limit: int = 1000


@dataclass(frozen=True)
class Export(Operation[answers.Json], name="export", reads=True):
    """All that the journal has of a run, as the JSON that `runtime.testing.Recording` reads."""

    id: str


@dataclass(frozen=True)
class Files(Operation[answers.FileTexts], name="files", reads=True):
    """A session's files."""

    session: str


@dataclass(frozen=True)
class Transcript(Operation[answers.Transcript], name="transcript", reads=True):
    """The latest `limit` turns of a session's conversation, in order of arrival."""

    session: str
    limit: int = 1000


@dataclass(frozen=True)
class Forget(Operation[answers.Done], name="forget"):
    """Cancel a session's unfinished runs, and erase it and its forks. It is safe to send again."""

    session: str


@dataclass(frozen=True)
class Memory(Operation[answers.NoteList], name="memory", reads=True):
    """A role's notes: those that all sessions share, or those that it keeps within one."""

    role: str
    session: str | None = None


@dataclass(frozen=True)
class DeleteNote(Operation[answers.Done], name="delete-note"):
    """Delete one of the notes that `Memory` lists."""

    role: str
    id: str
    session: str | None = None


@dataclass(frozen=True)
class Spending(Operation[answers.SpendingList], name="spending", reads=True):
    """What one account or each has spent on the UTC days up to `until`, such as "2030-01-31", or today."""

    account: str | None = None
    days: int = 30
    until: str | None = None


@dataclass(frozen=True)
class Schedules(Operation[answers.ScheduleList], name="schedules", reads=True):
    """Each schedule in words, with its last outcome and its next firing."""


@dataclass(frozen=True)
class Fire(Operation[answers.Fired], name="fire"):
    """Fire a schedule now, under its rule for overlaps. Its timed firings stay as they are."""

    schedule: str


@dataclass(frozen=True)
class Submit(Operation[answers.Result], name="submit"):
    """Start a run, and answer once it is journalled. An `id` that the journal holds answers with that run."""

    task: str
    role: str | None = None
    team: str | None = None
    session: str | None = None
    id: str | None = None
    model: str | None = None
    plan: bool = False
    depth: int | None = None
    timeout: float | None = None
    history: Sequence[Turn] = ()  # the turns before `task`
    instructions: str = ""  # follows the role's prompt
    files: Mapping[str, str] | None = None  # texts by path, which go into the session
    data: Mapping[str, Any] | None = None  # `ctx.data`, which no model sees
    attachments: Sequence[Upload] = field(default=(), repr=False)
    on_busy: OnBusy | None = None  # if the session has an unfinished run; by default, as the config says
    account: str | None = None
    limits: Mapping[str, Any] | None = None  # keys of `[limits]`, which can only lower the runtime's


@dataclass(frozen=True)
class Retry(Operation[answers.Result], name="retry"):
    """Start a run that keeps a finished run's work and does the rest. A run has one retry, so this is safe to repeat.

    The options are those of `Submit`, and take the place of the original's.
    """

    id: str
    model: str | None = None
    timeout: float | None = None
    limits: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Fork(Operation[answers.Result], name="fork"):
    """Start a run, in a new session, that keeps what came before a step of a finished run."""

    id: str
    step: str
    prompt: str | None = None  # for the role of that step's agent
    model: str | None = None  # likewise
    message: str | None = None  # for that agent, at the cut
    new_id: str | None = None  # with one, this is safe to repeat
    timeout: float | None = None
    limits: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Wait(Operation[answers.Result], name="wait", reads=True):
    """A run's result once it has finished, or as it stands after `timeout` seconds."""

    id: str
    timeout: float | None = None


@dataclass(frozen=True)
class Cancel(Operation[answers.Result], name="cancel"):
    """End a run and all its agents."""

    id: str


@dataclass(frozen=True)
class Steer(Operation[answers.Done], name="steer"):
    """Give a working run a further message."""

    id: str
    text: str
    attachments: Sequence[Upload] = field(default=(), repr=False)


@dataclass(frozen=True)
class Send(Operation[answers.Done], name="send"):
    """Give a message to a run, or to the working agents of a session, to those of one role in it, or to one of those.

    The message is `text`, or any JSON `value`. Text with a `topic` or a `question` is a person's answer, in which yes
    and no are true and false. Only plain text with no `id` can go to several agents.
    """

    text: str | None = None
    session: str | None = None
    role: str | None = None
    index: int | None = None
    run: str | None = None
    value: Any = Absent.ABSENT
    topic: str | None = None
    question: str | None = None  # an id in `waiting_for`: the message answers that question, or is refused
    id: str | None = None  # one id is delivered once
    attachments: Sequence[Upload] = field(default=(), repr=False)


@dataclass(frozen=True)
class Resolve(Operation[answers.Done], name="resolve"):
    """Decide a step of a run whose outcome is unknown, or at which its code has diverged.

    "result" gives the step that `value`, "retry" runs it, and "reuse" gives a changed call the recorded one's result.
    """

    id: str
    action: Literal["result", "retry", "reuse"]
    value: Any = Absent.ABSENT
    step: str | None = None  # an id in `waiting_for`, if there are several


@dataclass(frozen=True)
class Approve(Operation[answers.Done], name="approve"):
    """Let a run's tool call go ahead. Any `arguments`, an object or its JSON text, take the place of all its own."""

    id: str
    call_id: str | None = None
    arguments: answers.Json | str | None = None


@dataclass(frozen=True)
class Deny(Operation[answers.Done], name="deny"):
    """Refuse a run's tool call. The model reads the reason."""

    id: str
    call_id: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class Suppress(Operation[answers.Done], name="suppress"):
    """Pause `target`, a "role" or a "role/index", for some of its session's turns. `run` is as in `Kill`."""

    session: str
    target: str
    reason: str = "paused by an operator"
    turns: int = 3
    run: str | None = None
    task_id: str | None = None


@dataclass(frozen=True)
class Release(Operation[answers.Done], name="release"):
    """End the suppressions of `target`."""

    session: str
    target: str


@dataclass(frozen=True)
class Kill(Operation[answers.Done], name="kill"):
    """End an actor at once. Its supervisor treats that as a crash. A dropped one is taken off the list.

    A key is used again once its agent has ended. With the `run`, and the `task_id`, of its row, this reaches no other.
    """

    key: str
    run: str | None = None
    task_id: str | None = None


@dataclass(frozen=True)
class Restart(Operation[answers.Done], name="restart"):
    """Stop an actor and all below it in good order, and start it again. Also starts one that was dropped.

    `run` and `task_id` are as in `Kill`.
    """

    key: str
    run: str | None = None
    task_id: str | None = None


@dataclass(frozen=True)
class Reload(Operation[answers.Done], name="reload"):
    """Read the config file again. A bad one is refused, and the old one stays."""


@dataclass(frozen=True)
class Stop(Operation[answers.Done], name="stop"):
    """Begin to drain and stop. Answers at once."""
