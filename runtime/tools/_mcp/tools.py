"""From a server's listing to Tools."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from runtime._settings import suggest
from runtime.errors import UsageError
from runtime.tools._mcp.listing import Listed
from runtime.tools._mcp.settings import McpSettings
from runtime.tools._schema import portable_schema
from runtime.tools._signature import Signature
from runtime.tools._tool import VALID_NAME, Tool


@dataclass(frozen=True)
class RemoteFunction:
    """The function of an MCP tool, whose server validates the arguments.

    It names its server rather than holding it, so that it follows a reload.
    """

    server: str
    name: str

    def __call__(self, /, **arguments: object) -> object:
        raise UsageError("bad_tool", f"{self.name!r} runs on MCP server {self.server!r}; give it to an agent")


def tools_of(server: str, settings: McpSettings, listing: list[Listed]) -> dict[str, Tool]:
    """Those that can be called, by the names that the server gives them."""
    shown = _names_for_models(server, {each.name for each in listing})
    for option, patterns in (("approval", settings.approval), ("serial", settings.serial)):
        for pattern in patterns:  # a misspelt name would leave a tool unguarded
            if shown and not any(fnmatchcase(name, pattern) for name in shown):
                problem = f"mcp.{server}.{option}: the server has no tool {pattern!r}; {suggest(pattern, shown)}"
                raise UsageError("unknown_tool", problem)
    signature = Signature(RemoteFunction(server, ""), server)
    return {
        each.name: Tool(
            RemoteFunction(server, each.name),
            shown[each.name],
            each.description,
            signature.for_remote(each.parameters),
            parameters=portable_schema(each.parameters),
            idempotent=_matches(each.name, settings.idempotent),
            timeout=settings.timeout,
            approval=_matches(each.name, settings.approval),
            serial=_matches(each.name, settings.serial),
        )
        for each in listing
        if not each.fault
    }


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _names_for_models(server: str, names: set[str]) -> dict[str, str]:
    """`server_tool`; with a hash where that is too long, or where replacing characters made two the same."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", f"{server}_{name}") for name in names}
    uses = Counter(plain.values())
    return {
        name: short
        if VALID_NAME.fullmatch(short) and (uses[short] == 1 or short.endswith(name))
        else f"{short[:55]}_{hashlib.sha256(f'{server}.{name}'.encode()).hexdigest()[:8]}"
        for name, short in plain.items()
    }
