"""A network namespace for each replica. It has loopback, one link to the database, and no other route."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.ray import is_isolated

ROOT = Path(__file__).parents[2]
NETWORK = "10.77.0.0/16"


class Namespace:
    """Its fake model keeps it in being, so it outlasts the replicas that run in it. Call this within `isolated`."""

    def __init__(self, number, folder, seed):
        self._link, self.database, self._address = f"replica{number}", f"10.77.{number}.1", f"10.77.{number}.2"
        command = [
            "unshare",
            "--net",
            sys.executable,
            "-S",
            "-m",
            "benchmarks.replicas.model",
            folder,
            f"{seed}/{number}",
        ]
        self._model = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.enter = ["nsenter", f"--net=/proc/{self._model.pid}/ns/net"]

    def connect(self):
        self._expect("unshared")
        _ip(
            f"link add name {self._link} type veth peer name database netns {self._model.pid}",
            f"address add {self.database}/30 dev {self._link}",
            f"link set {self._link} up",
        )
        _ip("link set lo up", f"address add {self._address}/30 dev database", "link set database up", within=self.enter)
        print(file=self._model.stdin, flush=True)
        self._expect("listening")

    @contextmanager
    def link_down(self):
        _ip(f"link set {self._link} down")
        yield
        _ip(f"link set {self._link} up")

    @contextmanager
    def answers_dropped(self):
        """What the replica sends still arrives, so a commit may be applied and never acknowledged."""
        _ip(f"route add blackhole {self._address}/32")
        yield
        _ip(f"route del blackhole {self._address}/32")

    def close(self):
        with self._model:
            self._model.kill()

    def _expect(self, word):
        if self._model.stdout.readline().strip() != word:
            raise RuntimeError("the fake model did not start in a network namespace; its error is above")


def check_isolated():
    if not is_isolated():
        raise RuntimeError("this changes links and routes, so it must run under tests/support/isolated")


def _ip(*commands, within=()):
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    subprocess.run([*within, "ip", "-batch", "-"], input="\n".join(commands), text=True, env=environment, check=True)
