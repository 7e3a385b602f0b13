"""`runs` and `show`: what the journal holds, with or without a daemon."""

from __future__ import annotations

import time
from typing import Any

from runtime._moments import parse_moment
from runtime.control import answers
from runtime.control import operations as ops

from ._access import read
from ._layout import duration, failure, moment, money, status, table, tokens_in
from ._paths import Paths
from ._report import markdown_lines, mermaid_lines, tree_lines
from ._terminal import note, one_line, out, out_json, styled
from ._waiting import waiting_lines


async def runs(paths: Paths, json: bool, **filters: Any) -> None:
    for name in ("since", "until"):
        if filters[name]:  # here, since the daemon may be in another time zone
            filters[name] = max(parse_moment(name, filters[name], time.time(), end_of_day=name == "until"), 0.0)
    answer = await read(paths, ops.Runs(**filters))
    if json:
        out_json(answer)
    elif answer["runs"]:
        header = ("ID", "STATUS", "WHO", "SESSION", "ACCEPTED", "TIME", "TOKENS", "COST", "")
        out(*table(header, map(_run_row, answer["runs"])))
        for run in answer["runs"]:
            for waiting in run.get("waiting_for", ()):
                out("", styled(f"run {run['id']}", bold=True), *waiting_lines(run["id"], waiting))
        if "next" in answer:
            note(f"there are more; for the next page, add --cursor {answer['next']}")
    else:
        out("no runs")


async def show(paths: Paths, id: str, form: str | None, steps: bool, **choices: Any) -> None:
    if steps or choices["requests"] or choices["step"] is not None or choices["agent"] is not None:
        from ._steps import show_steps

        is_whole = choices["requests"] or choices["step"] is not None
        return await show_steps(paths, ops.Steps(id, changes=not is_whole, **choices), form)
    report = await read(paths, ops.Show(id))
    if form == "json":
        out_json(report)
    else:
        out(*{"mermaid": mermaid_lines, "markdown": markdown_lines, None: tree_lines}[form](report))
    return None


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
        " ".join(filter(None, [_lineage(run), one_line(run["task"], 80) if "task" in run else failure(run, 80)])),
    ]


def _lineage(run: answers.RunSummary) -> str:
    if not (origin := run.get("origin")):
        return ""
    return one_line(f"({origin['kind']} of {origin['run']}" + (f" at {origin['step']})" if origin["step"] else ")"))
