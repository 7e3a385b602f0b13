"""The agent: a durable process whose program is the model loop, or a role's body."""

from runtime.agents._agent import Agent
from runtime.agents._assignment import Assignment, Outcome, folded
from runtime.agents._body import Body
from runtime.agents._checks import check_message, check_name, check_size, check_text, letter_of, message_of, task_text
from runtime.agents._command import check_program, check_variables, run_command
from runtime.agents._context import AgentContext, AgentToolContext
from runtime.agents._conversation import (
    TURN_PREFIX,
    Conversation,
    Turn,
    no_answer_text,
    says_no_answer,
    summary_briefing,
    turn_name,
    turns_in,
)
from runtime.agents._entries import (
    Attempted,
    Called,
    Compacted,
    Condensed,
    Corrected,
    Finished,
    Omitted,
    Planned,
    Probed,
    ProgramAnswered,
    ProgramAsked,
    ProgramCalled,
    ProgramEntry,
    ProgramRejoined,
    ProgramReturned,
    Refused,
    Replied,
    Requested,
    Started,
    Summarised,
    Todo,
    Unanswered,
    Warned,
    parse_entry,
    parse_row,
)
from runtime.agents._exchanges import PROGRAM, Exchange, Exchanges
from runtime.agents._file_tools import FILE_TOOLS
from runtime.agents._file_use import FileRead, FileWritten
from runtime.agents._history import History, fold_run
from runtime.agents._memory import NOTES_HEADING, note_id, notes_in, notes_prefix
from runtime.agents._output import Doubtful, OutputFormat, check_keys, object_in
from runtime.agents._process import AgentProcess, RunSettings
from runtime.agents._role import (
    BUILT_IN_ROLES,
    Role,
    RoleName,
    delegates_of,
    find_role,
    is_code,
    models_to_check,
    with_built_in_roles,
)
from runtime.agents._run import GIVEN_FILES, AgentRun
from runtime.agents._sent import blob_name as sent_blob
from runtime.agents._sent import digest_of, digests_of, place_in_conversation, slices_of
from runtime.agents._session_files import FILE_PREFIX, SessionFiles, version_of
from runtime.agents._store import SUPPRESSIONS, SessionStore
from runtime.agents._tool_calls import tools_to_answer_with
from runtime.agents._view import PLAIN, StoredView, TurnGroup, View
from runtime.agents._waits import Diverged, wait_out_suppression
from runtime.agents._warnings import warnings_of, why_absent
from runtime.calls import Limits

__all__ = [
    "BUILT_IN_ROLES",
    "FILE_PREFIX",
    "FILE_TOOLS",
    "GIVEN_FILES",
    "NOTES_HEADING",
    "PLAIN",
    "PROGRAM",
    "SUPPRESSIONS",
    "TURN_PREFIX",
    "Agent",
    "AgentContext",
    "AgentProcess",
    "AgentRun",
    "AgentToolContext",
    "Assignment",
    "Attempted",
    "Body",
    "Called",
    "Compacted",
    "Condensed",
    "Conversation",
    "Corrected",
    "Diverged",
    "Doubtful",
    "Exchange",
    "Exchanges",
    "FileRead",
    "FileWritten",
    "Finished",
    "History",
    "Limits",
    "Omitted",
    "Outcome",
    "OutputFormat",
    "Planned",
    "Probed",
    "ProgramAnswered",
    "ProgramAsked",
    "ProgramCalled",
    "ProgramEntry",
    "ProgramRejoined",
    "ProgramReturned",
    "Refused",
    "Replied",
    "Requested",
    "Role",
    "RoleName",
    "RunSettings",
    "SessionFiles",
    "SessionStore",
    "Started",
    "StoredView",
    "Summarised",
    "Todo",
    "Turn",
    "TurnGroup",
    "Unanswered",
    "View",
    "Warned",
    "check_keys",
    "check_message",
    "check_name",
    "check_program",
    "check_size",
    "check_text",
    "check_variables",
    "delegates_of",
    "digest_of",
    "digests_of",
    "find_role",
    "fold_run",
    "folded",
    "is_code",
    "letter_of",
    "message_of",
    "models_to_check",
    "no_answer_text",
    "note_id",
    "notes_in",
    "notes_prefix",
    "object_in",
    "parse_entry",
    "parse_row",
    "place_in_conversation",
    "run_command",
    "says_no_answer",
    "sent_blob",
    "slices_of",
    "summary_briefing",
    "task_text",
    "tools_to_answer_with",
    "turn_name",
    "turns_in",
    "version_of",
    "wait_out_suppression",
    "warnings_of",
    "why_absent",
    "with_built_in_roles",
]  # fmt: skip
