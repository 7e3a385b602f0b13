"""Three replicas on one PostgreSQL, under load and faults; then a check of all that happened.

It runs in network namespaces of its own, so it needs Linux, iproute2 and PostgreSQL's server programs.
"""

import argparse
import asyncio
import os
import shutil
import signal
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.goals import Goals
from benchmarks.replicas import checker
from benchmarks.replicas.clients import ACCOUNT_LIMIT, BURST, Clients
from benchmarks.replicas.faults import Faults
from benchmarks.replicas.fleet import running_fleet
from benchmarks.replicas.history import History
from tests.support.ray import ISOLATED

PATIENCE = 60  # seconds beyond the lease, for one fault or for the work that is left after the last
TAKEOVER = 10  # the goal, in seconds beyond the lease
_SHOWN = 5


async def record(folder, history, options):
    day_limit = 4 * BURST * options.rounds + 1  # so it runs out in a burst, two thirds of the way through the faults
    history.record("limits", day=day_limit, account=ACCOUNT_LIMIT)
    patience = options.lease + PATIENCE
    async with running_fleet(folder, history, seed=options.seed, lease=options.lease, day_limit=day_limit) as fleet:
        clients = Clients(fleet, options.seed, options.think)
        faults = Faults(fleet, clients, options.seed, options.lease, patience)
        try:
            async with asyncio.timeout(None) as deadline, asyncio.TaskGroup() as group:
                group.create_task(clients.work())
                for _ in range(options.rounds):
                    await faults.round(short=options.short)
                clients.stop()
                deadline.reschedule(asyncio.get_running_loop().time() + patience)
            if fleet.open:
                await asyncio.wait(fleet.open, timeout=patience)
        except* TimeoutError:
            history.record("broken", what=f"the work was stuck for {patience} s")
        for about in fleet.open.values():
            history.record("broken", what=f"{about['process']} never answered {about['op']} {about['args']}")


def judge(goals, events, options):
    history = checker.Events(events)
    billed, limit, _ = (budgets := checker.budgets(history)).pop("the day", (0, 0, False))
    work = {"runs": len(history.endings()), "effects": len(history["effect"]), "messages": len(history["promised"])}
    goals.note("replicas", faults=len(history["fault"]), requests=len(history["request"]), **work)
    goals.note("replicas.writers", takes=len(history["took"]), calls_noted_late=len(checker.late_calls(history)))
    goals.note("replicas.budgets", day_billed=billed, day_limit=limit, accounts=len(budgets))
    for rule, violations in checker.check(events).items():
        goals.at_most(f"replicas.{rule}", len(violations), 0)
        print(*(f"    {each}\n" for each in violations[:_SHOWN]), sep="", end="", file=sys.stderr)
    pauses = {name: each for name, each in checker.takeovers(history).items() if name in checker.TAKEOVERS}
    for name, seconds in pauses.items():
        goals.note(f"replicas.takeover.{name}", median_s=statistics.median(seconds), longest_s=max(seconds))
    if pauses and not options.short:
        goals.at_most("replicas.longest_takeover_s", max(map(max, pauses.values())), options.lease + TAKEOVER)


async def measure(options):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    folder, goals = Path(tempfile.mkdtemp(prefix="replicas-")), Goals()
    print(f"The history and the logs are in {folder}, which stays if a goal is missed.", file=sys.stderr)
    with closing(History(folder)) as history:
        await record(folder, history, options)
        judge(goals, history.events(), options)
    if not ((status := goals.finish()) or options.keep):
        shutil.rmtree(folder)
    return status


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3, help="each has every kind of fault")
    parser.add_argument("--lease", type=float, default=3, help="in seconds")
    parser.add_argument("--think", type=float, default=0.5, help="a client's mean wait between two pieces of work")
    parser.add_argument("--short", action="store_true", help="one drain a round, one fault at a time, no goal of speed")
    parser.add_argument("--keep", action="store_true", help="keep the history and the logs, whatever the outcome")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    if not (options := parser.parse_args()).inside:
        os.execv(ISOLATED, [ISOLATED, sys.executable, "-m", __package__, "--inside", *sys.argv[1:]])
    return asyncio.run(measure(options))


if __name__ == "__main__":
    sys.exit(main())
