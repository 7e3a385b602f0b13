"""An unmodified `pykka.ThreadingActor` as a supervised child.

    ref = await start_child(supervisor, ChildSpec(Store, key, ("data.db",)))
    row = await ref.call(Store.read, 7)                             # runs on the actor's thread
    proxy = (await ref.call(PykkaActor.pykka_ref)).proxy()          # for other threads

A PykkaActor stands for it in the tree, and hands its mailbox to the thread one message at a time. The thread runs our
loop in place of pykka's, which hides a failed `on_start`, survives an exception under `ask`, and answers SystemExit
by stopping every pykka actor in the process.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextvars import copy_context
from functools import cache
from inspect import iscoroutinefunction
from time import monotonic
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, cast, overload

import pykka
from pykka._envelope import Envelope
from pykka.messages import _ActorStop

from actors._actor import Actor, attributes_of
from actors._exits import NORMAL, Reason, Refusal, Stop, summarize
from actors._handlers import WrongActor
from actors._log import log
from actors._mailbox import Handler
from actors._node import handler_name
from actors._process import CANCELLED_AGAIN, Process
from actors._pykka_inbox import Inbox, KernelMessage, Label
from actors._ref import Ref
from actors._virtual import real_work

T = TypeVar("T", bound=pykka.ThreadingActor)
T_co = TypeVar("T_co", bound=pykka.ThreadingActor, covariant=True)
P = ParamSpec("P")
R = TypeVar("R")

_NOT_STATE = ("actor_urn", "actor_inbox", "actor_stopped", "_actor_ref", "_create_actor_inbox")


class _Thread:
    """The pykka actor's whole life. Only `retire` is called from outside its thread."""

    def __init__(self, process: Process, cls: type[pykka.ThreadingActor], args: tuple[object, ...]) -> None:
        self.inbox = Inbox(process)
        self.ref: pykka.ActorRef[Any] | None = None
        self.actor: pykka.ThreadingActor | None = None
        self.running: object = cls.on_start
        self.reason = NORMAL
        self._process = process
        self._cls = cls
        self._args = args

    def run(self) -> None:
        self.inbox.reader = threading.get_ident()
        try:
            actor = self._construct()
            actor.on_start()
            while not actor.actor_stopped.is_set() and self._take_one(actor):
                pass
        except BaseException as error:
            self.reason = Reason.of(error)
        finally:
            self.retire()

    def retire(self) -> None:
        """Be dead to pykka's refs and registry, even while the thread is stuck."""
        if self.ref is not None:
            self.ref.actor_stopped.set()
            pykka.ActorRegistry.unregister(self.ref)
        self.inbox.close()

    def _construct(self) -> pykka.ThreadingActor:
        actor = self.actor = self._cls.__new__(self._cls)
        vars(actor)["_create_actor_inbox"] = lambda: self.inbox
        self._cls.__init__(actor, *self._args)
        if "actor_inbox" not in vars(actor):
            raise TypeError(f"{self._cls.__name__}.__init__ must call super().__init__()")
        self.ref = actor.actor_ref
        pykka.ActorRegistry.register(self.ref)
        return actor

    def _take_one(self, actor: pykka.ThreadingActor) -> bool:
        self.running = None
        if (envelope := self.inbox.get()) is None:
            return False
        message = envelope.message
        self.running = message.method if isinstance(message, KernelMessage) else Label(message)
        self._process.progress = monotonic()
        try:
            if isinstance(message, KernelMessage):
                self._call(actor, message)
            else:
                self._receive(actor, envelope)
        except BaseException as error:
            self._fail(actor, envelope, error)
            raise
        return True

    def _call(self, actor: pykka.ThreadingActor, call: KernelMessage) -> None:
        try:
            value = _as_overridden(call.method, self._cls)(actor, *call.args)
        except Refusal as refusal:
            self.inbox.on_loop(_settle, call.reply, None, refusal)
        else:
            self.running = None
            self.inbox.on_loop(_settle, call.reply, value, None)

    def _receive(self, actor: pykka.ThreadingActor, envelope: Envelope[Any]) -> None:
        reply = None
        if isinstance(envelope.message, _ActorStop):
            self.retire()
            actor.on_stop()
        else:
            try:
                reply = actor._handle_receive(envelope.message)
            except Refusal as refusal:
                self.inbox.reject(envelope, refusal, f"refused ({summarize(refusal)})")
                return
        if envelope.reply_to is not None:
            envelope.reply_to.set(reply)

    def _fail(self, actor: pykka.ThreadingActor, envelope: Envelope[Any], error: BaseException) -> None:
        already_stopped = actor.actor_stopped.is_set()
        self.retire()
        if envelope.reply_to is not None:
            # SystemExit and its like would end the asker's thread too.
            told = error if isinstance(error, Exception) else pykka.ActorDeadError(summarize(error))
            self.inbox.reject(envelope, told, "crashed")
        if already_stopped:
            return
        try:
            actor.on_stop() if isinstance(error, Stop) else actor.on_failure(type(error), error, error.__traceback__)
        except BaseException as second:
            log(logging.ERROR, "actor.cleanup_failed", key=self._process.name, exc_info=second)


def _as_overridden(method: Callable[..., object], cls: type) -> Callable[..., object]:
    """A message that names Base.method runs the subclass's override, as a method call would."""
    name = getattr(method, "__name__", "")
    if any(vars(base).get(name) is method for base in cls.__mro__):
        return cast("Callable[..., object]", getattr(cls, name))
    others: list[type] = [pykka.ThreadingActor]
    for other in others:  # It grows as we go.
        if vars(other).get(name) is method:
            raise WrongActor.of(method, cls)
        others += other.__subclasses__()
    return method


def _settle(reply: asyncio.Future[object], value: object, refusal: Refusal | None) -> None:
    if not reply.done():
        reply.set_result(value) if refusal is None else reply.set_exception(refusal)


class PykkaActor(Actor, Generic[T_co]):
    """What a Ref to a supervised pykka actor refers to."""

    trap_exit = True
    _pykka_class: ClassVar[type[pykka.ThreadingActor]]

    @classmethod
    def _handler_for_(cls, handler: Handler) -> Handler:
        """A plain method is sent to the thread."""
        return super()._handler_for_(handler) if iscoroutinefunction(handler) else _handler_for(handler)

    def __init__(self, *args: object) -> None:
        self._thread = _Thread(self.ref._process, self._pykka_class, args)
        self._ended = asyncio.Event()

    async def init(self) -> None:
        self.start_task(self._run_thread())
        await self._on_thread(lambda actor: None, (), is_cast=False)  # Answered once `on_start` has returned.

    async def pykka_ref(self) -> pykka.ActorRef[T_co]:
        """pykka's own ref to this incarnation, for `tell`, `ask` and `proxy` from any thread."""
        assert self._thread.ref is not None
        return self._thread.ref

    async def handle_exit(self, sender: Ref[Any] | None, reason: Reason) -> None:
        if reason != NORMAL:  # Exits are trapped only so that a shutdown runs `on_stop`.
            raise Stop(reason)

    async def terminate(self, reason: Reason) -> None:
        self._thread.inbox.post(Envelope(_ActorStop()))
        with real_work():
            await self._ended.wait()
        if reason.clean and not self._thread.reason.clean:
            raise Stop(self._thread.reason)

    def describe(self) -> Mapping[str, object]:
        facts: dict[str, object] = {"pykka_inbox": self._thread.inbox.size}
        if running := self._thread.running:
            facts |= {
                "status": "running",
                "on_thread": handler_name(running),
                "pykka_thread": self._thread.inbox.reader,
            }
        return facts

    def _state_(self) -> dict[str, object]:
        thread = getattr(self, "_thread", None)  # Its constructor may not have run yet.
        return {name: value for name, value in attributes_of(thread and thread.actor).items() if name not in _NOT_STATE}

    async def _on_thread(self, method: Callable[..., object], args: tuple[object, ...], *, is_cast: bool) -> Any:
        reply = asyncio.get_running_loop().create_future()
        self._thread.inbox.post(Envelope(KernelMessage(method, args, reply, is_cast)))
        with real_work():
            return await reply  # If the thread ends first, `_run_thread` interrupts this wait.

    async def _run_thread(self) -> None:
        process, life = self.ref._process, self._thread

        def run() -> None:
            life.run()
            life.inbox.on_loop(self._ended.set)

        # A daemon, so that a stuck one does not keep the interpreter from exiting.
        thread = threading.Thread(target=copy_context().run, args=(run,), name=process.name, daemon=True)
        thread.start()
        try:
            await self._ended.wait()
        except asyncio.CancelledError:
            # A thread cannot be killed. Outstaying the kernel's cancellation lists it as a zombie until it ends.
            life.retire()
            if (task := asyncio.current_task()) and task.cancelling() > 1:
                raise
            with real_work():
                await self._outstay()
        thread.join()
        process.interrupt(life.reason, life.running)

    async def _outstay(self) -> None:
        while not self._ended.is_set():
            try:
                await self._ended.wait()
            except asyncio.CancelledError as error:
                if error.args != (CANCELLED_AGAIN,):  # The loop is closing.
                    raise


@overload
def threaded(target: type[T], /) -> type[PykkaActor[T]]: ...  # type: ignore[overload-overlap]
@overload
def threaded(target: Callable[Concatenate[T, P], R], /) -> Callable[Concatenate[PykkaActor[T], P], Awaitable[R]]: ...
def threaded(target: Any, /) -> Any:
    """A pykka class as an Actor class, or its method as a handler. Only a type checker needs this said.

    `ChildSpec(threaded(Store))` and `ref.call(threaded(Store.read), 7)` do the same as without it.
    """
    return _class_for(target) if isinstance(target, type) else _handler_for(target)


@cache
def _class_for(cls: type) -> type:
    if not issubclass(cls, pykka.ThreadingActor):
        raise TypeError(f"{cls.__name__} is not a pykka.ThreadingActor")
    bases = tuple(_class_for(base) for base in cls.__bases__ if issubclass(base, pykka.ThreadingActor))
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_pykka_class": cls}
    return type(cls.__name__, bases or (PykkaActor,), names)


def _handler_for(method: Callable[..., object]) -> Handler:
    async def handler(actor: PykkaActor[Any], *args: object) -> Any:
        return await actor._on_thread(method, args, is_cast=actor.ref._process.call is None)

    handler.__qualname__ = handler_name(method)
    return handler
