"""What both ends of the control socket agree on.

Replicas that share a state folder have a socket each, and `control.sock` is then a link to one of those.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SOCKET_NAME = "control.sock"
MAX_MESSAGE = 32 * 2**20  # room for the default limits.attachment_bytes, as base64
MAX_IN_FLIGHT = 20_000  # operations on one connection
_MAX_ADDRESS = 100  # sun_path holds 104 bytes on macOS, 108 on Linux
_DESCRIPTORS = Path("/proc/self/fd")
_REPLICA_SOCKET = re.compile(r"control-([0-9]+)-[0-9a-f]+\.sock")


def new_replica_socket() -> str:
    """Containers that share a folder may have the same pid."""
    return f"control-{os.getpid()}-{os.urandom(4).hex()}.sock"


def pid_of(socket: str) -> int | None:
    """None unless that is the name of a replica's socket."""
    return int(found[1]) if (found := _REPLICA_SOCKET.fullmatch(socket)) else None


def sockets_in(state_dir: Path) -> list[str]:
    """The names of those that may be listening, each once. The one that `control.sock` leads to is first."""
    first, replicas = SOCKET_NAME, []
    with suppress(OSError):
        replicas = sorted(each.name for each in state_dir.iterdir() if pid_of(each.name) is not None)
        if (linked := str((state_dir / SOCKET_NAME).readlink())) in replicas:
            first = linked
    return [first, *(name for name in replicas if name != first)]


@contextmanager
def socket_address(state_dir: Path, name: str = SOCKET_NAME) -> Iterator[str]:
    """A path to the socket that is short enough to bind or connect to, valid until the block ends."""
    path = state_dir / name
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield str(path)
    elif _DESCRIPTORS.is_dir():
        folder = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield f"{_DESCRIPTORS}/{folder}/{name}"
        finally:
            os.close(folder)
    else:
        import tempfile

        with tempfile.TemporaryDirectory(dir="/tmp") as private:
            link = Path(private, "state")
            link.symlink_to(state_dir.resolve())
            yield str(link / name)
