"""A model call and a tool call, each a chain of middleware.

A link is `async def link(caller, call, next)`. It may refuse the call, change it, or change what `next` returns.
"""

from runtime.calls._account_spending import SECONDS_HELD, Spending, read_spending
from runtime.calls._approval import (
    approval,
    approve_as_it_is,
    approve_body,
    body_call_id,
    decision,
    denied,
    is_guarded_by_fork,
    needs_approval,
)
from runtime.calls._attachments import check_attachments, keep_attachments, load_attachment
from runtime.calls._budget import (
    LEAST_OUTPUT,
    SPENT,
    AccountLimit,
    Budget,
    Budgets,
    Claim,
    Reservable,
    Reservation,
    Spend,
    allowances,
    closing_call,
)
from runtime.calls._caller import Access, Caller, Links, Services, chain
from runtime.calls._daily import DayBudget
from runtime.calls._large_outputs import large_outputs, pointer, read_output, store_output
from runtime.calls._limits import Limits, RunLimits, split_limits
from runtime.calls._middleware import model_middleware, tool_middleware
from runtime.calls._model import ModelCall, NextModel, model_events, send
from runtime.calls._shared_daily import SharedDayBudget
from runtime.calls._spending import budget
from runtime.calls._suppression import check_not_suppressed, model_suppression, tool_suppression
from runtime.calls._tool import (
    BodyContext,
    CallContext,
    Intended,
    LiveContext,
    NextTool,
    Returned,
    ToolUse,
    changes_to,
    interrupted,
    journalled,
    recovery,
    run_tool,
    tool_events,
)

__all__ = [
    "LEAST_OUTPUT",
    "SECONDS_HELD",
    "SPENT",
    "Access",
    "AccountLimit",
    "BodyContext",
    "Budget",
    "Budgets",
    "CallContext",
    "Caller",
    "Claim",
    "DayBudget",
    "Intended",
    "Limits",
    "Links",
    "LiveContext",
    "ModelCall",
    "NextModel",
    "NextTool",
    "Reservable",
    "Reservation",
    "Returned",
    "RunLimits",
    "Services",
    "SharedDayBudget",
    "Spend",
    "Spending",
    "ToolUse",
    "allowances",
    "approval",
    "approve_as_it_is",
    "approve_body",
    "body_call_id",
    "budget",
    "chain",
    "changes_to",
    "check_attachments",
    "check_not_suppressed",
    "closing_call",
    "decision",
    "denied",
    "interrupted",
    "is_guarded_by_fork",
    "journalled",
    "keep_attachments",
    "large_outputs",
    "load_attachment",
    "model_events",
    "model_middleware",
    "model_suppression",
    "needs_approval",
    "pointer",
    "read_output",
    "read_spending",
    "recovery",
    "run_tool",
    "send",
    "split_limits",
    "store_output",
    "tool_events",
    "tool_middleware",
    "tool_suppression",
]  # fmt: skip
