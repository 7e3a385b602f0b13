"""`init` and `check`."""

from __future__ import annotations

from importlib.resources import files
from typing import Any

from ._exit import CommandError, Status
from ._layout import count
from ._paths import DEFAULT_CONFIG, Paths
from ._terminal import one_line, out, tell


async def init(paths: Paths) -> None:
    file = paths.config_file or DEFAULT_CONFIG
    try:
        with file.open("xb") as config:
            config.write(files("runtime.config").joinpath("starter.toml").read_bytes())
    except FileExistsError:
        raise CommandError(Status.USAGE, f"{file} exists already; move it, or name another with --config") from None
    except OSError as error:
        raise CommandError(Status.USAGE, f"cannot write {file}: {error.strerror}; name another with --config") from None
    out(one_line(f"wrote {file}"))


async def check(paths: Paths, runs: bool, **options: Any) -> Status | None:
    from runtime.config import load_config, unmet_needs

    if runs:
        from ._check_runs import check_the_runs

        return await check_the_runs(paths, paths.load_config(), **options)
    if given := [name.replace("_", "-") for name, value in options.items() if value not in (None, False)]:
        raise CommandError(Status.USAGE, f"--{given[0]} is for `check --runs`; add --runs, or leave it out")
    file = paths.config_file or DEFAULT_CONFIG
    config = load_config(file)
    # Not failures: the file may be checked where the keys are not.
    tell(*(one_line(f"beamtree: {file}: warning: {need}") for need in unmet_needs(config)))
    sizes = len(config.providers), len(config.roles), len(config.teams), len(config.mcp)
    counts = list(map(count, sizes, ("provider", "role", "team", "MCP server")))
    counts += [count(len(config.actors), "actor")] if config.actors else []
    counts += [count(len(config.schedules), "schedule")] if config.schedules else []
    out(one_line(f"{file} is valid: {', '.join(counts)}"))
    return None
