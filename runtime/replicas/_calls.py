"""Calls from one replica to another. The request and the reply are `Mail` in the journal, and a notice brings each.

A replica that is lost may or may not have done what it was asked. So a call must be safe to make again, as one with a
message's id is.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar, TypeVarTuple, cast, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from runtime._clock import Clock
from runtime._requests import Request, Requests
from runtime._serving import Serving
from runtime._signals import Latch
from runtime._values import Value, encodable
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import MAIL, MISSED, DropMail, Journal, Mail
from runtime.replicas._members import Members
from runtime.replicas._notices import Notices, commit_unawaited
from supervisors import Backoff

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

LOST = "replica_lost"
_MAY_BE_DONE = (LOST, "stopped", "journal_closed", "storage_unavailable")
_NOT_DONE = ("session_elsewhere", "draining")
_BACKOFF = Backoff(0.005, 0.5, jitter=0)
_AS_JSON = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")


class Elsewhere(BeamtreeError):
    """A session is not this runtime's to act on, and nothing was done. `replica` is the one to ask, if it is known."""

    def __init__(self, session: str, replica: str | None = None) -> None:
        why = f"another runtime has session {session!r} open, and nothing was done"
        super().__init__("session_elsewhere", f"{why}; the registry reaches only this one's agents, so use `send`")
        self.session = session
        self.replica = replica

    def __reduce__(self) -> Any:
        return type(self), (self.session, self.replica)


class _Envelope(Value):
    """The body of one `Mail`. Other versions read it, so a field may be added but never changed.

    `name` is the call's, or the kind of its error; `data` is its arguments or its result as JSON, or the message.
    """

    type: Literal["call", "cancel", "result", "error", "usage_error"]
    sender: str
    number: int
    name: str = ""
    data: str = ""


class _Sent(NamedTuple):
    """A call's recipient, and how many heartbeats there had been when it was made."""

    to: str
    heartbeats: int


class Remote(Generic[*Ts, R]):
    """A function that every replica has. Its arguments and its result cross as JSON, by its annotations."""

    def __init__(self, calls: ReplicaCalls, name: str, function: Callable[[*Ts], Awaitable[R]]) -> None:
        self._calls = calls
        self._name = name
        self._function = function

    async def __call__(self, replica: str, *args: *Ts) -> R:
        """Raises the function's BeamtreeError, or "replica_lost". Cancelling this cancels the function."""
        try:
            data = self._arguments.dump_json(args, warnings="error").decode()
        except ValueError as error:
            why = f"an argument of {self._name} has the wrong type, or is not UTF-8"
            raise UsageError("bad_request", f"{why}: {' '.join(str(error).split()):.300}") from None
        return self._result.validate_json(await self._calls.call(replica, self._name, data))

    async def serve(self, data: str) -> str:
        try:
            args = self._arguments.validate_json(data)
        except ValidationError:
            raise _unsupported(self._name) from None
        return self._result.dump_json(await self._function(*args)).decode()

    @cached_property
    def _arguments(self) -> TypeAdapter[tuple[*Ts]]:
        hints = get_type_hints(self._function)
        types = tuple(hints[name] for name in inspect.signature(self._function).parameters)
        return TypeAdapter(cast("Any", tuple)[types], config=_AS_JSON)

    @cached_property
    def _result(self) -> TypeAdapter[R]:
        return TypeAdapter(get_type_hints(self._function)["return"])


class ReplicaCalls:
    """The calls that this replica makes and serves. Use it on the runtime's loop.

    Attributes:
        direct: Ways to the `serve` of some replicas that need no mail, as a head has to its workers. By name.
    """

    def __init__(self, journal: Journal, clock: Clock, members: Members, notices: Notices) -> None:
        self._journal = journal
        self._clock = clock
        self._members = members
        self.direct: dict[str, Callable[[str, str], Awaitable[str]]] = {}
        self._exposed: dict[str, Remote[*tuple[Any, ...], Any]] = {}
        self._requests = Requests(self._withdraw, _stopped)
        self._serving = Serving(self._reply, "replicas.call_failed", lambda: replica_lost(members.own.name))
        self._known: set[str] = set()
        self._heartbeats = 0
        self._has_mail = Latch()
        members.on_heartbeat.append(self._after_heartbeat)
        for topic in (MAIL, MISSED):
            notices.listen(topic, lambda: self._has_mail.set())

    def expose(self, name: str, function: Callable[[*Ts], Awaitable[R]]) -> Remote[*Ts, R]:
        """Let the others call a function here. Returns the way to call theirs."""
        remote = self._exposed[name] = cast("Any", Remote(self, name, function))
        return cast("Remote[*Ts, R]", remote)

    def routed(self, name: str, function: Callable[[*Ts], Awaitable[R]]) -> Callable[[*Ts], Awaitable[R]]:
        """A function that raises Elsewhere, made into one that is done in whichever replica has the session."""
        remote = self.expose(name, function)

        def route(*args: *Ts) -> Awaitable[R]:
            return self.at_owner(lambda: function(*args), lambda owner: remote(owner, *args))

        return route

    async def at_owner(self, here: Callable[[], Awaitable[R]], there: Callable[[str], Awaitable[R]]) -> R:
        """Do `here`; if that raises Elsewhere, `there` on the session's owner; and so on while the session moves."""
        pause, in_doubt = 0.0, False
        while True:
            try:
                if self._members.shared and self._members.lease_term.is_overdue(self._clock):
                    await self._catch_up()
                return await here()
            except Elsewhere as error:
                owner = error.replica
            except BeamtreeError as error:
                if not (in_doubt and error.kind == "storage_unavailable"):  # a refusal would say that nothing was done
                    raise
                owner = None
            try:
                if owner is not None:
                    return await there(owner)
            except BeamtreeError as error:
                if self._requests.closed or error.kind not in (*_MAY_BE_DONE, *_NOT_DONE):
                    raise
                if error.kind == "draining" and not (in_doubt or self._could_be_taken_over()):
                    raise
                in_doubt |= error.kind in _MAY_BE_DONE
            await asyncio.sleep(pause := _BACKOFF.after(pause))

    async def _catch_up(self) -> None:
        """After a pause, memory may hold sessions that are others' by now, and would give wrong refusals."""
        await self._journal.fail_fast.commit(None)  # while storage is away, that is the answer
        await self._members.lease_term.wait_current(self._clock)

    def _could_be_taken_over(self) -> bool:
        return not self._members.own.draining or self._members.successor() is not None

    async def call(self, to: str, name: str, data: str) -> str:
        if not self._requests.closed and (direct := self.direct.get(to)):
            return await direct(name, data)
        with self._requests.open(_Sent(to, self._heartbeats)) as request:
            if to not in self._members.others:
                self._members.heartbeat_now()
            await self._journal.fail_fast.commit(None, self._mail(to, "call", request.number, name, data))
            return cast("str", await request.wait())

    async def serve(self, name: str, data: str) -> str:
        if (remote := self._exposed.get(name)) is None:
            raise _unsupported(name)
        return await remote.serve(data)

    async def read_mail(self) -> None:
        """Until cancelled."""
        while True:
            await self._has_mail.wait()
            self._has_mail = Latch()
            # Mail that waited out a pause may have been withdrawn.
            await self._members.lease_term.wait_current(self._clock)
            if mail := await self._journal.mail(self._members.own.name):
                commit_unawaited(self._journal, *(DropMail(each.to, each.id) for each in mail))
                self._has_mail.set()  # there may be more than one read gives
                for each in mail:
                    self._receive(_Envelope.model_validate_json(each.body))

    def close(self) -> None:
        self._serving.close()
        self._requests.close()

    def _receive(self, envelope: _Envelope) -> None:
        key = envelope.sender, envelope.number
        if envelope.type == "call":
            self._serving.start(key, envelope.name, partial(self.serve, envelope.name, envelope.data))
        elif envelope.type == "cancel":
            self._serving.withdraw(key)
        elif envelope.type == "result":
            self._requests.answer(envelope.number, envelope.data)
        else:
            error = UsageError if envelope.type == "usage_error" else BeamtreeError
            self._requests.answer(envelope.number, error(envelope.name, envelope.data))

    def _reply(self, key: tuple[str, int], outcome: str | BeamtreeError) -> None:
        to, number = key
        if isinstance(outcome, str):
            reply = self._mail(to, "result", number, data=outcome)
        else:
            type = "usage_error" if isinstance(outcome, UsageError) else "error"
            where = f" (on replica {self._members.own.name})" if outcome.kind == "internal" else ""
            reply = self._mail(to, type, number, outcome.kind, encodable(outcome.message + where))
        commit_unawaited(self._journal, reply)

    def _withdraw(self, request: Request[_Sent]) -> None:
        to, number = request.about.to, request.number
        commit_unawaited(self._journal, DropMail(to, self._mail_id("call", number)), self._mail(to, "cancel", number))

    def _after_heartbeat(self, lapsed: bool) -> None:
        """After a heartbeat. If this replica has lapsed, those that called it have asked another by now."""
        alive = self._members.others.keys()
        gone, self._known = self._known - alive, set(alive)
        self._heartbeats += 1
        self._has_mail.set()  # a listener that is cut off takes a while to find that out
        for sender, number in self._serving:
            if lapsed or sender in gone:
                self._serving.interrupt((sender, number))
        for request in self._requests:
            to, heartbeats = request.about
            # One that is not listed may have joined since this heartbeat was sent.
            if lapsed or to in gone or (to not in alive and self._heartbeats > heartbeats + 1):
                request.settle(replica_lost(to))
            elif to not in alive:
                self._members.heartbeat_now()

    def _mail(self, to: str, type: Any, number: int, name: str = "", data: str = "") -> Mail:
        envelope = _Envelope(type=type, sender=self._members.own.name, number=number, name=name, data=data)
        return Mail(to, self._mail_id(type, number), envelope.model_dump_json(exclude_defaults=True))

    def _mail_id(self, type: str, number: int) -> str:
        return f"{self._members.own.name}/{type}/{number}"


def replica_lost(replica: str) -> BeamtreeError:
    return BeamtreeError(LOST, f"runtime {replica} was lost, and this may or may not have taken effect")


def _stopped() -> BeamtreeError:
    return BeamtreeError("stopped", "the runtime stopped before the one that has the session answered")


def _unsupported(name: str) -> BeamtreeError:
    why = f"the runtime that has the session cannot take a {name!r} from this one"
    return BeamtreeError("version_mismatch", f"{why}; bring both to the same version of beamtree")
