"""beamtree: an OTP-style supervision runtime for LLM agents.

    async with Runtime(state_dir="state") as rt:
        print(await rt.ask("researcher", "Why is the sky blue?"))

Names are imported when first used, so that `beamtree dump` starts fast.
"""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports

if TYPE_CHECKING:
    from runtime._attachment import Attachment
    from runtime._result import RunFailed
    from runtime._run import Run
    from runtime._runtime import Runtime
    from runtime.agents import Agent, Limits, Role
    from runtime.calls import Spending
    from runtime.coordination import Member, Team
    from runtime.durable_actors import DurableActor
    from runtime.errors import BeamtreeError, OutcomeUnknown, UsageError
    from runtime.events import Event
    from runtime.middleware import Middleware, MiddlewareContext, PendingCall
    from runtime.providers import ProviderSettings
    from runtime.schedules import Schedule
    from runtime.sessions import Result
    from runtime.tools import McpSettings, ToolContext, ToolResult, tool
    from runtime.workflows import Context, ask_user

__all__ = [
    "Agent",
    "Attachment",
    "BeamtreeError",
    "Context",
    "DurableActor",
    "Event",
    "Limits",
    "McpSettings",
    "Member",
    "Middleware",
    "MiddlewareContext",
    "OutcomeUnknown",
    "PendingCall",
    "ProviderSettings",
    "Result",
    "Role",
    "Run",
    "RunFailed",
    "Runtime",
    "Schedule",
    "Spending",
    "Team",
    "ToolContext",
    "ToolResult",
    "UsageError",
    "ask_user",
    "tool",
]

_EXPORTS = {
    "_attachment": "Attachment",
    "_result": "RunFailed",
    "_run": "Run",
    "_runtime": "Runtime",
    "agents": "Agent Limits Role",
    "calls": "Spending",
    "coordination": "Member Team",
    "durable_actors": "DurableActor",
    "errors": "BeamtreeError OutcomeUnknown UsageError",
    "events": "Event",
    "middleware": "Middleware MiddlewareContext PendingCall",
    "providers": "ProviderSettings",
    "schedules": "Schedule",
    "sessions": "Result",
    "tools": "McpSettings ToolContext ToolResult tool",
    "workflows": "Context ask_user",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_exports(__name__, _EXPORTS)

    def __dir__() -> list[str]:
        return __all__
