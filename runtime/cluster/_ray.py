"""Starting a private Ray on this machine, or joining one that is running."""

from __future__ import annotations

import asyncio
import io
import logging
import os
import re
import secrets
import site
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, chdir, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, cast

from actors.lowlevel import log
from runtime.config import ClusterSettings
from runtime.errors import BeamtreeError, UsageError

_OBJECT_STORE_BYTES = 256 * 2**20  # only batches over 100 KB pass through it, and briefly
_LONGEST_TEMP_DIR = 20  # Ray's sockets go deep below it, and a socket's path must be short
_CONNECT_SECONDS = 5
_PRIVATE = {
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code as us
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # leave the GPUs visible to tools and the local model
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",
}


@dataclass(frozen=True, slots=True)
class Placement:
    """How many workers there are to be, and whether they may be on other machines."""

    workers: int
    remote: bool


class _LogWriter(io.TextIOBase):
    """A stdout that goes to the log, since Ray prints notices of its nodes and processes, in colour."""

    def write(self, text: str) -> int:
        if text.strip():
            log(logging.WARNING, "cluster.ray_notice", message=re.sub(r"\x1b\[[\d;]*m", "", text).strip())
        return len(text)


@asynccontextmanager
async def connected_to_ray(settings: ClusterSettings) -> AsyncIterator[Placement]:
    # Linux ends Ray's processes with the thread that started them, so this one lasts as long as they should.
    with ThreadPoolExecutor(1, thread_name_prefix="beamtree-ray") as thread:
        loop, stack = asyncio.get_running_loop(), ExitStack()
        try:
            yield await loop.run_in_executor(thread, stack.enter_context, _connection(settings))
        finally:
            await loop.run_in_executor(thread, stack.close)


@contextmanager
def _connection(settings: ClusterSettings) -> Iterator[Placement]:
    # The second keeps Ray from printing a crash report at each SIGTERM.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1")
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="beamtree-", dir=parent, ignore_cleanup_errors=True) as folder,
        redirect_stdout(cast("TextIO", _LogWriter())),
    ):
        # Ray puts the current folder first on the workers' path, where a user's actors.py would shadow ours.
        with chdir(folder):
            cpus = _join(settings.address.strip()) if settings.address else _start(folder, settings.workers)
        import ray

        try:
            yield Placement(settings.workers or max(cpus, 1), remote=bool(settings.address))
        finally:
            ray.shutdown()


def _start(folder: str, workers: int | None) -> int:
    os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Even with usage reporting off, Ray asks the clouds' metadata addresses unless it finds this file at home.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with _home_in(folder):
        return _init(
            "local",
            num_cpus=workers,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )


def _join(address: str) -> int:
    if address != "auto":
        _check_reachable(address)
    return _init(address)


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(
            "bad_config", f'cluster.address {address!r} is not "HOST:PORT" as `ray start --head` prints it, or "auto"'
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise BeamtreeError(
            "no_cluster", f"no Ray answers at {address}: {error}; start it there, or mend cluster.address"
        ) from None


def _init(address: str, **options: Any) -> int:
    """Returns how many CPUs the cluster has."""
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        ray.shutdown()
        cause = " ".join(str(error).split())[:300]
        if address == "local":
            raise BeamtreeError("no_cluster", f"Ray did not start: {cause}; serve without workers needs none") from None
        remedy = "this machine must be one of its nodes, with the same Ray, Python and token"
        raise BeamtreeError("no_cluster", f"cannot join Ray at {address}: {cause}; {remedy}") from None
    return int(ray.cluster_resources().get("CPU", 0))


@contextmanager
def _home_in(folder: str) -> Iterator[None]:
    """For the processes that Ray starts meanwhile. Workers are given the real one back."""
    home = os.environ.get("HOME") or str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=folder)
    try:
        yield
    finally:
        os.environ["HOME"] = home
