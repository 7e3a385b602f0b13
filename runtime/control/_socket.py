"""What both ends of the control socket agree on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOCKET_NAME = "control.sock"
MAX_MESSAGE = 32 * 2**20  # room for the default limits.attachment_bytes, as base64
MAX_IN_FLIGHT = 20_000  # operations on one connection
_MAX_ADDRESS = 100  # sun_path holds 104 bytes on macOS, 108 on Linux
_DESCRIPTORS = Path("/proc/self/fd")


@contextmanager
def socket_address(state_dir: Path) -> Iterator[str]:
    """A path to the socket that is short enough to bind or connect to, valid until the block ends."""
    path = state_dir / SOCKET_NAME
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield str(path)
    elif _DESCRIPTORS.is_dir():
        folder = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield f"{_DESCRIPTORS}/{folder}/{SOCKET_NAME}"
        finally:
            os.close(folder)
    else:
        import tempfile

        with tempfile.TemporaryDirectory(dir="/tmp") as private:
            link = Path(private, "state")
            link.symlink_to(state_dir.resolve())
            yield str(link / SOCKET_NAME)
