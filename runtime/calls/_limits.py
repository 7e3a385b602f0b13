"""The survival layer's settings: the bounds that no agent can lift."""

from __future__ import annotations

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from runtime._settings import Duration, Settings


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
