"""Applies a group of commits as if they were one.

If any of them fails, so does the group; the store then splits it until the failing one stands alone. So an error's
message need only be right for a group of one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from runtime.errors import BeamtreeError
from runtime.journal._batch import Commit
from runtime.journal._blobs import keep, share
from runtime.journal._database import Database
from runtime.journal._erasure import erase_receipts, erase_runs, erase_sessions
from runtime.journal._errors import quoted
from runtime.journal._leases import touch_sessions
from runtime.journal._messages import note_delivered
from runtime.journal._notices import notify
from runtime.journal._parking import set_parking, wake
from runtime.journal._records import Lease
from runtime.journal._replicas import drop_mail, notify_watchers, post, set_watches
from runtime.journal._reservations import update_reservations
from runtime.journal._runs import accept, append, derive, finish, rewind
from runtime.journal._session_values import push, set_values, swap
from runtime.journal._writes import (
    Accept,
    Add,
    Append,
    Delivered,
    Derive,
    DropMail,
    EraseReceipts,
    EraseRuns,
    EraseSession,
    Finish,
    Keep,
    Mail,
    MarkSent,
    Notify,
    Park,
    Push,
    Put,
    Rewind,
    Share,
    Swap,
    Unpark,
    Unreserve,
    Unwatch,
    Wake,
    Watch,
    Write,
)

ROW_BYTES = 120  # about what a row and its index entries take, besides the payload
_IN_ORDER_WITH: dict[type, type] = {Add: Put, Unpark: Park, Unwatch: Watch, Unreserve: MarkSent}
_PAYLOADS: dict[type, str] = {
    Append: "data", Put: "value", Accept: "request", Finish: "result", Push: "text", Swap: "new", Delivered: "reply",
    Mail: "body", Keep: "data",
}  # fmt: skip


def apply_commits(db: Database, commits: Sequence[Commit]) -> list[None]:
    _check_leases(db, {commit.lease for commit in commits if commit.lease is not None})
    _note_use(db, [commit for commit in commits if commit.lease is None])
    writes: defaultdict[type, list[Any]] = defaultdict(list)
    rewound_by = {x.run: n for n, commit in enumerate(commits) for x in commit.writes if type(x) is Rewind}
    for n, commit in enumerate(commits):
        for write in commit.writes:
            if rewound_by and isinstance(write, Append | Keep) and n < rewound_by.get(write.run, 0):
                continue
            writes[_IN_ORDER_WITH.get(type(write), type(write))].append(write)
    if unknown := writes.keys() - _APPLIERS.keys():
        raise TypeError(f"{unknown.pop().__name__} is not a kind of write")
    for kind, apply in _APPLIERS.items():
        if kind in writes:
            apply(db, writes[kind])
    if db.has_listeners:
        ended = [*(each.run for each in writes[Finish]), *(run for each in writes[EraseRuns] for run in each.runs)]
        notify_watchers(db, {each.run: False for each in writes[Append]} | dict.fromkeys(ended, True))
    return [None] * len(commits)


def sessions_of(commit: Commit) -> set[str]:
    """Those whose rows it locks."""
    if commit.lease is not None:
        return {commit.lease.session}
    return {write.session for write in commit.writes if isinstance(write, Put | Swap | Add | Push | Accept)} - {""}


def estimate_bytes(writes: Sequence[Write]) -> int:
    total = ROW_BYTES * len(writes)
    for write in writes:
        if (field := _PAYLOADS.get(type(write))) and isinstance(payload := getattr(write, field), (str, bytes)):
            total += len(payload)
        elif type(write) is Park:
            total += sum(ROW_BYTES + len(each.data) for each in write.waiters)
    return total


def _check_leases(db: Database, leases: set[Lease]) -> None:
    """Locks the rows too, so that no lease changes hands before this transaction ends."""
    held = db.select(
        "session",
        f"""(SELECT s.session FROM ROWS(session, owner, epoch) CROSS JOIN sessions s
            WHERE s.session = given.session AND (s.owner = given.owner) IS TRUE AND s.epoch = given.epoch
            {db.FOR_UPDATE}) AS held""",
        [(lease.session, lease.owner, lease.epoch) for lease in leases],
    )
    if len(held) < len(leases):
        names = quoted(lease.session for lease in leases)
        raise BeamtreeError("fenced", f"session {names} was released or opened again since this writer took its lease")


def _note_use(db: Database, unleased: list[Commit]) -> None:
    """Retention finds values by their session's row, which only taking a lease would otherwise create."""
    writes = [write for commit in unleased for write in commit.writes]
    sessions = {write.session for write in writes if isinstance(write, Put | Swap | Add | Push)}
    # The row's lock has other clients' runs numbered, and counted, before or after this one.
    sessions.update(write.session for write in writes if type(write) is Accept and write.most_ahead is not None)
    touch_sessions(db, sessions - {""})


_APPLIERS: dict[type, Callable[[Database, list[Any]], None]] = {  # in the order in which they must run
    Accept: accept,
    Derive: derive,
    Rewind: rewind,
    Append: append,
    Finish: finish,
    Park: set_parking,
    Wake: wake,
    Keep: keep,
    Share: share,
    Delivered: note_delivered,
    MarkSent: update_reservations,
    Swap: swap,
    Put: set_values,
    Push: push,
    EraseReceipts: erase_receipts,
    EraseRuns: erase_runs,
    EraseSession: erase_sessions,
    Watch: set_watches,
    Mail: post,
    DropMail: drop_mail,
    Notify: notify,
}
