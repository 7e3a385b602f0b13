"""Prometheus metrics: counters fed by the event bus, and gauges read at each scrape. docs/monitoring.md lists them."""

from __future__ import annotations

from collections import Counter as Tally
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from registry import Snapshot
from runtime.control._rows import is_stuck, runtime_facts
from runtime.control.answers import Json
from runtime.control.operations import STUCK_AFTER
from runtime.events import Event

MAX_LABEL_VALUES = 100
_MAX_LABEL_CHARS = 100
_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
_TOKENS = {"input": "input_tokens", "output": "output_tokens", "cached": "cached_tokens"}


class _Label:
    """Keeps a label's values few, though requests and models choose some of them."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def __call__(self, value: object) -> str:
        text = str(value or "none")[:_MAX_LABEL_CHARS].encode(errors="replace").decode()
        if len(self._known) < MAX_LABEL_VALUES:
            self._known.add(text)
        return text if text in self._known else "other"


class Meters:
    TYPES = (
        "run_accepted", "run_finished", "agent_finished", "agent_crashed", "model_finished", "tool_finished",
        "suppression_created", "actor_crashed",
    )  # fmt: skip

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._role, self._model, self._tool, self._outcome, self._status = (_Label() for _ in range(5))
        self._accepted = self._counter("runs_accepted", "Runs committed to the journal")
        self._finished = self._counter("runs_finished", "Runs that ended", "status")
        self._agents = self._counter("agents_finished", "Agents' tasks that ended", "role", "status")
        self._crashes = self._counter("agent_crashes", "Crashes of agents", "role")
        self._class = _Label()
        self._actor_crashes = self._counter("actor_crashes", "Crashes of your own actors and tasks", "class")
        self._calls = self._counter("model_calls", "Model calls, their retries included", "model", "outcome")
        self._tokens = self._counter("tokens", "Tokens; input includes cached", "model", "kind")
        self._cost = self._counter("cost", "Cost at the configured prices", "model")
        self._tools = self._counter("tool_calls", "Tool calls that ended", "tool", "outcome")
        self._suppressions = self._counter("suppressions", "Suppressions created")
        self._seconds = Histogram(
            "beamtree_run_duration_seconds", "From acceptance to the end", buckets=_SECONDS, registry=self._registry
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
        """The counter for some label values. Asking the library for it costs more than counting."""
        counter = Counter(f"beamtree_{name}", meaning, labels, registry=self._registry)
        return cache(counter.labels) if labels else lambda: counter

    def record(self, event: Event) -> None:
        data = event.data
        match event.type:
            case "run_accepted":
                self._accepted().inc()
            case "run_finished":
                self._finished(data["status"]).inc()
                self._seconds.observe(data["seconds"])
            case "agent_finished":
                self._agents(self._role(data["role"]), data["status"]).inc()
            case "agent_crashed":
                self._crashes(self._role(event.key and event.key.rsplit("/", 2)[1])).inc()
            case "actor_crashed":
                self._actor_crashes(self._class(data["class"])).inc()
            case "model_finished":
                self._record_call(self._model(data.get("model")), data.get("usage") or {}, data.get("error"))
            case "tool_finished":
                self._tools(self._tool(data["name"]), "error" if data["is_error"] else "ok").inc()
            case "suppression_created":
                self._suppressions().inc()

    def _record_call(self, model: str, usage: Json, error: Json | None) -> None:
        self._calls(model, self._outcome(error["kind"] if error else "ok")).inc()
        for kind, field in _TOKENS.items():
            if usage.get(field, 0) > 0:
                self._tokens(model, kind).inc(usage[field])
        if usage.get("cost", 0) > 0:
            self._cost(model).inc(usage["cost"])

    async def exposition(
        self,
        snapshots: AsyncIterator[Snapshot],
        providers: Sequence[Json],
        *,
        parked: tuple[int, int],
        lag: float,
        blocked: float,
    ) -> str:
        gauges = [
            *await self._actor_gauges(snapshots, *parked),
            *_provider_gauges(providers),
            _gauge("loop_lag_seconds", "How long the event loop took to answer the last ping", lag),
            _gauge("loop_blocked_seconds", "How long the event loop has been blocked, or 0", blocked),
        ]
        return generate_latest(_Scrape([*self._registry.collect(), *gauges])).decode()

    async def _actor_gauges(
        self, snapshots: AsyncIterator[Snapshot], parked_runs: int, parked_asking: int
    ) -> list[Metric]:
        statuses: Tally[str] = Tally()
        stuck = stalled = asking = queued = restarts = 0
        fullest = 0.0
        async for snapshot in snapshots:
            statuses[self._status(snapshot.status)] += 1
            asking += (asks := runtime_facts(snapshot).get("waits_for_person") is True)
            stuck += (no_progress := is_stuck(snapshot, STUCK_AFTER))
            stalled += no_progress and not asks
            queued += snapshot.mailbox
            restarts += snapshot.restarts
            fullest = max(fullest, snapshot.mailbox / snapshot.capacity)
        return [
            _gauges("actors", "Actors", "status", statuses.items()),
            _gauge("actors_stuck", "Actors that `dump --stuck` lists", stuck + parked_asking),
            _gauge("actors_stalled", "Stuck actors, without those that wait for a person", stalled),
            _gauge("agents_waiting", "Agents that wait for a person", asking + parked_asking),
            _gauge("runs_parked", "Runs that only wait, and have left memory", parked_runs),
            _gauge("actor_restarts", "Restarts of the actors now registered", restarts),
            _gauge("mailbox_messages", "Messages in all mailboxes", queued),
            _gauge("mailbox_fullest_ratio", "The fullest mailbox's share of its capacity", fullest),
        ]


class _Scrape:
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        for metric in self._metrics:
            metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
            yield metric


def _provider_gauges(providers: Sequence[Json]) -> Iterator[Metric]:
    yield _gauges(
        "provider_in_flight", "Requests in flight", "provider", ((p["name"], p["in_flight"]) for p in providers)
    )
    yield _gauges(
        "provider_queued", "Calls waiting their turn", "provider", ((p["name"], p["queued"]) for p in providers)
    )
    tripped = ((p["name"], p["breaker"] != "closed") for p in providers)
    yield _gauges("provider_breaker_open", "1 unless the breaker is closed", "provider", tripped)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"beamtree_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Iterable[tuple[str, float]]) -> Metric:
    family = GaugeMetricFamily(f"beamtree_{name}", meaning, labels=[label])
    for label_value, value in values:
        family.add_metric([label_value], float(value))
    return family
