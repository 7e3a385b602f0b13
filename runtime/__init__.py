"""beamtree: an OTP-style supervision runtime for LLM agents.

    async with Runtime(state_dir="state") as rt:
        print(await rt.ask("researcher", "Why is the sky blue?"))

Names are imported when first used, so that `beamtree dump` starts fast.
"""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports

if TYPE_CHECKING:
    from runtime._run import Run, RunFailed
    from runtime._runtime import Runtime
    from runtime.agents import Agent, Limits, Role
    from runtime.coordination import Member, Team
    from runtime.durable_actors import DurableActor
    from runtime.errors import BeamtreeError, UsageError
    from runtime.events import Event
    from runtime.providers import ProviderSettings
    from runtime.sessions import Result
    from runtime.tools import McpSettings, ToolContext, ToolResult, tool

__all__ = [
    "Agent",
    "BeamtreeError",
    "DurableActor",
    "Event",
    "Limits",
    "McpSettings",
    "Member",
    "ProviderSettings",
    "Result",
    "Role",
    "Run",
    "RunFailed",
    "Runtime",
    "Team",
    "ToolContext",
    "ToolResult",
    "UsageError",
    "tool",
]

_EXPORTS = {
    "_run": "Run RunFailed",
    "_runtime": "Runtime",
    "agents": "Agent Limits Role",
    "coordination": "Member Team",
    "durable_actors": "DurableActor",
    "errors": "BeamtreeError UsageError",
    "events": "Event",
    "providers": "ProviderSettings",
    "sessions": "Result",
    "tools": "McpSettings ToolContext ToolResult tool",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_exports(__name__, _EXPORTS)

    def __dir__() -> list[str]:
        return __all__
