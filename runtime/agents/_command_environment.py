"""Where a role's command runs: its folder, and our environment without our keys."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from runtime.agents._role import Role
from runtime.errors import UsageError

_USUAL_SECRETS = re.compile(
    r"(AZURE_)?(OPENAI|ANTHROPIC)_\w*(KEY|TOKEN|SECRET|HEADERS)|AWS_BEARER_TOKEN_BEDROCK|RAY_AUTH_TOKEN"
)
_SHORTEST_SECRET = 8  # a placeholder such as "1" is no key, and other variables hold it by chance
# LangChain and LiteLLM read these before the SDKs' own.
_SYNONYMS = {
    "OPENAI_API_BASE": "OPENAI_BASE_URL",
    "ANTHROPIC_API_URL": "ANTHROPIC_BASE_URL",
    "ANTHROPIC_API_BASE": "ANTHROPIC_BASE_URL",
}


def environment_of(role: Role, secret_variables: Collection[str], ours: Mapping[str, str]) -> dict[str, str]:
    """A key is left out under any name that holds it. Raises UsageError if a variable in `pass_env` is not set."""
    check_variables(role)
    secret = {name for name in os.environ if name in secret_variables or _USUAL_SECRETS.fullmatch(name)}
    keys = {word for name in secret for word in os.environ[name].split() if len(word) >= _SHORTEST_SECRET}
    env = {
        name: value
        for name, value in os.environ.items()
        if name in role.pass_env or (name not in secret and keys.isdisjoint(value.split()))
    }
    env |= {
        **(role.env or {}),
        "PATH": _path_of(role),
        **ours,
        **{name: ours[same] for name, same in _SYNONYMS.items()},
    }
    unproxied = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1"]))
    return env if unproxied.startswith("*,") else env | {"no_proxy": unproxied, "NO_PROXY": unproxied}


def folder_of(role: Role, config_folder: Path | None) -> Path:
    return Path(config_folder or "", role.cwd or "")


def check_program(role: Role, config_folder: Path | None) -> None:
    """Raise UsageError if the command could not be started."""
    if not role.command:
        return
    folder, program = folder_of(role, config_folder).absolute(), role.command[0]
    if not folder.is_dir():
        raise UsageError("bad_role", f"there is no folder {folder} to run it in; make it, or mend cwd")
    if os.sep not in program:
        if not any(shutil.which(folder / each / program) for each in _path_of(role).split(os.pathsep)):
            remedy = "give each argument as an item of its own" if " " in program else "install it, or give its path"
            raise UsageError("bad_role", f"there is no program {program!r} on the PATH; {remedy}")
    elif not (folder / program).is_file():
        raise UsageError("bad_role", f"there is no program {folder / program}; mend its path")
    elif not os.access(folder / program, os.X_OK):
        raise UsageError("bad_role", f"{folder / program} is not executable; use chmod +x, or name its interpreter")


def check_variables(role: Role) -> None:
    if missing := [name for name in role.pass_env if name not in os.environ]:
        raise UsageError("missing_key", f"pass_env names {missing[0]}, which is not set; export it")


def _path_of(role: Role) -> str:
    """Our own Python is last on it: a service rarely has its virtual environment activated."""
    return (role.env or {}).get("PATH") or os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
