"""All that a worker needs to be like the daemon: its config, its keys, and the modules beside the config.

It travels over the link, as a method's argument. Ray stores a constructor's arguments and a `runtime_env` in the
cluster's metadata, where keys must not be.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from actors.lowlevel import log
from runtime.config import Config, HttpSettings, durable_classes, secret_variables

_USUAL_VARIABLES = ("OPENAI_", "ANTHROPIC_", "OLLAMA_HOST", "PGPASSWORD")
_MOST_SOURCE_BYTES = 20_000_000


@dataclass(frozen=True, slots=True)
class Setup:
    """What the head sends a worker at its start and at each reload."""

    config: Config = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    sources: dict[Path, bytes] = field(repr=False)
    cwd: Path
    log_level: int

    @classmethod
    def gather(cls, config: Config, *, remote: bool) -> Setup:
        """On the head. It reads files."""
        runtime = config.runtime.model_copy(update={"state_dir": None})
        actors = {name: config.actors[name] for name in durable_classes(config)}  # the others run on the head
        http = HttpSettings(token_env=config.http.token_env)  # only so that commands are not given it
        heads_own: dict[str, object] = {"http": http, "cluster": None, "schedules": {}}
        return cls(
            config.model_copy(update={"runtime": runtime, "actors": actors, **heads_own}),
            {name: os.environ[name] for name in _variables(config, remote) if name in os.environ},
            _sources(config.folder) if remote and config.folder else {},
            Path.cwd(),
            structlog.get_logger().bind().get_effective_level() if structlog.is_configured() else logging.INFO,
        )

    def install(self, copy_folder: Path) -> Config:
        """On a worker. Unless this machine has the same modules in the same place, it gets copies in `copy_folder`."""
        os.environ.update(self.environment)
        with suppress(OSError):
            os.chdir(self.cwd)
        path = self.config.path
        if path is None or not (copy_folder.exists() or self._differs_from(path.parent)):
            return self.config
        copy_folder.mkdir(mode=0o700, exist_ok=True)
        for name, source in self.sources.items():
            (copy_folder / name).parent.mkdir(parents=True, exist_ok=True)
            (copy_folder / name).write_bytes(source)
        return self.config.model_copy(update={"path": copy_folder / path.name})

    def _differs_from(self, folder: Path) -> bool:
        try:
            return any((folder / name).read_bytes() != source for name, source in self.sources.items())
        except OSError:
            return True


def _variables(config: Config, remote: bool) -> Iterator[str]:
    yield from (name for name in os.environ if name.startswith(_USUAL_VARIABLES))
    yield from secret_variables(config.model_copy(update={"http": HttpSettings()}))
    yield from (name for server in config.mcp.values() for name in server.pass_env)
    yield from (name for role in config.roles.values() for name in role.pass_env)
    yield from () if remote else ("HOME",)


def _sources(folder: Path) -> dict[Path, bytes]:
    """The modules in the folder, and the packages there that reading the config has imported."""
    folder = folder.resolve()
    paths = (getattr(module, "__dict__", {}).get("__path__") or () for module in list(sys.modules.values()))
    packages = {Path(path) for each in paths for path in each if Path(path).parent == folder}
    found = [*folder.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
    files = [file for file in found if file.is_file() and os.access(file, os.R_OK)]
    if sum(file.stat().st_size for file in files) > _MOST_SOURCE_BYTES:
        remedy = "put the folder at the same path on every node, or install its modules there"
        log(logging.WARNING, "cluster.modules_too_large", folder=str(folder), most=_MOST_SOURCE_BYTES, remedy=remedy)
        return {}
    return {file.relative_to(folder): file.read_bytes() for file in files}
