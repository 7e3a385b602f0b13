"""Durable code as users write it: a role's body, or a tool, that takes a `Context`."""

from runtime.workflows._ask_user import ask_user
from runtime.workflows._context import Context
from runtime.workflows._running import run_body, run_code, run_tool

__all__ = ["Context", "ask_user", "run_body", "run_code", "run_tool"]
