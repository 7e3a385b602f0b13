"""The run that a durable actor is. Nothing but the actor's own end finishes it, so retention leaves it alone."""

from __future__ import annotations

import asyncio
import logging
from functools import cache
from typing import Any

from actors import Actor
from actors.lowlevel import log
from registry import Key
from runtime import journal
from runtime._settings import parse_duration
from runtime._values import Failure, FinalStatus, json_of
from runtime.agents import AgentProcess, Assignment, History, Started, fold_run
from runtime.durable import Children, Coordinator, Noted, ProcessContext, RunState, unreadable
from runtime.durable_actors._handlers import fitting_handler
from runtime.durable_actors._process import ActorHost, ActorProcess
from runtime.durable_actors._program import ActorProgram
from runtime.durable_actors._records import ActorRecords
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Park, Rewind, RunRecord, Unpark, Waiter, Write
from runtime.sessions import ACTOR_RUN, Result, RunDirectory, RunRequest, TaskRun

_PROCESS = "0"
_IDS_KEPT = 1000
_RETRY_AFTER = 60.0


def request_for(key: Key) -> RunRequest:
    return RunRequest(task=f"Be the durable actor {key}.", role=key.role, session=key.session)


class ActorCoordinator(Coordinator):
    """The coordinator of a durable actor's run. It renews the run once the actor's process has ended."""

    _run: ActorRun

    async def main(self, context: ProcessContext[AgentProcess]) -> None:
        run = self._run
        await context.child(run.actor)
        run.stop_all("cancelled", Failure(kind="cancelled", message="the handler that asked for it ended first"))
        with Children(context, list(run.open)) as leaving:
            await leaving.join()
        run.renew()


class ActorRun(TaskRun):
    """A durable actor's run in memory. `renewed` says that it follows a renewal, and not a crash."""

    coordinator_class = ActorCoordinator
    forgets_calls = True
    actor: ActorProcess

    def __init__(self, directory: RunDirectory, host: ActorHost, id: str) -> None:
        self.key = Key.parse(id.removeprefix(ACTOR_RUN))
        super().__init__(directory.environment, directory, id, self.key.session)
        self.take(request_for(self.key), None)
        self.renewed = False
        self._runs, self._host = directory, host

    def restore(self, record: RunRecord | None, rows: list[journal.Entry]) -> RunState:
        assert record is not None
        self.accepted_at = self.environment.clock.now()
        if account := self.store.values.get(journal.ACCOUNT):  # its asks are for whoever has its session
            self.request = self.request.model_copy(update={"account": account})
        self.use(self._runs.configuration())
        own, histories = fold_run(rows)
        try:
            self._records = ActorRecords(own.notes)
        except ValueError as error:
            raise unreadable(self.id, "a record", error) from None
        self.add_agents(histories or [History(self._started())])
        if not self.actor.state.length:
            self.actor.append(self._started())
        self.actor.interrupted &= not (self.renewed or record.parked)
        self.open_budgets()
        return own

    def new_agent(self, key: Key, history: History, parent: AgentProcess | None) -> AgentProcess:
        if history.started.assignment.id != _PROCESS:
            return super().new_agent(key, history, parent)
        if key != self.key:
            self.store.free_key(key)
            raise UsageError("key_taken", f"another actor has the key {self.key}; stop it, or rename one of them")
        self.actor = ActorProcess(self, key, history, self._host, self._records)
        return self.actor

    def actor_class(self, process: AgentProcess) -> type[Actor]:
        return _program_named(self.actor.class_name) if process is self.actor else self.process_class

    def readers(self, topic: str | None = None) -> tuple[list[AgentProcess], bool]:
        return super().readers(topic)[0], False

    def halt(self, status: FinalStatus, why: str) -> asyncio.Future[None]:
        """A cancel is of the current message, and not of the actor."""
        if self.ready:
            self.actor.stop(status, Failure(kind=status, message="an operator cancelled it"))
        return self.commit()

    # Leaving memory

    def park(self) -> bool:
        if not self.ready or self.actor.records.outbox:
            return False
        if self.actor.records.is_blank:
            self.actor.end_for_renewal()
            return False
        is_idle = not self.actor.records.mailbox
        if not super().park():
            return False
        if is_idle and self.actor.written:
            self.commit(*self._rewritten())
        return True

    def renew(self) -> None:
        """Once its processes have closed. It leaves memory, and is read back from a history that is short again."""
        writes = self._rewritten()
        if self.actor.records.is_blank:
            ended = Result(id=self.id, session=self.session, status="completed", output="")
            return self.conclude("completed", *writes, self.finish(ended))
        self.ready = False
        return self.root.end("renewed", self.commit(*writes))

    def leave(self, how: str | None = None) -> None:
        goes_on = how == "renewed" and not (self.left or self.environment.drain.begun)
        super().leave(how)
        vars(self).pop("actor", None)  # they refer to each other, and collecting cycles is slow
        if goes_on and isinstance(successor := self._runs.adopt(self.id, self.session), ActorRun):
            successor.renewed = True

    def abort(self, error: Failure) -> None:
        """Any other run would fail. This one keeps what it has, and is tried again."""
        if self.store.lost or self.root.ended:
            return
        log(logging.ERROR, "actor.set_aside", key=str(self.key), kind=error.kind, cause=error.message)
        now = self.environment.clock.now()
        self.ready, self.wake_at = False, now + _RETRY_AFTER
        facts = {"status": "failed", "waiting_on": error.message, "run": self.id, "idle": 0, "waits_for": [], "at": now}
        waiter = Waiter(str(self.key), self.key.role, None, json_of({**facts, "mailbox": 0, "capacity": 0}))
        committed = self.store.commit(Park(self.id, self.wake_at, (waiter,)), self.store.count_parked(1))
        self.fault = error
        for process in (self.root, *self.open):
            process.end("parked", committed)

    def failure(self, error: Failure) -> Write:
        return Unpark(self.id)

    def _rewritten(self) -> list[Write]:
        """The writes that replace its history. Its processes have ended, so their states serve only to number these."""
        actor, root = self.actor, self.root
        root.state, actor.state = RunState(), History(started := self._started())
        notes = [root.write(Noted(name=name, value=text)) for name, text in actor.records.notes()]
        try:
            since = self.environment.clock.now() - parse_duration(self._host.class_at(self.key).keep_ids)
        except UsageError:
            since = 0.0
        return [Rewind(self.id, since, _IDS_KEPT), actor.write(started), *notes]

    def _started(self) -> Started:
        assignment = Assignment(id=_PROCESS, role=self.key.role, task=self.request.task)
        return Started(assignment=assignment, index=self.key.index, after_turn=0)


def misfit_of(run: TaskRun) -> Failure | None:
    """The first reason why the code as it is now cannot take an actor's state, or a message that the actor holds."""
    assert isinstance(run, ActorRun)
    actor, records = run.actor, run.actor.records
    try:
        cls, _ = actor.read()
        for message in (*records.mailbox.values(), *(each.message for each in records.timers.values())):
            fitting_handler(cls, message)
        for each in records.outbox.values():
            fitting_handler(actor.host.class_at(Key.parse(each.to)), each.message)
    except BeamtreeError as error:
        about = "it holds a message, but " if error.kind == "bad_message" else ""
        return Failure(kind=error.kind, message=about + error.message)
    return None


@cache
def _program_named(name: str) -> type[Actor]:
    """So that `dump` and crash reports name the user's class."""
    namespace: dict[str, Any] = {"__module__": ActorProgram.__module__}
    return type(name, (ActorProgram,), namespace)
