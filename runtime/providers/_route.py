"""One model of a call's list: how it has fared in that call, and the output cap that it is sent."""

from __future__ import annotations

import math
from dataclasses import dataclass

from runtime.model import Reply, Request
from runtime.providers._model_limits import ModelLimits, configured_cap, default_cap
from runtime.providers._provider import Provider
from runtime.providers._settings import ModelSettings
from runtime.providers._wire import Fault


@dataclass(slots=True, eq=False)
class Route:
    """One model that a call may use, with that call's faults and output cap there."""

    provider: Provider
    model: str
    faults: int = 0  # of every kind, where `failures` are those that use up attempts
    failures: int = 0
    delay: float = 0.0  # the wait that so many failures call for, before jitter
    backoff: float = 0.0
    refusals: int = 0
    refused_at: float = math.inf
    last_fault: Fault | None = None
    room: int | None = None  # the highest cap that may fit the window beside this call's input
    cut: Reply | None = None  # the last reply that a cap of our own choosing cut
    cut_at: int = 0

    @property
    def name(self) -> str:
        return f"{self.provider.name}/{self.model}" if self.model else self.provider.name

    @property
    def settings(self) -> ModelSettings:
        return self.provider.model_settings(self.model)

    @property
    def limits(self) -> ModelLimits:
        return self.provider.limits[self.model]

    def refuses_attachments(self, request: Request) -> str | None:
        """Why it is not sent this request. Some servers would answer as if there were no attachment."""
        is_local = self.provider.settings.api == "local" and self.provider.settings.wire is None
        if (self.settings.attachments and not is_local) or not any(each.attachments for each in request.messages):
            return None
        return "the local model reads only text" if is_local else "its settings say that it reads only text"

    def chooses_cap(self, request: Request) -> bool:
        """Messages demands a cap, so a request that has none gets ours."""
        settings = self.provider.settings
        demands = settings.api == "anthropic" and settings.wire is None
        return demands and not (request.max_output_tokens or configured_cap(self.settings))

    def cap(self, request: Request) -> int | None:
        """The cap to put in the request, if any."""
        cap = request.max_output_tokens
        if self.chooses_cap(request) or (not cap and self.limits.highest_cap and configured_cap(self.settings)):
            cap = self.limits.cap(self.settings)
        return cap and self.limits.allowed(min(cap, self.room or cap))

    def lower_cap(self, fault: Fault, request: Request, cap: int | None) -> bool:
        """Whether the fault calls for another request with a lower cap."""
        if fault.allowed_cap:
            self.limits.highest_cap = self.limits.allowed(fault.allowed_cap)
        elif fault.kind == "context_overflow" and cap and self.limits.is_raised(self.settings, cap):
            self.room = max(cap // 2, default_cap(self.settings))  # some servers count the cap as used
        else:
            return False
        return self.cap(request) != cap
