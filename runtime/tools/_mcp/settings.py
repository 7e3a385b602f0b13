"""The `[mcp.NAME]` table of a config."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from runtime._settings import Duration, Names, Settings, Words
from runtime.tools._tool import DEFAULT_TIMEOUT

_HTTP_CONCURRENCY = 100


def _patterns(value: object) -> object:
    """`true` stands for every tool."""
    return (("*",) if value else ()) if isinstance(value, bool) else value


class McpSettings(Settings):
    """One MCP server: a `command` to start and talk to over stdio, or the `url` of a streamable HTTP one."""

    command: Words = ()
    cwd: Path | None = None
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    pass_env: Names = ()

    url: str | None = Field(default=None, repr=False)
    api_key_env: str | None = None
    headers_env: dict[str, str] = Field(default_factory=dict)

    timeout: Annotated[Duration, Field(gt=0)] = DEFAULT_TIMEOUT
    start_timeout: Annotated[Duration, Field(gt=0)] = 30.0
    concurrency: Annotated[int, Field(gt=0)] | None = None
    idempotent: Annotated[Names, BeforeValidator(_patterns)] = ()
    approval: Annotated[Names, BeforeValidator(_patterns)] = ()
    serial: Annotated[Names, BeforeValidator(_patterns)] = ()

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs either `command` or `url`, and not both")
        if self.url and not ((parts := urlsplit(self.url)).scheme in ("http", "https") and parts.hostname):
            raise ValueError("`url` starts with http:// or https:// and a host")
        transport, others = (
            ("url", ("cwd", "env", "pass_env")) if self.url else ("command", ("api_key_env", "headers_env"))
        )
        if misplaced := [name for name in others if getattr(self, name)]:
            raise ValueError(f"`{misplaced[0]}` has no effect on a server with a `{transport}`; remove it")
        return self


def most_calls(settings: McpSettings) -> int | None:
    """How many calls the server is sent at once."""
    return settings.concurrency or (_HTTP_CONCURRENCY if settings.url else None)
