"""Which function runs for a message."""

from __future__ import annotations

from inspect import iscoroutinefunction, isfunction
from weakref import WeakSet

from actors._exits import Refusal
from actors._mailbox import Handler
from actors._node import handler_name

_methods: WeakSet[Handler] = WeakSet()  # Of every actor class.


class WrongActor(Refusal, TypeError):
    """A message names a method of a class that its receiver is not an instance of."""

    @classmethod
    def of(cls, handler: object, receiver: type) -> WrongActor:
        return cls(f"{handler_name(handler)} is not a method of {receiver.__name__}; check the Ref, or the handler")


def handlers_of(cls: type) -> dict[Handler, Handler]:
    """A message that names Base.handler runs the subclass's override, as a method call would."""
    table = {
        method: method if name.startswith("__") else getattr(cls, name)
        for base in cls.__mro__[:-1]  # `object` has no handlers.
        for name, method in vars(base).items()
        if isfunction(method) or iscoroutinefunction(method)
    }
    _methods.update(filter(isfunction, table))
    return table


def outside_handler(cls: type, handler: Handler) -> Handler:
    """A handler that `cls` does not have runs as it is, unless it belongs to another actor class."""
    if isfunction(handler) and handler in _methods and getattr(cls, handler.__name__, None) is not handler:
        raise WrongActor.of(handler, cls)
    return handler
