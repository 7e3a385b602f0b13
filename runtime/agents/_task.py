"""One agent's task: all that outlives the agent's crashes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

from registry import Key
from runtime._signals import Latch
from runtime.agents import _steps as steps
from runtime.agents._assignment import FinalStatus, Outcome
from runtime.agents._history import History
from runtime.agents._role import Role
from runtime.errors import BeamtreeError
from runtime.events import Event, EventType
from runtime.journal import Append, Write
from runtime.model import Failure
from runtime.subsumption import SuppressionInfo

if TYPE_CHECKING:
    from runtime.agents._crew import Crew

MAX_INBOX = 100
_UNDEFINED = Role()
_STATUS_OF: dict[str, FinalStatus] = {"cancelled": "cancelled", "timed_out": "timed_out", "suppressed": "suppressed"}


class AgentTask:
    def __init__(self, crew: Crew, history: History, *, written: int, started_at: float) -> None:
        self.crew = crew
        self.history = history
        self.assignment = history.started.assignment
        self.id = self.assignment.id
        self.key = Key(crew.session, self.assignment.role, history.started.index)
        self.started_at = started_at
        self.interrupted = written > 0
        """It was read back from the journal, and has begun no step since."""
        self.answered = False
        """Its answer is final, so a further message would go unread."""
        self.awaited: set[AgentTask] = set()
        self.awaited_by: set[AgentTask] = set()
        self.staffed = False
        self.ended = Latch()
        """Set once there is an outcome, whose commit is `final_commit`."""
        self.final_commit: asyncio.Future[None] | None = None
        self.closed = Latch()
        """Set once the outcome is durable and the agent has left the registry."""
        self._written = written

    @property
    def role(self) -> Role:
        """One that is no longer defined reads as a plain role. No agent is started with it."""
        return self.crew.roles.get(self.assignment.role, _UNDEFINED)

    @property
    def name(self) -> str:
        return f"{self.key.role}/{self.key.index}"

    @property
    def origin(self) -> str:
        return f"{self.crew.run}/{self.id}"

    @property
    def parent(self) -> AgentTask | None:
        return self.crew.tasks.get(self.assignment.parent or "")

    @property
    def leads(self) -> bool:
        """No working agent stands above it."""
        return self.parent is None or self.parent.history.outcome is not None

    def lineage(self) -> Iterator[AgentTask]:
        """This task, its parent, and so on to the root."""
        task: AgentTask | None = self
        while task:
            yield task
            task = task.parent

    @property
    def models(self) -> tuple[str, ...]:
        named = (task.assignment.model or task.role.model for task in self.lineage())
        return next(filter(None, named), self.crew.catalog.model)

    def suppression(self) -> SuppressionInfo | None:
        return self.crew.store.suppressions.covering(task.name for task in self.lineage())

    def suppressed(self) -> Failure | None:
        held = self.suppression()
        return (
            Failure(kind="suppressed", message=f"suppressed by {held['suppressor_id']}: {held['reason']}")
            if held
            else None
        )

    def heeded_outcome(self) -> Outcome | None:
        """The outcome as others may use it: an answer is left out while its agent is suppressed."""
        outcome = self.history.outcome
        if outcome and outcome.status == "completed" and (held := self.suppressed()):
            return outcome.model_copy(update={"status": "suppressed", "output": None, "summary": None, "error": held})
        return outcome

    def write(self, step: steps.Step, *also: Write) -> asyncio.Future[None]:
        """Queue a step, in one commit with the other writes, and apply it to the history."""
        append = Append(self.crew.run, self.id, self._written, step.model_dump_json())
        committed = self.crew.store.commit(append, *also)
        self._written += 1
        self.history.apply(step)
        return committed

    def log_fields(self) -> dict[str, object]:
        parent = str(self.parent.key) if self.parent else None
        return {"run": self.crew.run, "key": str(self.key), "parent": parent, "depth": self.assignment.depth}

    def event(self, type: EventType, **data: object) -> Event:
        return Event(type, self.crew.session, self.crew.run, str(self.key), self.id, self.assignment.depth, data)

    def finish(
        self,
        status: FinalStatus,
        *also: Write,
        output: str | None = None,
        summary: str | None = None,
        warning: str | None = None,
        error: Failure | None = None,
    ) -> None:
        """End the task, unless it has ended. Subagents that nobody else waits for are cancelled."""
        if self.history.outcome:
            return
        outcome = Outcome(
            id=self.id,
            role=self.key.role,
            key=str(self.key),
            status=status,
            output=output,
            summary=summary,
            partial=None if status in ("completed", "suppressed") else self._partial(),
            warning=warning,
            error=error,
            usage=self.history.usage,
        )
        store = self.crew.store
        if status not in ("completed", "suppressed") and (lapsed := store.suppressions.lapse(self.origin)):
            also += (store.announce(lapsed, self.crew.run),)
        self.final_commit = self.write(steps.Finished(outcome=outcome), *also)
        self.ended.set()
        for child in list(self.awaited):
            self.stop_awaiting(child)
            if not child.awaited_by:
                child.fail("cancelled", f"its parent {self.name} ended first")

    def fail(self, kind: str, message: str) -> None:
        self.finish(_STATUS_OF.get(kind, "failed"), error=Failure(kind=kind, message=message))

    def start_awaiting(self, child: AgentTask) -> None:
        self.awaited.add(child)
        child.awaited_by.add(self)

    def stop_awaiting(self, child: AgentTask) -> None:
        self.awaited.discard(child)
        child.awaited_by.discard(self)

    @property
    def can_hear(self) -> bool:
        return not (self.history.outcome or self.answered or self.role.body)

    def steer(self, text: str) -> asyncio.Future[None]:
        if len(self.history.inbox) >= MAX_INBOX:
            raise BeamtreeError("busy", f"{self.key} has {MAX_INBOX} unread messages; wait for its next step")
        return self.write(steps.Steered(text=text))

    def decide(self, call_id: str, *, approved: bool, reason: str) -> asyncio.Future[None]:
        self.crew.store.verdicts.notify()
        return self.write(steps.Decided(call_id=call_id, approved=approved, reason=reason))

    def _partial(self) -> str | None:
        """What was worth keeping: the last thing that it said, and what its subagents found."""
        said = self.history.last_reply.message.text if self.history.last_reply else ""
        outcomes = (child.heeded_outcome() for child in self.crew.children.get(self.id, ()))
        return "\n\n".join(filter(None, [said, *map(_found_by, filter(None, outcomes))])) or None


def _found_by(child: Outcome) -> str | None:
    if child.output:
        return f"{child.role}: {child.summary or child.output}"
    return child.partial and f"{child.role}, unfinished: {child.partial}"
