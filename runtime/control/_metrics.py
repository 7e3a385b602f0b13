"""Prometheus metrics: counters fed by the event bus, and gauges read at each scrape. The manual lists them."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from registry import Snapshot
from runtime.control._meters import SECONDS, Meters
from runtime.control._rows import WAITS, is_stuck, runtime_facts, wait_of
from runtime.control.answers import Json
from runtime.control.operations import STUCK_AFTER

_COUNTERS = {  # each one's meaning, then its labels
    "runs_accepted": ("Runs committed to the journal",),
    "runs_finished": ("Runs that ended", "status"),
    "agents_finished": ("Agents' tasks that ended", "role", "status"),
    "agent_crashes": ("Crashes of agents", "role"),
    "actor_crashes": ("Crashes of your own actors and tasks", "class"),
    "model_calls": ("Model calls, their retries included", "model", "outcome"),
    "tokens": ("Tokens; input includes cached", "model", "kind"),
    "cost": ("Cost at the configured prices", "model"),
    "tool_calls": ("Tool calls that ended", "tool", "outcome"),
    "suppressions": ("Suppressions created",),
}


async def exposition(
    meters: Meters,
    snapshots: AsyncIterator[Snapshot],
    providers: Sequence[Json],
    *,
    parked_runs: int,
    parked_waits: Mapping[str, int],
    replicas: int,
    lag: float,
    blocked: float,
) -> str:
    gauges = [
        *await _actor_gauges(meters, snapshots, parked_runs, parked_waits),
        *_provider_gauges(providers),
        _gauge("replicas", "Live runtimes on this journal, this one included; a cluster is one", replicas),
        _gauge("loop_lag_seconds", "How long the event loop took to answer the last ping", lag),
        _gauge("loop_blocked_seconds", "How long the event loop has been blocked, or 0", blocked),
    ]
    process = ProcessCollector(registry=None).collect()
    return generate_latest(_Scrape([*process, *_counters(meters), _durations(meters), *gauges])).decode()


class _Scrape:
    """A collector of metrics that are made already."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _counters(meters: Meters) -> Iterator[Metric]:
    counts = meters.counts.copy()
    for name, (meaning, *labels) in _COUNTERS.items():
        family = CounterMetricFamily(f"beamtree_{name}", meaning, labels=labels)
        for key in [each for each in counts if each[0] == name] if labels else [(name,)]:
            family.add_metric(key[1:], counts[key])
        yield family


def _durations(meters: Meters) -> Metric:
    buckets = list(zip(map(floatToGoString, SECONDS), accumulate(meters.durations.copy()), strict=True))
    return HistogramMetricFamily("beamtree_run_duration_seconds", "From acceptance to the end", buckets, meters.seconds)


async def _actor_gauges(
    meters: Meters, snapshots: AsyncIterator[Snapshot], parked_runs: int, parked_waits: Mapping[str, int]
) -> list[Metric]:
    statuses: Counter[str] = Counter()
    waits = Counter(parked_waits)
    parked_asking = waits.total() - waits["sleeping"] - waits["receiving"]
    stuck = stalled = asking = queued = restarts = 0
    fullest = 0.0
    async for snapshot in snapshots:
        statuses[meters.status(snapshot.status)] += 1
        facts = runtime_facts(snapshot)
        asking += (asks := facts.get("waits_for_person") is True)
        if "task_id" in facts and (wait := wait_of(snapshot.status, snapshot.waiting_on)):
            waits[wait] += 1
        stuck += (no_progress := is_stuck(snapshot, STUCK_AFTER))
        stalled += no_progress and not asks
        queued += snapshot.mailbox
        restarts += snapshot.restarts
        fullest = max(fullest, snapshot.mailbox / snapshot.capacity)
    return [
        _gauges("actors", "Actors", "status", statuses.items()),
        _gauge("actors_stuck", "Actors that `dump --stuck` lists", stuck + parked_waits.get("approval", 0)),
        _gauge("actors_stalled", "Stuck actors, without those that wait for a person", stalled),
        _gauge("agents_waiting", "Agents that wait for a person", asking + parked_asking),
        _gauges("agent_waits", "Agents that only wait, in memory or parked", "kind", ((w, waits[w]) for w in WAITS)),
        _gauge("runs_parked", "Runs that only wait, and have left memory", parked_runs),
        _gauge("actor_restarts", "Restarts of the actors now registered", restarts),
        _gauge("mailbox_messages", "Messages in all mailboxes", queued),
        _gauge("mailbox_fullest_ratio", "The fullest mailbox's share of its capacity", fullest),
    ]


def _provider_gauges(providers: Sequence[Json]) -> Iterator[Metric]:
    yield _gauges(
        "provider_in_flight", "Requests in flight", "provider", ((p["name"], p["in_flight"]) for p in providers)
    )
    yield _gauges(
        "provider_queued", "Calls waiting their turn", "provider", ((p["name"], p["queued"]) for p in providers)
    )
    tripped = ((p["name"], p["breaker"] != "closed") for p in providers)
    yield _gauges("provider_breaker_open", "1 unless the breaker is closed", "provider", tripped)
    held = ((p["name"], p["keys_held"]) for p in providers)
    yield _gauges("provider_keys_held", "Accounts' keys whose calls wait for that key's own limits", "provider", held)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"beamtree_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Iterable[tuple[str, float]]) -> Metric:
    family = GaugeMetricFamily(f"beamtree_{name}", meaning, labels=[label])
    for label_value, value in values:
        family.add_metric([label_value], float(value))
    return family
