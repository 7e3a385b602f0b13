"""`spending`: what accounts have spent, with or without a daemon."""

from __future__ import annotations

from runtime.control import answers
from runtime.control import operations as ops

from ._access import read
from ._layout import table
from ._paths import Paths
from ._terminal import note, one_line, out, out_json


async def spending(paths: Paths, account: str | None, days: int, until: str | None, json: bool) -> None:
    answer = await read(paths, ops.Spending(account, days, until))
    if json:
        out_json(answer)
    elif rows := answer["spending"]:
        out(*table(("DAY", "ACCOUNT", "STEPS", "TOKENS", "COST", "SECONDS"), map(_cells, rows)))
    else:
        who = "no account has spent anything" if account is None else f"account {account!r} has spent nothing"
        note(f"{who} on those days; a run counts if it is given --account")


def _cells(row: answers.DaySpending) -> list[str]:
    amounts = f"{row['steps']:,}", f"{row['tokens']:,}", f"{row['cost']:,.4f}", f"{row['seconds']:,.0f}"
    return [row["day"], one_line(row["account"]), *amounts]
