"""The interface to runs: submit a task, wait for its result, and act on a run or a session."""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports
from runtime._result import Result
from runtime.journal import ACTOR_RUN
from runtime.sessions._commands import WhichAgent
from runtime.sessions._directory import DEAD_LETTERS, DURABLE_ACTORS, Ending, RunDirectory
from runtime.sessions._events import run_accepted, run_finished
from runtime.sessions._queue import QUEUE
from runtime.sessions._request import TEAM, RoleChange, RunData, RunRequest
from runtime.sessions._result import AgentReport, Report, report_of, request_of, result_of, target_of
from runtime.sessions._run import TaskRun
from runtime.sessions._search import Filters, Match, ReadStanding, Searchable, find_runs
from runtime.sessions._sessions import Sessions

if TYPE_CHECKING:
    from runtime.sessions._transcript import Transcript, read_transcript
else:
    __getattr__ = lazy_exports(__name__, {"_transcript": "Transcript read_transcript"})

__all__ = [
    "ACTOR_RUN",
    "DEAD_LETTERS",
    "DURABLE_ACTORS",
    "QUEUE",
    "TEAM",
    "AgentReport",
    "Ending",
    "Filters",
    "Match",
    "ReadStanding",
    "Report",
    "Result",
    "RoleChange",
    "RunData",
    "RunDirectory",
    "RunRequest",
    "Searchable",
    "Sessions",
    "TaskRun",
    "Transcript",
    "WhichAgent",
    "find_runs",
    "read_transcript",
    "report_of",
    "request_of",
    "result_of",
    "run_accepted",
    "run_finished",
    "target_of",
]
