"""The whole config. Each section belongs to the layer that uses it, apart from the three defined here."""

from __future__ import annotations

from pathlib import Path

from pydantic import Field, PositiveInt

from runtime._on_busy import OnBusy
from runtime._settings import Duration, Names, Objects, Settings
from runtime.agents import Limits, Role, RoleName
from runtime.config._actors import ActorName, ActorSettings
from runtime.coordination import Team
from runtime.journal import JournalSettings
from runtime.providers import ProviderSettings
from runtime.schedules import Schedule, ScheduleName
from runtime.tools import McpSettings

NAMED_SECTIONS = ("providers", "roles", "teams", "mcp", "actors", "schedules")
"""Those that hold a table for each name."""


class RuntimeSettings(Settings):
    """The `[runtime]` table. `model` is for the roles that name none; without it they use the local model.

    `deps` names the function that makes `ctx.deps`.
    """

    state_dir: Path | None = None
    drain: Duration = 20.0
    model: Names = ()
    deps: str | None = None
    middleware: Objects = ()
    on_busy: OnBusy = "parallel"


class HttpSettings(Settings):
    """The dashboard and the HTTP API over TCP. Without `token_env`, a token is made in the state folder."""

    enabled: bool = False
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8750, ge=0, le=65535)
    token_env: str | None = None
    allowed_hosts: Names = ()
    max_body: PositiveInt = 4 * 2**20
    max_connections: PositiveInt = 512


class ClusterSettings(Settings):
    """Workers on Ray: on the cluster at `address`, or else on this machine."""

    address: str | None = None
    workers: PositiveInt | None = None


class Config(Settings):
    """All of a runtime's settings. `path` is the file that they were read from, if any."""

    runtime: RuntimeSettings = Field(default_factory=RuntimeSettings)
    providers: dict[str, ProviderSettings] = Field(default_factory=dict)
    limits: Limits = Field(default_factory=Limits)
    roles: dict[RoleName, Role] = Field(default_factory=dict)
    teams: dict[str, Team] = Field(default_factory=dict)
    mcp: dict[str, McpSettings] = Field(default_factory=dict)
    actors: dict[ActorName, ActorSettings] = Field(default_factory=dict)
    schedules: dict[ScheduleName, Schedule] = Field(default_factory=dict)
    journal: JournalSettings = Field(default_factory=JournalSettings)
    http: HttpSettings = Field(default_factory=HttpSettings)
    cluster: ClusterSettings | None = None
    path: Path | None = None

    @property
    def folder(self) -> Path | None:
        """Where "module:name" is looked for first."""
        return self.path.parent if self.path else None
