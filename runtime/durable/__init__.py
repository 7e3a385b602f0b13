"""Durable processes: supervised actors with a journal stream and a bounded mailbox that survive `kill -9`.

Nothing here knows of models. A program is a subclass of `ProgramActor`, and acts through its `ProcessContext`.

Read it in this order:

    _entries, _steps, _run_state    What a stream holds, and the folds that turn it into state
    _process, _actor, _context      One process: what outlives a crash, its actor, and what its program may touch
    _run, _session, _store          A run's processes, a session's subtree, and the lease under which they write
    _directory, _waker, _handover   What is in memory, and what brings it in, parks it or gives it to another replica
    _replay                         A user's durable code, with _scheduler, _operation, _matching, _waits and _questions
"""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports
from runtime.durable._actor import Coordinator, Letter, ProgramActor
from runtime.durable._context import Children, ProcessContext, Wait
from runtime.durable._decisions import Action, check_action, decide
from runtime.durable._directory import Directory
from runtime.durable._entries import (
    Announced,
    Crashed,
    Decided,
    Dropped,
    InboxRead,
    Kept,
    ProcessState,
    Question,
    QuestionClosed,
    QuestionFlagged,
    Received,
    Resumed,
    Waiting,
)
from runtime.durable._environment import Environment
from runtime.durable._handover import hand_over
from runtime.durable._origin import Origin
from runtime.durable._outside import outside_a_step, running_durable_code
from runtime.durable._process import MAILBOX, Halted, Process, ProcessOwner
from runtime.durable._run import DIVERGED, Run, RunHolder
from runtime.durable._run_state import (
    OWN_STREAM,
    Noted,
    RunState,
    fold_streams,
    next_seq_after,
    parse_own_entry,
    unreadable,
)
from runtime.durable._steps import Cancelling, Entry, Reconciled, StepChanged
from runtime.durable._store import AWAKE_MARK, Store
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
    "AWAKE_MARK",
    "DIVERGED",
    "MAILBOX",
    "OWN_STREAM",
    "SUBMITTER_FIRST",
    "Action",
    "Announced",
    "Cancelling",
    "Children",
    "Coordinator",
    "Crashed",
    "Decided",
    "Directory",
    "Dropped",
    "Entry",
    "Environment",
    "Halted",
    "InboxRead",
    "Kept",
    "Letter",
    "Noted",
    "Operation",
    "Origin",
    "OutOfTime",
    "Process",
    "ProcessContext",
    "ProcessOwner",
    "ProcessState",
    "ProgramActor",
    "Question",
    "QuestionClosed",
    "QuestionFlagged",
    "Received",
    "Reconciled",
    "Replay",
    "Resumed",
    "Run",
    "RunHolder",
    "RunState",
    "StepChanged",
    "Store",
    "Wait",
    "Waiting",
    "check_action",
    "decide",
    "fold_streams",
    "hand_over",
    "is_final",
    "leaves",
    "marked_sessions",
    "next_seq_after",
    "outside_a_step",
    "parse_own_entry",
    "run_durably",
    "running_durable_code",
    "unknown_outcome",
    "unreadable",
    "work_spec",
]  # fmt: skip
