"""Runs a stdio server so that neither it nor its children outlive the runtime, even after kill -9.

A script of its own, with no imports of ours: `python guard.py RUNTIME_PID COMMAND...`. The server inherits the three
pipes, so no message passes through here. The last line on stderr says how the server ended.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

LAST_WORDS = "beamtree-guard: "
_GRACE = 1.0
_PARENT_CHECK_MS = 1000


def main(runtime: int, command: list[str]) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a handler, unlike SIG_IGN, is not inherited
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        _end(f"cannot run {command[0]!r}: {error.strerror}")
    threading.Thread(target=_stop_when_abandoned, args=(runtime,), daemon=True).start()
    status = server.wait()
    _end(f"it exited with status {status}" if status >= 0 else f"it was killed by signal {-status}")


def _stop_when_abandoned(runtime: int) -> NoReturn:
    stdin = select.poll()
    stdin.register(0, select.POLLHUP)
    # A fork of the runtime may hold the pipe open after the runtime is gone.
    while not stdin.poll(_PARENT_CHECK_MS) and os.getppid() == runtime:
        pass
    time.sleep(_GRACE)
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE)
    _end("it ignored SIGTERM")


def _end(how: str) -> NoReturn:
    """Take the whole process group along. The SDK made this process its leader."""
    with suppress(OSError):
        os.write(2, f"\n{LAST_WORDS}{how}\n".encode())
    os.killpg(os.getpid(), signal.SIGKILL)
    raise SystemExit


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
