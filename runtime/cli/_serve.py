"""`serve`: the daemon, in the foreground."""

from __future__ import annotations

from typing import Any

from runtime.daemon import run_daemon

from ._exit import CommandError, Status
from ._place import Place


async def serve(place: Place, http: str | None, model: str | None) -> Status:
    listening = {} if http is None else {"enabled": True, **_address(http)}
    config = place.load_config()
    config = config.model_copy(update={"http": config.http.model_copy(update=listening)})
    return Status.DONE if await run_daemon(config, place.state_dir, model) else Status.FAILED


def _address(text: str) -> dict[str, Any]:
    if not text:
        return {}
    host, _, port = text.strip().rpartition(":")
    if not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise CommandError(Status.USAGE, f"--http {text!r} is no address; write a port, or host:port")
    return {"port": int(port)} | ({"host": host.strip("[]")} if host else {})
