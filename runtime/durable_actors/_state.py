"""An actor's state to and from the journal, across changes of its model."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from runtime._recorded import codec_of
from runtime.durable_actors._actor import DurableActor, state_model
from runtime.durable_actors._handlers import check_fits, first_problem
from runtime.durable_actors._records import StoredState
from runtime.errors import BeamtreeError, UsageError


def read_state(cls: type[DurableActor[Any]], stored: StoredState | None) -> BaseModel:
    """Raises BeamtreeError, "unreadable_state", rather than lose any of it."""
    model, name = state_model(cls), cls.__name__
    if stored is None:
        return model()
    remedy = f"mend {model.__name__}, or raise {name}.state_version and convert it in {name}.migrate"
    if stored.version > cls.state_version:
        why = f"its state has version {stored.version}, and {name} reads up to {cls.state_version}; run the newer code"
        raise BeamtreeError("unreadable_state", why)
    try:
        data = json.loads(stored.data)
        if stored.version < cls.state_version:
            data = cls.migrate(data, stored.version)
        state = model.model_validate_json(json.dumps(data))
        lost = next(_missing(data, json.loads(codec_of(model).encode(state))), None)
    except Exception as error:
        raise BeamtreeError(
            "unreadable_state", f"its state cannot be read ({first_problem(error)}); {remedy}"
        ) from None
    if lost:
        raise BeamtreeError("unreadable_state", f"its state has {lost:.100}, which the model would drop; {remedy}")
    return state


def write_state(cls: type[DurableActor[Any]], state: object, most_chars: int) -> tuple[StoredState, BaseModel]:
    """What to store, and the state as it is read back. Raises UsageError for one that would not be."""
    model = state_model(cls)
    try:
        if not isinstance(state, model):
            raise TypeError(f"it is a {type(state).__name__}")
        read_back = model.model_validate_json(text := codec_of(model).encode(state))
    except (TypeError, ValueError) as error:
        why = f"the state of {cls.__name__} cannot be stored ({first_problem(error)}); keep it a valid {model.__name__}"
        raise UsageError("unstorable", why) from None
    check_fits(f"the state of {cls.__name__}", len(text), most_chars)
    return StoredState(version=cls.state_version, data=text), read_back


def _missing(old: object, new: object, path: str = "") -> Iterator[str]:
    """The fields that `old` has and `new` lacks."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in old.items():
            yield from _missing(value, new[name], f"{path}{name}.") if name in new else [f"{path}{name}"]
    elif isinstance(old, list) and isinstance(new, list):
        for before, after in zip(old, new, strict=False):
            yield from _missing(before, after, path)
