"""The address of a durable actor."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar, TypeVarTuple, cast

from actors.lowlevel import CALL_TIMEOUT, send_blocking
from registry import Key
from registry.lowlevel import node_of
from runtime.agents import check_name
from runtime.durable import outside_a_step, running_durable_code
from runtime.durable_actors._handlers import handler_for
from runtime.durable_actors._records import ActorMessage, ActorReply
from runtime.errors import UsageError
from runtime.sessions import RunDirectory

A_co = TypeVar("A_co", covariant=True)
R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class _Actors(Protocol):
    """What an address needs of `DurableActors`."""

    directory: RunDirectory

    def class_at(self, key: Key) -> type[Any]: ...
    async def request(self, key: Key, message: ActorMessage, timeout: float | None) -> ActorReply | None: ...


class DurableVia(Generic[A_co]):
    """The address of a durable actor. Its first message starts the actor, and any later one wakes it.

    A message with an `id` takes effect once, so it is safe to send again after any error. Each method waits for room
    in the mailbox, and raises `actors.CallTimeout`, UsageError, or BeamtreeError: "draining", "stopped", "busy"
    or "storage_unavailable".
    """

    def __init__(self, actors: _Actors, key: Key, cls: type[A_co]) -> None:
        if not (isinstance(cls, type) and issubclass(found := actors.class_at(key), cls)):
            label = getattr(cls, "__name__", repr(cls))
            raise UsageError("bad_request", f"{key} is a {actors.class_at(key).__name__}, not a {label:.80}")
        self.key = key
        self._actors = actors
        self._cls = found
        self._node = node_of(actors.directory.environment.registry)

    def __repr__(self) -> str:
        return f"<DurableVia {self.key}>"

    async def call(
        self,
        handler: Callable[[A_co, *Ts], Awaitable[R]],
        /,
        *args: *Ts,
        id: str | None = None,
        timeout: float | None = CALL_TIMEOUT,
    ) -> R:
        """The handler's reply, once all that it did is in the journal; for a repeated `id`, the first reply.

        Also raises the handler's Refusal, and BeamtreeError: "dead_letter" or "unreadable_state".
        """
        return cast("R", await self._send(handler, args, id, timeout, waits=True))

    async def cast(
        self,
        handler: Callable[[A_co, *Ts], Awaitable[object]],
        /,
        *args: *Ts,
        id: str | None = None,
        timeout: float | None = CALL_TIMEOUT,
    ) -> None:
        """Returns once the message is in the journal."""
        await self._send(handler, args, id, timeout, waits=False)

    def call_blocking(
        self,
        handler: Callable[[A_co, *Ts], Awaitable[R]],
        /,
        *args: *Ts,
        id: str | None = None,
        timeout: float | None = CALL_TIMEOUT,
    ) -> R:
        """`call` for another thread, such as a blocking tool's."""
        return send_blocking(
            self._node, str(self.key), lambda: self.call(handler, *args, id=id, timeout=timeout), timeout
        )

    def cast_blocking(
        self,
        handler: Callable[[A_co, *Ts], Awaitable[object]],
        /,
        *args: *Ts,
        id: str | None = None,
        timeout: float | None = CALL_TIMEOUT,
    ) -> None:
        """`cast` for another thread."""
        send_blocking(self._node, str(self.key), lambda: self.cast(handler, *args, id=id, timeout=timeout), timeout)

    async def _send(
        self, method: object, args: tuple[object, ...], id: str | None, timeout: float | None, *, waits: bool
    ) -> object:
        if running_durable_code():
            raise outside_a_step("call or cast to an actor's address")
        if not isinstance(id, str | None) or not isinstance(timeout, int | float | None):
            raise UsageError("bad_request", f"an id is text, and a timeout seconds; not {id!r:.40} and {timeout!r:.40}")
        if id is not None:
            check_name("message id", id)
        handler, limits = handler_for(self._cls, method), self._actors.directory.configuration().settings.limits
        reply = await self._actors.request(
            self.key, handler.message(args, limits.task_chars, id=id, waits=waits), timeout
        )
        return reply and handler.result(reply)
