"""`runs` and `show`: what the journal holds, with or without a daemon."""

from __future__ import annotations

import time
from typing import Any, TypeVar

from runtime.control import Client, Operation, answers
from runtime.control import operations as ops

from ._exit import kind_of
from ._layout import duration, failure, moment, money, status, table, tokens_in
from ._paths import Paths
from ._report import markdown_lines, mermaid_lines, tree_lines
from ._terminal import one_line, out, out_json

A = TypeVar("A")


async def runs(paths: Paths, json: bool, **filters: Any) -> None:
    answer = await _read(paths, ops.Runs(**filters))
    if json:
        out_json(answer)
    elif answer["runs"]:
        header = ("ID", "STATUS", "WHO", "SESSION", "ACCEPTED", "TIME", "TOKENS", "COST", "")
        out(*table(header, map(_run_row, answer["runs"])))
    else:
        out("no runs")


async def show(paths: Paths, id: str, form: str | None) -> None:
    report = await _read(paths, ops.Show(id))
    if form == "json":
        out_json(report)
    else:
        out(*{"mermaid": mermaid_lines, "markdown": markdown_lines, None: tree_lines}[form](report))


async def _read(paths: Paths, operation: Operation[A]) -> A:
    try:
        async with Client(paths.state_dir) as daemon:
            return await daemon.perform(operation)
    except Exception as error:
        if kind_of(error) not in ("no_daemon", "daemon_gone", "loop_blocked"):
            raise
    async with paths.offline() as journal:
        return await journal.perform(operation)


def _run_row(run: answers.RunSummary) -> list[str]:
    usage = run["usage"]
    return [
        one_line(run["id"]),
        status(run["status"]),
        one_line(run["role"] or f"team {run['team'] or 'default'}"),
        one_line(run["session"]),
        moment(run["accepted_at"]),
        duration((run["finished_at"] or time.time()) - run["accepted_at"]),
        f"{tokens_in(usage):,}" if usage else "",
        money(usage["cost"]) if usage else "",
        one_line(run["task"], 80) if "task" in run else failure(run, 80),
    ]
