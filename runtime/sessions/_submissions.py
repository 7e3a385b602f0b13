"""Accepting a run: checking its request, choosing its replica, and the commit."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from runtime._result import Result
from runtime.agents import OutputFormat, SessionFiles, Turn, check_name, turn_name
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import ACTOR_RUN, Accept, Put, RunRecord, Write
from runtime.replicas import new_name
from runtime.sessions._directory import Ending, RunDirectory
from runtime.sessions._events import run_accepted
from runtime.sessions._request import RunRequest
from runtime.sessions._result import request_of
from runtime.sessions._run import ROOT, Configuration, TaskRun
from runtime.sessions._shared_state import SharedState

_SETTLED_WITHIN = 5.0
_ANY_NUMBER = 2**31


class Submissions:
    """Accepts runs. `result` gives a run as it stands."""

    def __init__(
        self, directory: RunDirectory, shared_state: SharedState, result: Callable[[str], Awaitable[Result]]
    ) -> None:
        self._directory = directory
        self._shared_state = shared_state
        self._result = result
        self._services = services = directory.environment
        self._journal = services.journal.fail_fast
        self._replicas = services.replicas
        self._settle_there = self._replicas.calls.expose("settle", self._settle)
        self._accepting: dict[str, asyncio.Future[None]] = {}
        self._arrivals: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._last_arrival = 0.0

    async def submit(
        self, request: RunRequest, output: OutputFormat | None = None, *, along: Sequence[Write] = ()
    ) -> tuple[Result, Ending]:
        """Returns once the run is journalled. An id that the journal holds gives that run, whatever else is asked.

        `along` goes into the commit that accepts a new run.
        """
        on_busy = request.on_busy or self._directory.configuration().settings.on_busy
        if request.session is None or on_busy == "parallel":
            request = request.model_copy(update={"on_busy": None}) if request.on_busy else request
            return await self._submit(request, output, along)
        # Some requests take longer to check than others, and must not be overtaken meanwhile.
        async with self._arrivals.setdefault(request.session, asyncio.Lock()):
            result, ending = await self._submit(request.model_copy(update={"on_busy": on_busy}), output, along)
        if result.finished:
            return result, ending
        is_here = result.id in self._directory.runs
        with suppress(BeamtreeError):  # it is accepted
            if is_here or await self._journal.ahead_of(result.id):
                await self._wait_settled(result.id, result.session)
                if not is_here or ((run := self._directory.runs.get(result.id)) and run.ready):
                    return await self._result(result.id), ending
        return result, ending

    async def _wait_settled(self, id: str, session: str) -> None:
        """Wait until the run has its place in the queue, has flagged any approval, and has stored its files.

        The run is accepted, so a delay is no error.
        """
        with suppress(TimeoutError, BeamtreeError):
            async with asyncio.timeout(_SETTLED_WITHIN):
                if run := self._directory.runs.get(id):
                    await _settled(run)
                if not (run and run.ready) and (owner := await self._directory.other_owner(session)):
                    await self._settle_there(owner, id)

    async def _settle(self, id: str) -> None:
        await self._directory.act(id, _settled)

    async def _submit(
        self, request: RunRequest, output: OutputFormat | None, along: Sequence[Write]
    ) -> tuple[Result, Ending]:
        runs = self._directory.runs
        if request.id is not None:
            check_name("id", request.id)
            if request.id.startswith(ACTOR_RUN):
                raise UsageError("bad_request", f"ids that start with {ACTOR_RUN!r} are reserved; choose another")
            ending = self._directory.ending(request.id)
            record = None if request.id in runs else await self._journal.run(request.id)
            if accepting := self._accepting.get(request.id):
                try:
                    await asyncio.shield(accepting)
                except BeamtreeError as error:
                    if error.kind != "run_exists":  # else another replica was first
                        raise
                    return await self._submit(request, output, along)
            if known := runs.get(request.id) or record:
                return await self._rejoin(known, request, output), ending
        other = await self._admit(request)
        if held := self._directory.held.get(request.session or ""):
            await held.wait()
            return await self._submit(request, output, along)
        if request.id in runs:  # submitted twice at once
            return await self._submit(request, output, along)
        run = self._new_run(request, output)
        ending = self._directory.ending(run.id)
        ending.result = None  # of an earlier run with this id, which retention has removed
        try:
            await asyncio.shield(self._accept(run, along, other))
        except BeamtreeError as error:
            if error.kind == "busy":
                raise _refusal(error, run) from None
            if error.kind == "session_taken":
                raise UsageError(error.kind, error.message) from None
            if error.kind != "run_exists":
                raise
            return await self._submit(request, output, along)
        if request.files:
            await self._wait_settled(run.id, run.session)
        return Result(id=run.id, session=run.session, status="running"), ending

    async def _rejoin(self, known: TaskRun | RunRecord, request: RunRequest, output: OutputFormat | None) -> Result:
        if request.session not in (None, known.session):
            why = f"the id {known.id!r} belongs to a run of another session; ids are shared by all, so choose another"
            raise UsageError("id_taken", why)
        if request.account != await self.account_of(known):
            why = f"the id {known.id!r} belongs to a run of another account, or of none"
            raise UsageError("id_taken", f"{why}; ids are shared by all, so choose another")
        if isinstance(known, RunRecord) and known.finished_at is None and (output or not known.parked):
            await self._directory.adopt_unless_elsewhere(known)
        if output and (run := self._directory.runs.get(known.id)):
            run.output = output  # the journal holds the schema, but a class may have no import path
            if run.ready and (root := run.processes.get(ROOT)) and run.request.output_schema == output.schema:
                root.assignment = root.assignment.model_copy(update={"output": output})
        return await self._result(known.id)

    async def account_of(self, run: TaskRun | RunRecord) -> object:
        if isinstance(run, TaskRun) and hasattr(run, "request"):  # else it is yet to be read back
            return run.request.account
        return request_of(run if isinstance(run, RunRecord) else await self._directory.record(run.id)).get("account")

    async def _admit(self, request: RunRequest) -> str | None:
        """Check that it can be run. Returns the other replica that is to run it, unless this one is."""
        directory, config = self._directory, self._directory.configuration()
        request.check(limits := config.settings.limits)
        try:
            self._check_target(request, config)
            able = None
        except UsageError:
            is_lacking = not request.needs() <= set(self._replicas.own.offers)
            if not (is_lacking and (able := self._replicas.successor(request.needs()))):
                raise
        named = request.session
        if request.files:
            held = await self._shared_state.files(named) if named else SessionFiles({})
            held.admit(request.files, limits.file_chars_per_session)
        owner = await directory.other_owner(named) if named and named not in directory.sessions else None
        if self._services.drain.begun and not (able := self._replicas.successor(request.needs())):
            raise BeamtreeError("draining", "the runtime is stopping; submit the task again once it is back")
        if directory.parked + len(directory.waiting) >= limits.waiting_runs:
            why = f"{limits.waiting_runs:,} runs wait or sleep; decide or cancel some, or raise limits.waiting_runs"
            raise BeamtreeError("busy", why)
        other = owner or able
        if directory.place and not (other := other or directory.place(named)):
            raise BeamtreeError("busy", "no worker is up; `dump` shows what they wait for")
        if other:
            has_room = not ((replica := self._replicas.others.get(other)) and replica.full)
        else:
            has_room = directory.make_room(limits.active_runs)
        if not has_room:
            why = f"{limits.active_runs:,} runs are at work; try again soon, or raise limits.active_runs"
            raise BeamtreeError("busy", why)
        return other

    def _check_target(self, request: RunRequest, config: Configuration) -> None:
        for model in (models := request.models(config.settings, config.teams)):
            self._services.providers.check(model)
        if request.account is not None:
            self._services.providers.check_account(models, request.account)
        if request.role and not request.plan and (body := config.importable_body(request.role)):
            body.parse(request.task)

    def _new_run(self, request: RunRequest, output: OutputFormat | None) -> TaskRun:
        run = TaskRun(self._services, self._directory, request.id or new_name("r"), request.session or new_name("s"))
        run.accepted_at = self._last_arrival = max(self._services.clock.now(), self._last_arrival + 1e-6)
        run.take(request.model_copy(update={"arrived": run.accepted_at}), output)
        run.use(self._directory.configuration())
        run.fresh = run.checked = request.origin is None  # else it comes with entries
        return run

    def _accept(self, run: TaskRun, along: Sequence[Write], other: str | None) -> asyncio.Future[None]:
        """Queue the commit that accepts it. From then on it goes ahead, even if its submitter stops waiting."""
        request, blobs = run.request.stored_apart(run.id, run.session)
        run.request = request
        chosen_id, chosen_session = request.id is not None, request.session is not None
        accept = Accept(
            run.id, run.session, request.to_json(), chosen_id, _most_ahead(run), request.account, chosen_session,
            target=request.target,
        )  # fmt: skip
        writes: list[Write] = [accept, *blobs]
        if request.history:
            writes.append(Put(run.session, turn_name(1), Turn(brief=request.history).model_dump_json()))
        if other:
            writes.append(self._directory.ask_to_adopt(other, run.id, run.session))
        committed = self._accepting[run.id] = asyncio.ensure_future(self._journal.commit(None, *writes, *along))
        if not (chosen_session or other):
            self._directory.open_along(run.session, committed)
        committed.add_done_callback(partial(self._on_committed, run, other))
        self._directory.runs[run.id] = run
        return committed

    def _on_committed(self, run: TaskRun, other: str | None, committed: asyncio.Future[None]) -> None:
        del self._accepting[run.id]
        if committed.cancelled() or committed.exception() or run.left:
            return run.leave()
        self._services.bus.publish_nowait(run_accepted(run.id, run.session, run.request.target, run.accepted_at))
        if other and run.session not in self._directory.sessions:
            return run.leave()
        if other:  # that one may be at it already, and this one may lack its role
            run.fresh = run.checked = False
        self._directory.adopt(run.id, run.session)
        return None


async def _settled(run: TaskRun) -> None:
    while not (run.left or (run.is_placed and (run.is_queued or not run.request.files))):
        await run.changed.wait()


def _most_ahead(run: TaskRun) -> int | None:
    """How many runs may be ahead of it. As a cancel takes no slot in a mailbox, no full queue stops an interrupt."""
    if (on_busy := run.request.on_busy) is None:
        return None
    return {"reject": 0, "interrupt": _ANY_NUMBER}.get(on_busy, run.limits.queued_per_session)


def _refusal(busy: BeamtreeError, run: TaskRun) -> BeamtreeError:
    """The error for a busy session. Clients retry after "busy", so a refusal that they asked for has another kind."""
    if run.request.on_busy == "reject":
        why = 'on_busy is "reject"; wait for its result, or use "queue"'
        return BeamtreeError("session_busy", f"{busy.message}, and {why}")
    why = f"{run.limits.queued_per_session:,} more wait; try again later, or raise limits.queued_per_session"
    return BeamtreeError("busy", f"{busy.message}, and {why}")
