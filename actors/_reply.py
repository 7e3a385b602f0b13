"""A reply that a handler leaves for later."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any, Generic, TypeVar

from actors._exits import Refusal
from actors._ref import Ref, wrong_thread
from actors._waiting import Wait

R_contra = TypeVar("R_contra", contravariant=True)


class Reply(Generic[R_contra]):
    """The duty to answer one call. Any actor of the tree may answer, and only the first answer counts.

    If the actor that was called ends first, the caller gets ActorDied.
    """

    __slots__ = ("_call", "_settled", "caller")

    def __init__(self, call: Wait | None, settled: Callable[[], object]) -> None:
        self._call = call
        self._settled = settled
        self.caller: Ref[Any] | None = call.sender.ref if call and call.sender else None
        """None if the call came from outside any actor."""

    @property
    def wanted(self) -> bool:
        """False once it is answered, once the caller has given up, and if the message was a cast."""
        return self._call is not None and not self._call.finished and self._call.target.alive

    def send(self, value: R_contra) -> bool:
        """Answer the call. Returns whether the answer was still wanted."""
        if (call := self._take()) is not None:
            call.resolve(value)
        return call is not None

    def refuse(self, refusal: Refusal) -> bool:
        """Have the call raise `refusal`. Returns whether an answer was still wanted."""
        if not isinstance(refusal, Refusal):
            raise TypeError(f"refuse() takes an instance of a subclass of Refusal, not {refusal!r}")
        if (call := self._take()) is not None:
            call.fail(refusal)
        return call is not None

    def _take(self) -> Wait | None:
        call = self._call
        if call is None or not self.wanted:
            return None
        if get_ident() != call.target.node.thread:
            raise wrong_thread()
        self._call = None
        self._settled()
        return call
