"""`runs` and `show`: what the journal holds, with or without a daemon."""

from __future__ import annotations

import time
from typing import Any

from runtime.control import answers
from runtime.control import operations as ops

from ._access import read
from ._layout import duration, failure, moment, money, status, table, tokens_in
from ._paths import Paths
from ._report import markdown_lines, mermaid_lines, tree_lines
from ._terminal import one_line, out, out_json, styled
from ._waiting import waiting_lines


async def runs(paths: Paths, json: bool, **filters: Any) -> None:
    answer = await read(paths, ops.Runs(**filters))
    if json:
        out_json(answer)
    elif answer["runs"]:
        header = ("ID", "STATUS", "WHO", "SESSION", "ACCEPTED", "TIME", "TOKENS", "COST", "")
        out(*table(header, map(_run_row, answer["runs"])))
        for run in answer["runs"]:
            for waiting in run.get("waiting_for", ()):
                out("", styled(f"run {run['id']}", bold=True), *waiting_lines(run["id"], waiting))
    else:
        out("no runs")


async def show(paths: Paths, id: str, form: str | None) -> None:
    report = await read(paths, ops.Show(id))
    if form == "json":
        out_json(report)
    else:
        out(*{"mermaid": mermaid_lines, "markdown": markdown_lines, None: tree_lines}[form](report))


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
