"""Make random scenarios and record them on BEAM: python -m tests.conformance.generate --seed 1 OUT.jsonl"""

import argparse
import itertools
import json
import logging
import random
import subprocess
import tempfile
from pathlib import Path

from tests.conformance.replay import by_incarnation, load, milestones, observe, on_virtual_time

REASONS = ["normal", "shutdown", "shutdown:x", "error:x", "killed", "noproc", "timeout"]
NAMES = ["n1", "n2", "n3", "n4", "n5", "n6"]


class Author:
    """Writes one scenario."""

    def __init__(self, rng):
        self.rng = rng
        self.numbers = itertools.count(1)
        self.workers, self.supervisors, self.children = [], [], {}

    def maybe(self, spec, chance, option, *values):
        if self.rng.random() < chance:
            spec[option] = self.rng.choice(values)

    def child(self, parent, depth):
        spec = self.supervisor(depth + 1) if depth < 3 and self.rng.random() < 0.25 else self.worker()
        self.maybe(spec, 0.4, "restart", "transient", "temporary")
        if "restart" in spec and ("auto_shutdown" in parent or parent["strategy"] == "dynamic"):
            self.maybe(spec, 0.6, "significant", True)
        self.children[parent["id"]].append(spec)
        return spec

    def worker(self):
        spec = {"id": f"w{next(self.numbers)}"}
        self.workers.append(spec)
        self.maybe(spec, 0.5, "trap", True)
        self.maybe(spec, 0.2, "name", *NAMES)
        self.maybe(spec, 0.15, "linger", 20, "forever")
        self.maybe(spec, 1 if spec.get("linger") == "forever" else 0.15, "shutdown", 100, "brutal_kill")
        later = self.rng.choices(
            ["ok", "error:init", "ignore", self.rng.choice(REASONS)], [3, 3, 2, 1], k=self.rng.randint(1, 3)
        )
        self.maybe(spec, 0.2, "init", *[["ok", *later]] * 9, later)
        return spec

    def supervisor(self, depth):
        strategies = ["one_for_one", "one_for_all", "rest_for_one", "dynamic"]
        spec = {"id": f"s{next(self.numbers)}", "strategy": self.rng.choice(strategies)}
        self.supervisors.append(spec)
        self.children[spec["id"]] = []
        self.maybe(spec, 0.8, "max_restarts", 0, 1, 2, 5, 8)
        self.maybe(spec, 0.05, "shutdown", "brutal_kill", 60)
        if spec["strategy"] == "dynamic":
            self.maybe(spec, 0.3, "max_children", 1, 2, 3)
        else:
            self.maybe(spec, 0.2, "auto_shutdown", "any_significant", "all_significant")
            spec["children"] = [self.child(spec, depth) for _ in range(self.rng.randint(1, 4))]
        return spec

    def step(self):
        pick = self.rng.choice
        sup = pick(self.supervisors)
        anyone = pick(self.workers + self.supervisors)["id"]
        options = [
            lambda: ["start_child", sup["id"], self.child(sup, 2)],
            lambda: ["exit", anyone, pick(["kill", "kill", "kill", *REASONS])],
            lambda: pick([["count_children", sup["id"]], ["whereis", pick(NAMES)], ["stop", anyone, pick(REASONS)]]),
            lambda: pick([["parent_exit", anyone, pick(REASONS)], ["start", self.worker()]]),
        ]
        if children := self.children[sup["id"]]:
            verbs = ["terminate_child"] * 2 + ["restart_child", "delete_child"] * (sup["strategy"] != "dynamic")
            options.append(lambda: [pick(verbs), sup["id"], pick(children)["id"]])
        if self.workers:
            worker, other = pick(self.workers)["id"], pick(self.workers)["id"]
            fault = pick([["raise", "boom"], ["stop", pick(REASONS)]])
            tie = pick([["link", other], ["link", other], ["link", anyone], ["monitor", anyone], ["unlink", other]])
            naming = [pick(["register", "unregister"]), pick(NAMES)]
            options += [lambda: [pick(["call", "cast"]), worker, fault]] * 3
            options += [lambda: ["call", worker, tie]] * 2 + [lambda: ["call", worker, pick([naming, ["incr"]])]]
            options.append(lambda: ["call", f"@{pick(NAMES)}", pick([fault, ["sleep", 60]]), 30])
        return pick(options)()

    def scenario(self, name):
        tree = self.supervisor(1)
        return {"name": name, "tree": tree, "steps": [self.step() for _ in range(self.rng.randint(4, 12))]}


def is_playable(scenario):
    """False if a step names an actor that never started, or waits for ever. Either would stall the recorder."""
    try:
        seen = on_virtual_time(observe(scenario))
    except Exception:
        return False
    return "KeyError" not in json.dumps(seen)


def record(scenarios, runs):
    with tempfile.TemporaryDirectory() as folder:
        source, logs = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("".join(json.dumps(scenario) + "\n" for scenario in scenarios))
        subprocess.run(["elixir", Path(__file__).with_name("record.exs"), source, logs, str(runs)], check=True)
        return load(logs)


def expectation(takes, ordered):
    expected = {"result": takes[0]["result"], "events": by_incarnation(takes[0]["log"])}
    if any((take["result"], by_incarnation(take["log"])) != tuple(expected.values()) for take in takes):
        return None
    chain = milestones(takes[0]["log"])
    if ordered and len(chain) > 1 and all(milestones(take["log"]) == chain for take in takes):
        expected["order"] = [chain]
    return expected


def with_expectations(scenario, runs):
    """The scenario and what BEAM did, or None if the runs disagree."""
    text = json.dumps(scenario)
    ordered = not any(word in text for word in ('"dynamic"', '"link"', "kill"))  # These let actors react side by side.
    expect = [expectation(takes, ordered) for takes in zip(*(run["steps"] for run in runs), strict=True)]
    if None in expect or any(run["final"] != runs[0]["final"] or run["late"] for run in runs):
        return None
    return {**scenario, "expect": expect, "final": runs[0]["final"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--runs", type=int, default=8)
    args = parser.parse_args()
    logging.getLogger("beamtree").setLevel(logging.CRITICAL)
    rng = random.Random(args.seed)
    drafts = (Author(rng).scenario(f"seed{args.seed}/{number}") for number in itertools.count())
    scenarios = list(itertools.islice(filter(is_playable, drafts), args.count))
    kept = list(filter(None, map(with_expectations, scenarios, record(scenarios, args.runs))))
    args.output.write_text("".join(json.dumps(scenario, separators=(",", ":")) + "\n" for scenario in kept))
    print(f"kept {len(kept)} of {len(scenarios)}; BEAM's runs of the others disagreed")


if __name__ == "__main__":
    main()
