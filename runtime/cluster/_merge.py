"""Makes one answer of many workers' answers.

Every Runtime has its own actors in the session "_runtime". So that keys stay unique, a worker's are shown in a
session named for it, such as "_worker-1". So are its actors that have no key.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from registry.lowlevel import UNNAMED
from runtime._keys import RUNTIME_SESSION
from runtime.cluster._pool import WorkerHandle, proxy_key
from runtime.control import answers, top_of
from runtime.control import operations as ops

O = TypeVar("O", bound=ops.Operation[Any])  # noqa: E741

HEAD = "head"


def session_of(name: str) -> str:
    return f"_{name}"


def for_worker(operation: O, name: str) -> O:
    """The operation in the worker's own terms."""
    match operation:
        case ops.Kill(key) | ops.Restart(key) | ops.Why(key) | ops.Inspect(key):
            own = RUNTIME_SESSION if key.startswith(f"{session_of(name)}/_") else UNNAMED
            return cast("O", replace(operation, key=_moved(key, session_of(name), own)))
        case ops.Dump(session) if session == session_of(name):
            return cast("O", replace(operation, session=RUNTIME_SESSION))
    return operation


def merge(operation: ops.Dump | ops.DeadLetters | ops.Metrics, own: Any, parts: Mapping[WorkerHandle, Any]) -> object:
    """`own` is the head's answer. A worker that gave none has None in `parts`."""
    if isinstance(operation, ops.Dump):
        tree = _merge_trees(own, parts)
        return {**tree, "actors": top_of(tree["actors"], operation.top)} if operation.top else tree
    named = {HEAD: own} | {worker.name: part for worker, part in parts.items() if part}
    if isinstance(operation, ops.Metrics):
        return {"text": _merge_metrics({name: part["text"] for name, part in named.items()})}
    letters = [{**letter, "worker": name} for name, part in named.items() for letter in part["dead_letters"]]
    return {"dead_letters": sorted(letters, key=lambda letter: letter["at"])}


def _merge_trees(tree: answers.Tree, parts: Mapping[WorkerHandle, answers.Tree | None]) -> answers.Tree:
    silent = (worker.name for worker, part in parts.items() if part is None)
    tree["unanswered"] = sorted([*tree.get("unanswered", ()), *silent])
    theirs = [relabel(row, worker) for worker, part in parts.items() if part for row in part["actors"]]
    listed = {(row["key"], row.get("run")) for row in theirs}  # one may have been parked since its worker answered
    tree["actors"] = [row for row in tree["actors"] if (row["key"], row.get("run")) not in listed]
    for row in tree["actors"]:
        label_as_head(row)
    tree["actors"] += theirs
    for part in filter(None, parts.values()):
        tree["blocked"] = tree["blocked"] or part["blocked"]
        tree["needing_person"] += part["needing_person"]
        tree["restarts"] += part["restarts"]
    return tree


def label_as_head(row: answers.Actor) -> None:
    """For a row of the head's own answer, unless another replica gave it that."""
    if "replica" not in row:
        row.setdefault("worker", HEAD)


def relabel(row: answers.Actor, worker: WorkerHandle) -> answers.Actor:
    """Changes the row. The worker's root goes under the head's actor for it."""
    parent = row["parent"]
    row["worker"] = worker.name
    row["parent"] = parent and shown_key(parent, worker)
    if row["session"] in (RUNTIME_SESSION, UNNAMED):
        row["session"], row["key"] = session_of(worker.name), shown_key(row["key"], worker)
        row["parent"] = row["parent"] or str(proxy_key(worker.number))
    if waits_for := row.get("waits_for"):
        row["waits_for"] = [shown_key(key, worker) for key in waits_for]
    if calls := row.get("tasks_wait_for"):
        row["tasks_wait_for"] = [shown_key(key, worker) for key in calls]
    return row


def relabel_inspection(found: answers.Inspection, worker: WorkerHandle) -> answers.Inspection:
    relabel(found["actor"], worker)
    for keys in (found["links"], found["monitors"], found["monitored_by"]):
        keys[:] = [shown_key(key, worker) for key in keys]
    return found


def shown_key(key: str, worker: WorkerHandle) -> str:
    session = session_of(worker.name)
    return _moved(_moved(key, RUNTIME_SESSION, session), UNNAMED, session)


def _moved(key: str, old: str, new: str) -> str:
    return new + key.removeprefix(old) if key.startswith(f"{old}/") else key


def _merge_metrics(texts: Mapping[str, str]) -> str:
    """What describes a process is labelled with its worker. The rest is the head's, which hears every event."""
    families: dict[str, Metric] = {}
    for name, text in texts.items():
        for family in text_string_to_metric_families(text):
            if _describes_a_process(family):
                samples = [each._replace(labels={**each.labels, "worker": name}) for each in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
            elif name == HEAD:
                families[family.name] = family
    return generate_latest(_Families(families)).decode()


def _describes_a_process(family: Metric) -> bool:
    return family.name.startswith("process_") or (family.type == "gauge" and "_provider_" not in family.name)


class _Families:
    """A collector of metrics that are made already."""

    def __init__(self, families: Mapping[str, Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        yield from self._families.values()
