"""A handler's arguments, reply and refusal as JSON, by its annotations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, get_type_hints

from pydantic import PydanticUserError, ValidationError

from runtime._attachment import Collected
from runtime._recorded import Codec, codec_of
from runtime._settings import suggest
from runtime.durable_actors._records import ActorMessage, ActorReply
from runtime.errors import BeamtreeError, UsageError


class Handler:
    """One `async` method of a durable actor's class. Raises UsageError for annotations that JSON cannot hold."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function, self._label = name, function, function.__qualname__
        self._signature = inspect.signature(function)
        taken = list(self._signature.parameters.values())[1:]
        try:
            hints = get_type_hints(function, include_extras=True)
            self._parameters = [codec_of(hints.get(x.name, Any)) for x in taken if x.kind <= x.VAR_POSITIONAL]
            self._result = codec_of(hints.get("return", Any))
        except (NameError, PydanticUserError) as error:
            remedy = "use types that pydantic can store, or start the name with '_' if it is no handler"
            why = f"the annotations of {self._label} cannot be used ({str(error).partition('. ')[0]}); {remedy}"
            raise UsageError("bad_handler", why) from None

    def message(self, args: Sequence[object], most_chars: int, **fields: Any) -> ActorMessage:
        try:
            self._signature.bind(None, *args)
        except TypeError as error:
            raise UsageError("bad_request", f"{self._label} does not take these arguments: {error}") from None
        texts = [_stored(self._parameter(n), x, f"argument {n + 1} of {self._label}") for n, x in enumerate(args)]
        check_fits(f"the message to {self._label}", sum(map(len, texts)), most_chars)
        return ActorMessage(handler=self.name, args=tuple(texts), **fields)

    def arguments(self, message: ActorMessage) -> list[object]:
        self._signature.bind(None, *message.args)
        return [self._parameter(n).decode(text) for n, text in enumerate(message.args)]

    def reply(self, value: object, most_chars: int) -> ActorReply:
        text = _stored(self._result, value, f"the reply of {self._label}")
        check_fits(f"the reply of {self._label}", len(text), most_chars)
        return ActorReply(handler=self.name, value=text)

    def result(self, reply: ActorReply) -> Any:
        """Returns or raises what the handler did."""
        if reply.handler != self.name:
            why = f"that id was used for a message to {reply.handler}, so {self.name} was not called; choose another"
            raise UsageError("id_taken", why)
        if reply.refused:
            raise reply.refused.rebuild()
        return self._result.decode(reply.value)

    def _parameter(self, position: int) -> Codec:
        return self._parameters[min(position, len(self._parameters) - 1)]  # the last may be *args


@cache
def handlers_of(cls: type) -> dict[str, Handler]:
    methods = inspect.getmembers(cls, inspect.iscoroutinefunction)
    return {name: Handler(name, method) for name, method in methods if not name.startswith("_")}


def find_handler(cls: type, name: str) -> Handler:
    if name not in (handlers := handlers_of(cls)):
        raise UsageError("unknown_handler", f"{cls.__name__} has no handler {name!r}; {suggest(name, handlers)}")
    return handlers[name]


def fitting_handler(cls: type, message: ActorMessage) -> tuple[Handler, list[object]]:
    """With the stored message's arguments. Raises "bad_message" if the code has changed too much."""
    try:
        handler = find_handler(cls, message.handler)
        return handler, handler.arguments(message)
    except (UsageError, TypeError, ValueError) as error:
        raise BeamtreeError("bad_message", f"it no longer fits its handler ({first_problem(error)})") from None


def handler_for(cls: type, method: object) -> Handler:
    """A message that names Base.handler runs the subclass's override, as a method call would."""
    name = next((name for base in cls.__mro__ for name, each in vars(base).items() if each is method), None)
    if name not in handlers_of(cls):
        label = getattr(method, "__qualname__", None) or repr(method)
        remedy = f"name a public async method through its class, as in {cls.__name__}.method"
        raise UsageError("unknown_handler", f"{label:.80} is no handler of {cls.__name__}; {remedy}")
    return handlers_of(cls)[name]


def check_fits(what: str, chars: int, most: int) -> None:
    if chars > most:
        raise UsageError("too_large", f"{what} has {chars:,} characters as JSON; shrink it, or raise limits.task_chars")


def first_problem(error: Exception) -> str:
    """Without the values, which may be private."""
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    problem = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))


def _stored(codec: Codec, value: object, what: str) -> str:
    try:
        text = codec.encode(value, attachments := Collected())
    except ValueError as error:
        why = f"{what} cannot be stored ({first_problem(error)}); give a value that fits its annotation, as JSON"
        raise UsageError("unstorable", why) from None
    if attachments:
        why = f"{what} holds an Attachment, whose bytes would be lost; pass its path or address, and read it in a step"
        raise UsageError("unstorable", why)
    return text
