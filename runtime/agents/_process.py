"""An agent as a durable process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from registry import Key
from runtime._attachment import Attachment
from runtime._on_busy import OnBusy
from runtime._values import Failure, FinalStatus
from runtime.agents._assignment import Outcome
from runtime.agents._body import Body
from runtime.agents._entries import Finished
from runtime.agents._file_use import Versions
from runtime.agents._history import History
from runtime.agents._role import Role, is_code
from runtime.agents._store import SessionStore
from runtime.calls import Limits, Links, ModelCall
from runtime.durable import Cancelling, Process, ProcessOwner, Waiting
from runtime.errors import UsageError
from runtime.events import Event, EventType
from runtime.journal import Write
from runtime.subsumption import SuppressionInfo

_UNDEFINED = Role()


@dataclass(frozen=True, slots=True)
class RunSettings:
    """The settings that a reload replaces. A run keeps those that it began with."""

    roles: Mapping[str, Role]
    limits: Limits
    model: tuple[str, ...]
    search_path: Path | None = None
    instructions: str = ""
    data: dict[str, Any] | None = None
    middleware: Callable[[Iterable[str]], Links] | None = None
    """Gives an agent's, for the roles from the top down to its own. None if there is none at all."""
    on_busy: OnBusy = "parallel"
    account: str | None = None
    account_limits: Limits | None = None
    """The `*_per_day` that this run holds its account to."""
    secret_variables: frozenset[str] = frozenset()
    """Those that the config names for its keys, which no command is given."""


class _AgentOwner(ProcessOwner, Protocol):
    """What an agent needs of its run."""

    settings: RunSettings
    processes: dict[str, AgentProcess]

    def body_of(self, role: str, *, replayed: bool = False) -> Body | None: ...


class _CallOwner(Protocol):
    """What an agent needs of the context that has a model call under way."""

    def write_cut_short(self, call: ModelCall, error: Failure) -> list[Write]: ...


class AgentProcess(Process):
    """One agent, which outlives the crashes of its actor.

    Attributes:
        begun: The tool calls that may have had an effect. An intent whose tool never began is not among them.
        answered: Its answer is final, so a further message would go unread.
        open_calls: Its model calls that are under way. They have no entry until they end, which saves a commit.
    """

    run: _AgentOwner
    store: SessionStore
    open_calls: tuple[tuple[_CallOwner, ModelCall], ...] = ()

    def __init__(
        self, run: _AgentOwner, store: SessionStore, key: Key, history: History, parent: AgentProcess | None
    ) -> None:
        super().__init__(run, store, history.started.assignment.id, key, history, parent)
        self.history = history
        self.assignment = history.started.assignment
        self.name = f"{key.role}/{key.index}"
        self.begun = set(history.intended)
        self.answered = self.announced = False

    @property
    def role(self) -> Role:
        """Its role, or a plain one if that is no longer defined. No agent is started with such a one."""
        return self.run.settings.roles.get(self.assignment.role, _UNDEFINED)

    @property
    def level(self) -> int:
        """Its role's level, or its parent's if that is lower."""
        return min(each.role.level for each in self.lineage())

    def continued(self) -> list[AgentProcess]:
        """The agents whose work it takes up, the latest first."""
        agents = [self]
        while earlier := self.run.processes.get(agents[-1].assignment.continues or ""):
            agents.append(earlier)
        return agents[1:]

    @property
    def capacity(self) -> int:
        return self.role.mailbox

    @property
    def accepts_messages(self) -> bool:
        return not (self.ended or self.answered) and (not is_code(self.role) or self.is_workflow)

    @property
    def is_code(self) -> bool:
        """Whether a body or a command takes the place of its model loop."""
        return is_code(self.role)

    @property
    def is_workflow(self) -> bool:
        """Whether its role's body is durable code, or was when it made its steps."""
        if (steps := self.history.steps) and "" in steps and steps[""].records:
            return True
        with suppress(UsageError):
            return bool((body := self.run.body_of(self.key.role)) and body.is_durable)
        return False

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """References to the attachments of its task, and of the messages that it has read."""
        if not (sent := self.history.attachments):
            return self.assignment.attachments or ()
        read = Counter(sent) - Counter(each for message in self.history.unread for each in message.attachments)
        return tuple(dict.fromkeys((*(self.assignment.attachments or ()), *read)))

    def task_for(self, body: Body) -> object:
        told = (message.text for message in self.history.messages if message.role == "user")
        parts = [self.assignment.context, self.assignment.task, *told]
        return body.parse(self.assignment.task) if body.model else "\n\n".join(filter(None, parts))

    @property
    def models(self) -> tuple[str, ...]:
        named = (each.assignment.model or each.role.model for each in self.lineage())
        return next(filter(None, named), self.run.settings.model)

    def suppression(self) -> SuppressionInfo | None:
        return self.store.suppressions.covering(each.name for each in self.lineage())

    def suppressed(self) -> Failure | None:
        if held := self.suppression():
            return Failure(kind="suppressed", message=f"suppressed by {held.suppressor_id}: {held.reason}")
        return None

    def working_suppressors(self) -> list[AgentProcess]:
        """The agents that may yet release it. None, unless all are at work in this run and none waits for it."""
        suppressors = []
        for origin in self.store.suppressions.origins(each.name for each in self.lineage()):
            other = self.run.processes.get(origin.removeprefix(f"{self.run.id}/"))
            if other is None or other.ended or other.waits_for(self):
                return []
            suppressors.append(other)
        return suppressors

    def source_of_tools(self) -> frozenset[object]:
        """A value that is equal for two agents that have the same tools."""
        sources: set[object] = set()
        for each in self.lineage():
            if each.assignment.only_tools is not None:
                sources.add(each.assignment.only_tools)
            if each.role.tools or each.role.files:
                sources.add(each.key.role)
            if each.role.tools is not None:
                break
        return frozenset(sources)

    @property
    def can_read_files(self) -> bool:
        for each in self.lineage():
            if each.assignment.only_tools is not None and "read_file" not in each.assignment.only_tools:
                return False
            if each.role.files or each.role.tools is not None:
                return each.role.files
        return False

    def known_files(self) -> Versions | None:
        return self.history.files.known(self.history.replies) if self.history.files else None

    @property
    def outcome(self) -> Outcome:
        assert self.history.outcome is not None
        return self.history.outcome

    def visible_outcome(self) -> Outcome:
        """The outcome as others may use it: an answer is left out while its agent is suppressed."""
        if self.outcome.status == "completed" and (held := self.suppressed()):
            hidden = {"status": "suppressed", "output": None, "summary": None, "error": held}
            return self.outcome.model_copy(update=hidden)
        return self.outcome

    def children_outcomes(self) -> list[Outcome]:
        return [child.visible_outcome() for child in self.children if child.history.outcome]

    def stop(self, status: FinalStatus, error: Failure) -> None:
        """End it without an answer. A workflow that is cancelled or times out is told so, and first cleans up."""
        if self.ended:
            return None
        if (steps := self.history.steps) is not None:
            at_work = not (self.answered or self.blocked_by or self.history.answer)
            if status in ("cancelled", "timed_out") and at_work and self.is_workflow:
                if not steps.cancelling:
                    self.append(Cancelling(status=status, error=error))
                return self.activity.wake() if self.activity else None
            status, error = (
                (steps.cancelling[0].status, steps.cancelling[0].error) if steps.cancelling else (status, error)
            )
        if status == "suppressed":
            return self.conclude(status, error=error)
        lapsed = self.store.suppressions.lapse(f"{self.run.id}/{self.id}")
        writes = self.store.announce_in(self, lapsed) if lapsed else []
        said = self.history.last_reply.message.text if self.history.last_reply else ""
        partial = "\n\n".join(filter(None, [said, self.found_by_subagents()]))
        return self.conclude(status, *writes, error=error, partial=partial or None)

    def finished_work(self, *, summarised: bool = False) -> str | None:
        """Its answer, or else all that it and those below it have finished, with its role."""
        outcome = self.history.outcome
        if self.suppression() or (outcome and outcome.status == "suppressed"):
            return None
        if outcome and outcome.output:
            return f"{outcome.role}: {(summarised and outcome.summary) or outcome.output}"
        partial = (not summarised and outcome and outcome.partial) or self.found_by_subagents(summarised=summarised)
        return partial and f"{self.key.role}, unfinished: {partial}"

    def found_by_subagents(self, *, summarised: bool = False) -> str:
        return "\n\n".join(filter(None, (child.finished_work(summarised=summarised) for child in self.children)))

    def conclude(self, status: FinalStatus, *also: Write, **fields: object) -> None:
        """End it, and commit its outcome with these `fields`."""
        about = {"id": self.id, "role": self.key.role, "key": str(self.key), "usage": self.history.usage}
        outcome = Outcome.model_validate({**about, **fields, "status": status})
        if self.open_calls:
            also += (*self.cut_short(outcome.error or Failure(kind="cancelled", message="its agent ended first")),)
        self.finish(status, self.append(Finished(outcome=outcome), *also))

    def cut_short(self, error: Failure) -> list[Write]:
        calls, self.open_calls = self.open_calls, ()
        return [write for caller, call in calls for write in caller.write_cut_short(call, error)]

    # Events

    def event(self, type: EventType, **data: object) -> Event:
        at = self.store.environment.clock.now()
        return Event(type, self.key.session, self.run.id, str(self.key), self.id, self.assignment.depth, data, at)

    def announce(self) -> Event:
        self.announced, parent_key = True, str(self.parent.key) if self.parent else None
        return self.event("agent_started", **self.assignment.event_data(parent_key, resumed=self.interrupted))

    def on_crash(self, restarting: bool) -> None:
        crashed = self.event("agent_crashed", reason=self.history.last_crash, restarting=restarting)
        self.store.environment.bus.publish_nowait(crashed)

    def on_question(self, waiting: Waiting) -> None:
        self.store.environment.bus.publish_nowait(self.event("question_asked", **waiting.model_dump()), lossless=True)

    def on_question_closed(self, id: str) -> None:
        self.store.environment.bus.publish_nowait(self.event("question_closed", id=id), lossless=True)

    def on_close(self) -> None:
        if self.history.outcome:
            data = self.outcome.event_data()
            if not self.announced:
                self.store.environment.bus.publish_nowait(self.announce(), lossless=True)
            self.store.environment.bus.publish_nowait(self.event("agent_finished", **data), lossless=True)
