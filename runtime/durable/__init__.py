"""Durable processes: supervised actors with a journal stream and a bounded mailbox that survive `kill -9`.

Nothing here knows of models. A program is a subclass of `ProcessActor`, and acts through its `Context`.
"""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports
from runtime.durable._actor import Coordinator, Letter, ProcessActor
from runtime.durable._context import Children, Context, Wait
from runtime.durable._decisions import Action, check_action, decide
from runtime.durable._directory import Directory
from runtime.durable._entries import (
    Announced,
    Answer,
    Crashed,
    Dropped,
    InboxRead,
    Kept,
    Question,
    QuestionClosed,
    QuestionFlagged,
    Received,
    Resumed,
    State,
    Waiting,
)
from runtime.durable._environment import Environment
from runtime.durable._handover import hand_over
from runtime.durable._origin import Origin
from runtime.durable._outside import outside_a_step, running_durable_code
from runtime.durable._process import MAILBOX, Halted, Owner, Process
from runtime.durable._run import DIVERGED, OWN_STREAM, Holder, Noted, Run, RunState, parse_own_entry, replay, unreadable
from runtime.durable._steps import Cancelling, Entry, Reconciled, Step
from runtime.durable._store import KEPT_AWAKE, Store
from runtime.durable._waker import SUBMITTER_FIRST, marked_sessions, work_spec

if TYPE_CHECKING:
    from runtime.durable._operation import Operation, is_final, leaves, unknown_outcome
    from runtime.durable._passes import run_durably
    from runtime.durable._replay import OutOfTime, Replay
else:  # only durable code needs them
    _LAZY = {
        "_operation": "Operation is_final leaves unknown_outcome",
        "_passes": "run_durably",
        "_replay": "OutOfTime Replay",
    }
    __getattr__ = lazy_exports(__name__, _LAZY)

__all__ = [
    "DIVERGED",
    "KEPT_AWAKE",
    "MAILBOX",
    "OWN_STREAM",
    "SUBMITTER_FIRST",
    "Action",
    "Announced",
    "Answer",
    "Cancelling",
    "Children",
    "Context",
    "Coordinator",
    "Crashed",
    "Directory",
    "Dropped",
    "Entry",
    "Environment",
    "Halted",
    "Holder",
    "InboxRead",
    "Kept",
    "Letter",
    "Noted",
    "Operation",
    "Origin",
    "OutOfTime",
    "Owner",
    "Process",
    "ProcessActor",
    "Question",
    "QuestionClosed",
    "QuestionFlagged",
    "Received",
    "Reconciled",
    "Replay",
    "Resumed",
    "Run",
    "RunState",
    "State",
    "Step",
    "Store",
    "Wait",
    "Waiting",
    "check_action",
    "decide",
    "hand_over",
    "is_final",
    "leaves",
    "marked_sessions",
    "outside_a_step",
    "parse_own_entry",
    "replay",
    "run_durably",
    "running_durable_code",
    "unknown_outcome",
    "unreadable",
    "work_spec",
]  # fmt: skip
