"""Sessions: a supervised subtree each, which keeps a conversation, runs its tasks, and hibernates when idle."""

from runtime.sessions._request import RunRequest
from runtime.sessions._result import AgentReport, Report, Result, report_of
from runtime.sessions._sessions import Sessions

__all__ = ["AgentReport", "Report", "Result", "RunRequest", "Sessions", "report_of"]
