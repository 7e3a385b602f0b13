"""Counts of events, for the metrics. Plain numbers, so that a runtime that is never scraped imports no library."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict

from runtime.control.answers import Json
from runtime.events import Event

MAX_LABEL_VALUES = 100
SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, math.inf)
_MAX_LABEL_CHARS = 100
_TOKENS = {"input": "input_tokens", "output": "output_tokens", "cached": "cached_tokens"}


class _Label:
    """A metric's label. It keeps its values few, though requests and models choose some of them."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def __call__(self, value: object) -> str:
        text = str(value or "none")[:_MAX_LABEL_CHARS].encode(errors="replace").decode()
        if len(self._known) < MAX_LABEL_VALUES:
            self._known.add(text)
        return text if text in self._known else "other"


class Meters:
    """The counts since the start. They are written on the loop, and another thread may copy them.

    Attributes:
        counts: By a counter's name and its labels' values.
        durations: How many runs took up to each of `SECONDS`, and more than the one before.
        seconds: What all of them took.
    """

    TYPES = (
        "run_accepted", "run_finished", "agent_finished", "agent_crashed", "model_finished", "tool_finished",
        "suppression_created", "actor_crashed",
    )  # fmt: skip

    def __init__(self) -> None:
        self.counts: defaultdict[tuple[str, ...], float] = defaultdict(float)
        self.durations = [0] * len(SECONDS)
        self.seconds = 0.0
        self.status, self._role, self._model, self._tool, self._outcome, self._class = (_Label() for _ in range(6))

    def record(self, event: Event) -> None:
        data, counts = event.data, self.counts
        match event.type:
            case "run_accepted":
                counts[("runs_accepted",)] += 1
            case "run_finished":
                counts["runs_finished", data["status"]] += 1
                self.durations[bisect_left(SECONDS, data["seconds"])] += 1
                self.seconds += data["seconds"]
            case "agent_finished":
                counts["agents_finished", self._role(data["role"]), data["status"]] += 1
            case "agent_crashed":
                counts["agent_crashes", self._role(event.key and event.key.rsplit("/", 2)[1])] += 1
            case "actor_crashed":
                counts["actor_crashes", self._class(data["class"])] += 1
            case "model_finished":
                self._record_call(self._model(data.get("model")), data.get("usage") or {}, data.get("error"))
            case "tool_finished":
                counts["tool_calls", self._tool(data["name"]), "error" if data["is_error"] else "ok"] += 1
            case "suppression_created":
                counts[("suppressions",)] += 1

    def _record_call(self, model: str, usage: Json, error: Json | None) -> None:
        self.counts["model_calls", model, self._outcome(error["kind"] if error else "ok")] += 1
        for kind, field in _TOKENS.items():
            if usage.get(field, 0) > 0:
                self.counts["tokens", model, kind] += usage[field]
        if usage.get("cost", 0) > 0:
            self.counts["cost", model] += usage["cost"]
