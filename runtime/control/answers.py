"""The JSON that each operation answers with. Later versions may add fields, never drop them.

Keys are written `session/role/index`, durations are seconds, and moments are Unix time. Strings come from users,
models and tools as they are: whoever shows one must escape it.
"""

from __future__ import annotations

from typing import Any, Literal, NotRequired, TypedDict

Json = dict[str, Any]


class Failure(TypedDict):
    kind: str
    message: str


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: float


class Waiting(TypedDict):
    """Something that a run needs from a person: `runtime.durable.Waiting` as JSON."""

    kind: Literal["question", "outcome_unknown", "diverged"]
    id: str  # for `send`'s `question`, or `resolve`'s `step`
    key: str  # the agent's
    message: str  # in one line
    topic: str | None
    prompt: str | None  # in `runs` and `why`, only with `prompts`
    deadline: float | None
    call: str | None  # the recorded call; in `runs`, its arguments only with `prompts`
    instead: str | None  # the call that diverged code now makes
    result_schema: Json | None


class Result(TypedDict):
    """A run as it stands."""

    id: str
    session: str
    status: Literal["completed", "failed", "cancelled", "timed_out", "suppressed", "running", "waiting"]
    output: str | None
    error: Failure | None
    usage: Usage
    partial: str | None  # what there was of an answer, if the run did not complete
    members: list[Json]  # how each member of a team ended
    warnings: list[str]  # what the output lacks, or rests on
    approvals: list[Json]  # the tool calls that a "waiting" run waits on
    waiting_for: list[Waiting]  # and whatever else it needs from a person
    unread: list[Json]  # with `approvals`, the `text` and `run` of each message that may withdraw the request
    behind: str | None  # the run that it waits for in its session's queue
    joined: str | None  # the run that was given its task as a steer


class Report(Result):
    """A run with each of its agents, and its team's notes: `runtime.sessions.Report` as JSON."""

    task: str
    accepted_at: float
    finished_at: float | None
    agents: list[Json]
    notes: Json
    attachments: list[Json]  # references to those of its task and of the messages that it was sent
    origin: Json | None  # the `kind`, `run` and `step` that it is a retry or a fork of
    reruns: list[Json]  # its own retry and forks


class Origin(TypedDict):
    run: str
    kind: str  # "retry" or "fork"
    step: str | None  # where a fork cut


class RunSummary(TypedDict):
    id: str
    session: str
    status: str
    role: str | None
    team: str | None
    account: str | None
    accepted_at: float
    finished_at: float | None
    error: Failure | None
    usage: Usage | None  # so far
    waiting_for: list[Waiting]
    origin: Origin | None  # the run that it was made from
    task: NotRequired[str]  # only with `prompts`


class RunList(TypedDict):
    runs: list[RunSummary]  # newest first
    next: NotRequired[str]  # the `cursor` of the next page, if there is one


class DaySpending(TypedDict):
    account: str
    day: str  # in UTC, as 2030-01-31
    steps: int
    tokens: int
    cost: float
    seconds: float


class SpendingList(TypedDict):
    spending: list[DaySpending]  # the latest day first


class FileTexts(TypedDict):
    files: dict[str, str]  # by path


class Note(TypedDict):
    id: str
    text: str


class NoteList(TypedDict):
    notes: list[Note]  # oldest first


class Actor(TypedDict):
    """One row of a dump. An actor's own `describe()` may add fields."""

    key: str  # for one that has none, a stand-in: `_unnamed/Class/number`
    session: str
    role: str
    index: int
    parent: str | None  # its supervisor; a filter may have left that row out
    type: str  # its class
    status: str
    waiting_on: str | None  # in words
    idle: float  # since its last progress
    stuck: bool
    mailbox: int
    capacity: int
    dropped: int
    restarts: int
    last_exit: str | None
    handler: str | None  # the message that it is handling
    worker: NotRequired[str]  # in a cluster
    replica: NotRequired[str]  # the one that has it, if that is not the one asked
    waits_for: NotRequired[list[str]]  # the keys of those it waits for
    tasks_wait_for: NotRequired[list[str]]  # the keys of the users' actors that its tasks or tools wait for
    function: NotRequired[str]  # what a supervised task runs
    cpu: NotRequired[float]  # with top="cpu": the share of the time for which it computed on the event loop
    held: NotRequired[float]  # and the share for which it had the loop, computing or blocked
    described: NotRequired[Json]  # what a user's `describe()` gave under names that are taken here
    behind: NotRequired[str]  # for the coordinator of a queued run, which also has `run`: the run that it waits for
    abandoned: NotRequired[bool]  # a tool's thread that has outlived its call; it also has `tool` and `run`
    # Agents only:
    repeats: NotRequired[list[str]]  # its idempotent calls under way, which a kill or a restart would run again
    waits_for_person: NotRequired[bool]
    needs: NotRequired[str]  # from that person: approval, question, outcome_unknown or diverged
    unread: NotRequired[int]  # with an approval: how many messages the run has yet to read, or has queued behind it
    parked: NotRequired[bool]  # it has left memory, and this row is from the journal
    provider: NotRequired[str | None]  # during a model call
    pid: NotRequired[int]  # of its role's command, while that runs
    run: NotRequired[str]
    task_id: NotRequired[str]
    parent_key: NotRequired[str | None]  # the agent that delegated to it
    depth: NotRequired[int]
    layer: NotRequired[int]
    tokens: NotRequired[int]
    cost: NotRequired[float]
    tags: NotRequired[list[str]]  # "name=value"
    suppression: NotRequired[Json | None]
    todos: NotRequired[list[Json]]  # without `prompts`, each has only its id and status
    task: NotRequired[str]  # only with `prompts`


class Blockage(TypedDict):
    """Code that keeps the event loop from turning. `file` and `line` are the innermost that is no library's."""

    seconds: float
    actor: str | None  # None if the code is no actor's
    file: str
    line: int
    function: str
    stack: list[str]  # "file:line in function", outermost first


class Replica(TypedDict):
    """One of the runtimes that are alive on a PostgreSQL journal."""

    name: str
    host: str
    pid: int
    started_at: float
    draining: bool
    full: bool  # it has as many runs at work as it may
    sessions: int  # that it has open
    head: str | None  # in a cluster, the name of its head; the head has its own


class Tree(TypedDict):
    actors: list[Actor]  # in no promised order; `parent` makes the tree
    providers: list[Json]  # name, breaker, in_flight, queued, and the limits
    blocked: Blockage | None
    offline: bool  # read from the journal: these are the agents that a restart would resume
    parked_runs: NotRequired[int]  # that have left memory; `actors` has at most 1,000 of their agents
    needing_person: NotRequired[int]  # agents that wait for a person and are not stuck, so that `stuck` hides them
    restarts: NotRequired[int]  # since the runtime started, those of actors that have since ended included
    unanswered: NotRequired[list[str]]  # the workers, or the replica, whose actors are missing, since they are silent
    replica: NotRequired[str]  # on PostgreSQL, the one asked
    replicas: NotRequired[list[Replica]]  # all of them, that one included
    replicas_age: NotRequired[float]  # since it last heard of the others
    owner: NotRequired[str | None]  # the replica that has the session or the run asked for; left out if not known
    at: float  # offline, the journal's last entry


class Event(TypedDict):
    """`runtime.events.Event` as JSON."""

    type: str
    session: str | None
    run: str | None
    key: str | None
    task: str | None
    depth: int
    data: Json
    at: float
    seq: int | None


class EventList(TypedDict):
    events: list[Event]  # oldest first


class Explanation(TypedDict):
    chain: list[Actor]  # the actor asked about, whom it waits for, and so on down to the cause
    cause: str  # one sentence
    stack: list[str]  # where the last of the chain waits, outermost first
    events: list[Event]  # the chain's latest, oldest first
    waiting_for: list[Waiting]  # what the last of the chain needs from a person
    blocked: Blockage | None


class Message(TypedDict):
    kind: Literal["call", "cast", "signal"]  # a signal is a timer, a continuation, or the news of an exit
    handler: str
    args: list[str]
    caller: str | None


class Inspection(TypedDict):
    actor: Actor
    values: bool  # false if state and arguments show only as their types, as the runtime's own always do
    state: dict[str, str]
    messages: list[Message]  # the next to be handled, up to 100
    links: list[str]
    monitors: list[str]
    monitored_by: list[str]
    groups: list[str]
    timers: list[str]  # their handlers
    dead_letters: NotRequired[list[str]]  # of a durable actor
    tasks: list[str]


class Handled(Message):
    """One message of a trace."""

    at: float  # when it was begun
    seconds: float
    outcome: Literal["returned", "deferred", "refused", "raised"]
    result: str


class DeadLetter(TypedDict):
    """A message that nobody handled. Its arguments are left out, since they may hold prompts."""

    to: str
    handler: str
    reason: str
    at: float
    worker: NotRequired[str]  # in a cluster


class DeadLetterList(TypedDict):
    dead_letters: list[DeadLetter]  # oldest first


class Done(TypedDict):
    message: str  # what was done, in one line


class Transcript(TypedDict):
    """`runtime.sessions.Transcript` as JSON."""

    session: str
    turns: list[Json]  # each has run, status, error, abridged and messages
    earlier: int
    missing: int
    summary: str | None


class Fired(Done):
    id: str  # of the run
    started: bool  # else it is queued


class ScheduleOutcome(TypedDict):
    run: str
    status: str
    error: Failure | None
    finished_at: float


class ScheduleSkip(TypedDict):
    """Consecutive firings that started no run, by the ids that the first and the last would have had."""

    first: str
    last: str
    why: Literal["missed", "overlap", "queue_full"]


class Schedule(TypedDict):
    name: str
    when: str  # in words
    cron: str | None
    every: float | None
    timezone: str
    role: str | None
    team: str | None
    overlap: str
    missed: str
    next_at: float
    next_local: str  # the same moment in its time zone, as ISO 8601
    last: ScheduleOutcome | None  # of the latest run that has ended
    running: list[str]  # the ids of its unfinished runs, up to the latest 10
    queued: list[str]  # the ids of the firings that wait to start
    skipped: ScheduleSkip | None  # the latest
    trouble: Failure | None  # why it gets no further just now; it keeps trying


class ScheduleList(TypedDict):
    schedules: list[Schedule]
    firing: bool  # false if no runtime on the journal fires them, as a temporary one does not


class StepList(TypedDict):
    id: str
    status: str
    finished: bool
    cursor: int  # the `after` of the next request, for steps or for events
    more: bool  # the limit left some out
    reset: bool  # these take the place of all that earlier answers gave
    lacks: list[str]
    usage: Usage
    steps: list[Json]  # each has the fields of `runtime.steps.Step`


class Model(TypedDict):
    name: str
    kind: Literal["role", "team"]
    description: str


class ModelList(TypedDict):
    models: list[Model]
    default_model: list[str]  # for roles that name none, with its fallbacks; empty means the local model


class Condition(TypedDict):
    alive: bool  # the event loop turns
    ready: bool  # and new runs are accepted, and no actor has been dropped
    reason: str | None  # why not
    dropped: list[str]  # the keys of the actors that have run out of restarts
    temporary: bool  # a one-off command hosts it, and will leave when its own work is done
    pid: int
    uptime: float
    url: str | None  # where HTTP is served over TCP
    config: str | None  # the file that it was started with
    replica: NotRequired[str]  # its name, on PostgreSQL
    replicas: NotRequired[list[str]]  # the names of all, but for clusters' workers


class Exposition(TypedDict):
    text: str  # in Prometheus's text format
