"""The survival layer's settings: the bounds that no agent can lift."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from runtime._settings import Duration, Settings, suggest

_SHARED_BY_ALL_RUNS = ("active_runs", "waiting_runs", "session_idle", "memory_chars_per_role", "commands")


class Limits(Settings):
    """Bounds on work and on what it may spend. A step is one model call; a day is a UTC day."""

    depth: NonNegativeInt = 3
    agents_per_run: NonNegativeInt = 100
    steps_per_agent: PositiveInt = 250
    steps_without_progress: PositiveInt = 8
    calls_per_reply: PositiveInt = 1_000
    repairs: NonNegativeInt = 3
    crashes_per_step: PositiveInt = 5
    interruptions_per_step: PositiveInt = 100
    history_steps: PositiveInt = 100_000
    cleanup_time: Duration = 10.0

    steps_per_run: PositiveInt | None = None
    steps_per_session: PositiveInt | None = None
    steps_per_day: PositiveInt | None = None
    tokens_per_run: PositiveInt | None = None
    tokens_per_session: PositiveInt | None = None
    tokens_per_day: PositiveInt | None = None
    cost_per_run: PositiveFloat | None = None
    cost_per_session: PositiveFloat | None = None
    cost_per_day: PositiveFloat | None = None
    time_per_run: Duration | None = None
    time_per_session: Duration | None = None
    time_per_day: Duration | None = None

    active_runs: PositiveInt = 10_000
    waiting_runs: PositiveInt = 1_000_000
    queued_per_session: PositiveInt = 100
    task_chars: PositiveInt = 1_000_000
    attachment_count: PositiveInt = 20
    attachment_bytes: PositiveInt = 20_000_000
    tool_output_chars: PositiveInt = 20_000
    summary_words: PositiveInt = 500
    summary_chars: PositiveInt = 4_000
    file_chars_per_session: PositiveInt = 1_000_000
    memory_chars_per_role: PositiveInt = 4_000
    turns_per_session: PositiveInt = 200
    session_idle: Duration = 30.0
    commands: PositiveInt = 32
    command_output_bytes: PositiveInt = 4_000_000


def _given_fields(limits: object) -> dict[str, float] | None:
    if not isinstance(limits, Limits | Mapping):
        raise ValueError(f"it must be a Limits, or a table of its keys; not {type(limits).__name__}")
    given = limits.model_dump(exclude_unset=True) if isinstance(limits, Limits) else limits
    for name, value in given.items():
        if name in _SHARED_BY_ALL_RUNS:
            raise ValueError(f"{name} bounds all runs together, not one; set it in the runtime's limits")
        if name not in Limits.model_fields:
            known = Limits.model_fields.keys() - _SHARED_BY_ALL_RUNS
            raise ValueError(f"there is no limit {name!r:.60}; {suggest(str(name), known)}")
        if isinstance(value, bool):
            raise ValueError(f"{name} must be a number, not {value}")
    try:
        checked = Limits.model_validate(given).model_dump(exclude_unset=True, exclude_none=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}") from None
    if huge := [name for name, value in checked.items() if math.inf > value > 2**63]:
        raise ValueError(f"{huge[0]} is too large; leave it out for no limit")
    return {name: value for name, value in checked.items() if value < math.inf} or None


RunLimits = Annotated[
    dict[str, int | float] | None, BeforeValidator(lambda given: None if given is None else _given_fields(given))
]
"""Those that one run was given, by name. It has only the fields that were set, since a default may be a lowering."""


def split_limits(runtime: Limits, given: Mapping[str, float]) -> tuple[Limits, Limits]:
    """The runtime's limits as a run's own lower them; and that run's `*_per_day`, which are for its account."""
    daily = {name: value for name, value in given.items() if name.endswith("_per_day")}
    lower = {
        name: value
        for name, value in given.items()
        if name not in daily and ((most := getattr(runtime, name)) is None or value < most)
    }
    return runtime.model_copy(update=lower), Limits.model_validate(daily)
