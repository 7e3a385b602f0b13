"""`serve`: the daemon, in the foreground."""

from __future__ import annotations

from typing import Any

from registry import Registry
from runtime.config import ClusterSettings
from runtime.daemon import run_daemon
from runtime.providers import Providers

from ._exit import CommandError, Status
from ._paths import Paths


async def serve(paths: Paths, http: str | None, model: str | None, workers: int | None) -> Status:
    if workers == 0:
        raise CommandError(Status.USAGE, "--workers must be at least 1; leave it out to work in this process")
    listening = {} if http is None else {"enabled": True, **_address(http)}
    config = paths.load_config()
    if model is not None:
        Providers(config.providers, Registry()).model_settings(model)  # a typo would fail every run that resumes
    config = config.model_copy(update={"http": config.http.model_copy(update=listening)})
    if workers is not None:
        cluster = (config.cluster or ClusterSettings()).model_copy(update={"workers": workers})
        config = config.model_copy(update={"cluster": cluster})
    if config.cluster is None:
        stopped = await run_daemon(config, paths.state_dir, model)
    else:
        from runtime.cluster import open_cluster

        stopped = await run_daemon(config, paths.state_dir, model, open_cluster)
    return Status.DONE if stopped else Status.FAILED


def _address(text: str) -> dict[str, Any]:
    if not text:
        return {}
    host, _, port = text.strip().rpartition(":")
    if not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise CommandError(Status.USAGE, f"--http {text!r} is no address; write a port, or host:port")
    return {"port": int(port)} | ({"host": host.strip("[]")} if host else {})
