"""One pass of a piece of durable code: through its recorded steps, and on.

The code runs only inside `CodeScheduler.settle`. It is given one result at a time, in the order of their commits, and
settles after each. New work begins only once it has had every result that it asked for. Live and replay are the
same loop, so the code cannot tell them apart.
"""

from __future__ import annotations

import asyncio
import heapq
import math
import sys
import zlib
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any

from runtime._recorded import Raised, codec_of
from runtime._values import json_of
from runtime.durable._context import ProcessContext
from runtime.durable._entries import QuestionClosed
from runtime.durable._matching import StepMatcher
from runtime.durable._operation import Operation, is_final, leaves, rebuilt, step_of, unknown_outcome
from runtime.durable._questions import QuestionWriter, Undecided
from runtime.durable._scheduler import CodeScheduler
from runtime.durable._steps import Entry, StepChanged, StepRecord, StepStatus
from runtime.durable._waits import TIMER_SLACK, Waits
from runtime.errors import BeamtreeError, OutcomeUnknown, UsageError
from runtime.journal import Write

MAX_HISTORY_CHARS = 256_000_000
_WHOLE_CALL_CHARS = 16_000_000  # code may pass one large text to each of its steps
_RESULTS_PER_TURN = 200  # of the real loop, so that a long replay holds nobody up
_WORTH_PARKING = 5.0  # seconds
_UNKNOWN = "a crash interrupted it, and it was not repeated"


class OutOfTime(Exception):
    """The code was cancelled, and cannot clean up or has used its time for that."""


class Replay:
    """Runs the code once, and answers its operations from the record or by performing them.

    `timeout` bounds the time in which the code waits for no message, moment or person. Then it ends, cancelled.
    With `retried`, an exception of the code's own is a crash, so what it has under way is left for the next pass.
    """

    def __init__(self, context: ProcessContext[Any], scope: str, timeout: float | None, *, retried: bool) -> None:
        self.context = context
        self._retried = retried
        self.scope = scope
        self._state = context.process.state
        self._steps = self._state.own_steps()
        self._log = self._steps[scope]
        self._matcher = StepMatcher(self._log, salt := f"{context.process.id}\0{scope}")
        self._log.unreached = self._matcher.effects
        self._name = f"#replay/{scope}"
        self._wake = partial(context.wake, self._name)
        seed = zlib.crc32(f"{context.run.id_for_code}\0{salt}".encode())
        self._scheduler = CodeScheduler(seed, self._start_timer, self._wake)
        self._questions = QuestionWriter(str(context.process.key), scope)
        self._waits = Waits()
        self._requested: list[Operation] = []
        self._held: dict[Operation, None] = {}  # new effects, until every recorded one has been asked for
        self._running: dict[Operation, None] = {}
        self._cancelled: list[Operation] = []
        self._finished: list[tuple[Operation, str | Raised]] = []
        self._results: list[tuple[int, Operation | None]] = []  # a heap; None is the process's cancel
        self._entries: list[Entry] = []
        self._halt: BeamtreeError | None = None
        self._divergence = next((each.call_id for each in self._state.undecided(scope, "diverged")), None)
        self._old_questions = {id for id, asked in self._state.questions.items() if asked.question.scope == scope}
        self._to_ask: list[tuple[Operation, float | None]] = []
        self._unknown: dict[str, Operation] = {}
        self._cleanup: list[str] = []  # calls in `finally` and `except` blocks, since an outcome was unknown
        self._caught_up = self._closed = False
        self._time_left = math.inf if timeout is None else timeout
        self._cleaning_until: float | None = None

    # For the code

    async def request(self, operation: Operation, identity: str) -> Any:
        """The operation's result. Calls with the same name and `identity` are told apart by their order."""
        if not self._scheduler.is_running:
            why = "a Context works only in the code that was given it, and not inside a step; return a value instead"
            raise UsageError("inside_step", why)
        result = self._scheduler.loop.create_future()

        def deliver(value: object, error: Exception | None) -> None:
            if not result.done():
                result.set_result((value, error))

        operation.variables = copy_context()
        self._enter(operation, identity, deliver)
        if self._unknown and sys.exception():
            self._cleanup.append(operation.id)
        try:
            value, error = await result
        except asyncio.CancelledError:
            self._cancel(operation)
            raise
        if error is not None:
            raise error
        return value

    def _start_timer(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]:
        timer = Operation("timer", "timer", f"a timer of {seconds:g} s", codec_of(None), seconds=seconds)
        self._enter(timer, str(seconds), lambda *_: action())
        return partial(self._cancel, timer)

    def _enter(self, operation: Operation, identity: str, deliver: Callable[[Any, Exception | None], None]) -> None:
        if not self._closed:
            operation.id = self._matcher.claim(operation.name, identity, operation.type)
            operation.deliver = deliver
            self._old_questions.discard(operation.id)
            record = self._log.records.get(operation.id)
            if record and record.status == "ended":
                operation.done = True
                heapq.heappush(self._results, (record.ended, operation))
            else:
                self._requested.append(operation)

    def _cancel(self, operation: Operation) -> None:
        operation.cancelled = True
        if not (operation.done or self._closed):
            self._cancelled.append(operation)

    # For an operation's `perform`

    def begin(self, operation: Operation) -> Awaitable[None]:
        """Queue its intent, unless it began before. Await this before any effect outside the journal."""
        self.context.check_alive()
        if operation.id in self._log.open:
            return self.context.run.commit()
        return self.context.process.append(self._step(operation, "began"))

    def record_of(self, operation: Operation) -> StepRecord | None:
        """Its record, if it has begun and not ended."""
        return self._log.open.get(operation.id)

    # The loop

    async def run(self, code: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """The code's task, once it is done. Raises Undecided, OutOfTime, or what stopped an operation."""
        main = self._scheduler.start(code)
        try:
            if self._log.records:  # after an actor's crash, memory may be ahead of the journal
                await self.context.commit()
            await self._run(main)
            return main
        except (Undecided, BeamtreeError):
            await self._let_work_finish()
            raise
        finally:
            self._close()

    def _close(self) -> None:
        self._closed = True
        for operation in self._running:
            self._abandon(operation)
        self._scheduler.close()
        # These refer back to this. As cycles, parked runs would stay in memory until a full collection.
        self._waits = Waits()
        for operations in (self._requested, self._held, self._running, self._cancelled, self._unknown):
            operations.clear()
        for pairs in (self._finished, self._results, self._to_ask):
            pairs.clear()

    async def _run(self, main: asyncio.Task[Any]) -> None:
        while True:
            await self._give_results(main)
            if self._halt:
                raise self._halt
            if main.done():
                return await self._end(main)
            if self._cleaning_until and self._cleaning_until <= self.context.now() + TIMER_SLACK:
                self.context.check_may_work()
                raise OutOfTime
            if self._time_left <= TIMER_SLACK:
                return await self._withdraw_all()
            self._withdraw_cancelled()
            self._start_requested()
            if not await self._commit_results():
                self._check_not_diverged(ended=False)
                await self._wait()

    async def _give_results(self, main: asyncio.Task[Any]) -> None:
        given = 0
        while True:
            self.context.check_alive()
            if self._divergence and self._divergence not in self._state.questions:
                raise Undecided(None)
            if self._steps.cancelling and self._cleaning_until is None and not self.scope:
                self._cleaning_until = self.context.now() + self.context.run.cleanup_time
                heapq.heappush(self._results, (self._steps.cancelling[1], None))
                await self.context.commit()
                continue
            self._scheduler.settle()
            if not self._results or main.done():
                return
            if operation := heapq.heappop(self._results)[1]:
                self._give(operation, self._log.records[operation.id])
            else:
                main.cancel()
            if (given := given + 1) % _RESULTS_PER_TURN == 0:
                self._scheduler.settle()
                await asyncio.sleep(0)

    def _give(self, operation: Operation, record: StepRecord) -> None:
        assert operation.deliver is not None
        self._scheduler.time = max(self._scheduler.time, record.at - self._log.first_at)
        if operation.cancelled:
            return None
        if record.error:
            error = rebuilt(record.error, operation.id)
            if isinstance(error, OutcomeUnknown):
                self._unknown[operation.id] = operation
            return operation.deliver(None, error)
        try:
            value = operation.codec.decode(record.value or "null")
        except ValueError as error:
            raise self._questions.misfit(record, operation, error) from None
        return operation.deliver(value, None)

    def _withdraw_cancelled(self) -> None:
        cancelled, self._cancelled = self._cancelled, []
        for operation in cancelled:
            if not operation.done:
                self._withdraw(operation)

    def _withdraw(self, operation: Operation) -> None:
        """Stop an operation. An effect that has begun stays so, since nobody knows what it did."""
        self._held.pop(operation, None)
        self._waits.remove(operation)
        if operation in self._running:
            self._abandon(operation)
            del self._running[operation]
        self._close_question(operation.id)
        if (record := self.record_of(operation)) and (operation.on_cancel or not record.has_effect):
            if operation.on_cancel:
                operation.on_cancel(operation)
            self._entries.append(self._step(operation, "cleared"))

    def _abandon(self, operation: Operation) -> None:
        assert operation.task is not None
        operation.task.cancel()
        self.context.end_work(operation.task)

    def _start_requested(self) -> None:
        requested, self._requested = self._requested, []
        if self._held and not self._matcher.holds_up(next(iter(self._held)).name):
            requested, self._held = [*self._held, *requested], {}
        for operation in requested:
            record = self.record_of(operation)
            acts = operation.type in ("effect", "resumable", "receive")
            if acts and not (record or operation.cancelled) and self._matcher.holds_up(operation.name):
                self._held[operation] = None
            elif operation.perform is None:
                self._start_wait(operation, record)
            elif operation.cancelled:
                continue
            elif record and operation.type == "effect":
                self._finish(operation, unknown_outcome(operation, _UNKNOWN))
            else:
                self._check_room(operation)
                self._running[operation] = None
                assert operation.variables is not None
                operation.task = operation.variables.run(self.context.start_branch, self._perform(operation))
        if not (self._caught_up or self._matcher.effects):
            self._catch_up(ended=False)

    def _catch_up(self, *, ended: bool) -> None:
        """Once the code has every recorded effect and can ask for no more, clear the old code's waits and questions."""
        if divergence := self._divergence:
            self._divergence = None
            self._old_questions.discard(divergence)
            self._close_question(divergence)
        if ended or not self._may_ask_for_more():
            self._caught_up = True
            for record in self._matcher.unclaimed_waits():
                self._entries.append(
                    StepChanged(scope=self.scope, id=record.id, status="cleared", at=self.context.now())
                )
            for id in self._old_questions:
                self._close_question(id)

    def _may_ask_for_more(self) -> bool:
        """Whether the code has not settled, or changed code may have put a new step before recorded ones."""
        new = (each.type == "idempotent" or each.name in self._log.allowed for each in self._running)
        return bool(self._scheduler.ready) or any(new)

    def _start_wait(self, wait: Operation, record: StepRecord | None) -> None:
        if wait.cancelled:
            if wait.id not in self._log.records and wait.type != "receive":  # or a replay would match it to another
                self._entries.append(self._step(wait, "cleared"))
            return
        until = record.until if record else None
        if record is None:
            self._check_room(wait)
            until = None if wait.seconds is None or wait.seconds == math.inf else self.context.now() + wait.seconds
            self._entries.append(self._step(wait, "began", until=until, topic=wait.topic))
        self._waits.add(wait, until)
        if wait.prompt is not None:
            self._to_ask.append((wait, until))

    def _check_room(self, operation: Operation) -> None:
        log, most = self._log, self.context.run.max_history
        is_full = len(log.records) + len(self._running) + len(self._entries) >= most or log.chars > MAX_HISTORY_CHARS
        if is_full and operation.id not in log.records:
            size = f"{MAX_HISTORY_CHARS:,} characters" if log.chars > MAX_HISTORY_CHARS else f"{most:,} steps"
            why = f"the history of {self.context.process.key} has reached {size} (limits.history_steps)"
            raise BeamtreeError("history_limit", f"{why}; give work that never ends to a durable actor or a schedule")

    async def _perform(self, operation: Operation) -> None:
        assert operation.perform is not None
        try:
            outcome = await operation.perform(operation)
        except BeamtreeError as error:
            self._halt, operation.working = self._halt or error, False
        else:
            if operation in self._running:
                self._finish(operation, outcome)
        self._wake()

    def _finish(self, operation: Operation, outcome: str | Raised) -> None:
        operation.done = True
        self._finished.append((operation, outcome))

    async def _commit_results(self, *, with_waits: bool = True) -> bool:
        """Commit what is new; False if nothing is. A message goes first, so that nothing can cancel its receive."""
        if with_waits and self._waits:
            self._end_waits()
        if not (self._finished or self._entries):
            return False
        finished, self._finished, writes = self._finished, [], list[Write]()
        for operation, outcome in finished:
            ending = {"value": outcome} if isinstance(outcome, str) else {"error": outcome}
            self._entries.append(self._step(operation, "ended", **ending))
            self._close_question(operation.id)
            writes += operation.writes
            operation.writes = ()
        entries, self._entries = self._entries, []
        await self.context.commit_steps(entries, *writes)
        for operation, _ in finished:
            heapq.heappush(self._results, (self._log.records[operation.id].ended, operation))
            if operation.task:
                self.context.end_work(operation.task)
                del self._running[operation]
        return True

    def _end_waits(self) -> None:
        """End the waits that have their message or are due, and ask the questions of the others."""
        unread = self._state.unread
        if taken := self._waits.pop_receiver(unread):
            receive, message = taken
            receive.done = True
            self._finished.insert(0, (receive, message.text if message.is_json else json_of(message.text)))
        while due := self._waits.pop_due(self.context.now()):
            late = TimeoutError(f"{due.call} got no message in time") if due.type == "receive" else None
            self._finish(due, Raised.of(late) if late else "null")
        if not taken:
            for wait, until in self._to_ask:
                if wait in self._waits.questions:
                    self._entries.append(self._questions.prompt(wait, until))
            self._to_ask.clear()

    async def _wait(self) -> None:
        context, waits, began = self.context, self._waits, self.context.now()
        if self._scheduler.ready:
            return await asyncio.sleep(0)
        time_left = math.inf if waits.paused or self._state.questions else self._time_left
        until = min(waits.next_due(), self._cleaning_until or began + time_left)
        may_park = bool(waits or self._running) and self._cleaning_until is None
        if waits.paused or (waits and not self._running):
            since = next((asked.since for x in waits.questions if (asked := self._state.questions.get(x.id))), None)
            with context.waiting(*waits.describe(), since), context.run.long_wait(until - began >= _WORTH_PARKING):
                await context.wait_until_woken(self._name, until, may_park=may_park)
        else:
            await context.wait_until_woken(self._name, until, may_park=may_park)
        if time_left < math.inf and not (context.run.waits_long and context.process.awaited):  # a child may be paused
            self._time_left -= context.now() - began
        return None

    # Ending

    async def _end(self, main: asyncio.Task[Any]) -> None:
        error = None if main.cancelled() else main.exception()
        for leaf in leaves(error):
            if unknown := self._unknown.get(step_of(leaf) or ""):
                record, cleanup = self._log.records[unknown.id], filter(None, map(self._log.records.get, self._cleanup))
                made = [each for each in cleanup if each.has_effect and each.began > record.ended]
                raise self._questions.unknown(record, unknown, str(leaf), made)
        self._check_not_diverged(ended=True, error=error)
        if error and self._retried and not is_final(error):
            return await self._let_work_finish()
        return await self._withdraw_all()

    async def _withdraw_all(self) -> None:
        for operation in dict.fromkeys([*self._cancelled, *self._requested, *self._running, *self._waits]):
            if not operation.done:
                self._withdraw(operation)
        if not self._caught_up:
            self._catch_up(ended=True)
        await self._commit_results(with_waits=False)

    def _check_not_diverged(self, *, ended: bool, error: BaseException | None = None) -> None:
        """Raise Undecided if recorded effects are left over. Code that waits for a moment or a person may yet ask."""
        if not self._matcher.effects or (not ended and self._may_ask_for_more()):
            return
        if ended or self._held or (self._waits and self._waits.next_due() == math.inf and not self._waits.questions):
            now = f"raises {error!r:.200}" if error else "ends" if ended else "waits"
            raise self._questions.diverged(self._matcher.effects, next(iter(self._held), None), now)

    async def _let_work_finish(self) -> None:
        """Wait for the steps that have begun, so that stopping the code leaves no outcome unknown."""
        while self.context.alive:
            if not await self._commit_results(with_waits=False):
                if self._cleaning_until or self._steps.cancelling or not any(each.working for each in self._running):
                    break
                await self.context.wait_until_woken(self._name, may_park=False)

    # Entries

    def _step(self, operation: Operation, status: StepStatus, **fields: Any) -> StepChanged:
        if status == "began" or operation.id not in self._log.records:
            fields |= {"type": operation.type, "call": operation.call}
            if operation.whole_call and self._log.whole_call_chars + len(operation.whole_call) <= _WHOLE_CALL_CHARS:
                fields["whole_call"] = operation.whole_call
        return StepChanged(scope=self.scope, id=operation.id, status=status, at=self.context.now(), **fields)

    def _close_question(self, id: str) -> None:
        if id in self._state.questions:
            self._entries.append(QuestionClosed(call_id=id))
