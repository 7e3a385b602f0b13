"""A throw-away Ray cluster, whose nodes are process trees on this machine, each with a loopback address of its own."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.processes import QUICK_START, stat_of, survivors
from tests.support.waiting import until_blocking

ISOLATED = Path(__file__).with_name("isolated")
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), QUICK_START])),
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "0" * 64,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray would seek its own address by way of an outside one
}
"""For nodes, and for whoever joins them."""


def is_isolated() -> bool:
    """Whether loopback is all that has a route. Tunnel devices that are down may be in any namespace."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    devices = {line.split()[0] for line in routes}
    with contextlib.suppress(FileNotFoundError):
        devices |= {line.split()[-1] for line in Path("/proc/net/ipv6_route").read_text().splitlines()}
    return devices <= {"lo"}


def family_of(pid: int) -> list[int]:
    """A process and all below it."""
    stats = {int(name): stat_of(int(name)) for name in os.listdir("/proc") if name.isdecimal()}  # noqa: PTH208
    family = [pid]
    for parent in family:
        family += [child for child, stat in stats.items() if stat and int(stat[1]) == parent]
    return family


def end_all(family: list[int]) -> None:
    """What is left of a daemon's family. Ray's own agents take a minute to give up."""
    for pid in survivors(*family, within=0):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Node:
    def __init__(self, folder: Path, ip: str, *options: str) -> None:
        environment = {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
        if "--head" not in options:  # it finds its address by way of the head node's
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={ip}"]
        self._log = folder / f"{ip}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [
                    *command,
                    f"--object-store-memory={100 << 20}",
                    "--include-log-monitor=false",
                    "--min-worker-port=0",
                    "--max-worker-port=0",
                    *options,
                ],
                env=os.environ | ENVIRONMENT | environment | {"PYTHONUNBUFFERED": "1"},
                cwd=folder,
                stdout=log,
                stderr=log,
            )

    def wait_up(self) -> None:
        until_blocking(lambda: "Ray runtime started" in self._log.read_text() or not self.alive)
        assert self.alive, self._log.read_text()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def pids(self) -> list[int]:
        return family_of(self._process.pid) if self.alive else []

    def pull_the_plug(self) -> None:
        pids = self.pids
        for how in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, how)
        self._process.wait()


class RayCluster:
    """`first` is Ray's head node. Each has room for two workers."""

    def __init__(self, folder: Path) -> None:
        assert is_isolated(), f"Ray probes outside addresses; run this under {ISOLATED}"
        self.folder = folder
        # Even with usage reporting off, Ray asks the clouds' metadata addresses unless it finds this file at home.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with socket.create_server(("127.0.0.2", 0)) as free:
            port = free.getsockname()[1]
        self.address = f"127.0.0.2:{port}"
        head = ("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}")
        self.first = Node(folder, "127.0.0.2", *head, "--num-cpus=2")
        self.second: Node | None = None

    def mend(self) -> None:
        """See that there are two nodes."""
        self.first.wait_up()
        if not (self.second and self.second.alive):
            self.second = Node(self.folder, "127.0.0.3", f"--address={self.address}", "--num-cpus=2")
            self.second.wait_up()

    def close(self) -> None:
        for node in filter(None, (self.second, self.first)):
            node.pull_the_plug()


@contextlib.contextmanager
def ray_cluster() -> Iterator[RayCluster]:
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder,  # a socket's path must be short
        contextlib.closing(RayCluster(Path(folder))) as cluster,
    ):
        yield cluster
