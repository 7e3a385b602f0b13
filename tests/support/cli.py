"""Running commands and a daemon in tests.

    project = Project(tmp_path)
    project.configure(faultline, '[roles.clerk]\\ntools = ["my_tools:lookup"]')
    with project.daemon() as daemon:
        assert project.run("run", "Hello", "--role", "clerk").status == 0

`run` calls the command in this process, which is quick; `start` and `daemon` give real processes. In tests those are
forks (see `forks`), unless they are given `imports=None`.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import json
import logging
import os
import pty
import select
import struct
import subprocess
import tempfile
import termios
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from runtime.cli import main
from tests.support.faultline import Faultline
from tests.support.forks import WITH_BOTH_SDKS, WITH_OPENAI, python
from tests.support.waiting import PATIENCE, until_blocking


@dataclass(frozen=True)
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self) -> Any:
        return json.loads(self.out)

    @property
    def json_lines(self) -> list[Any]:
        return [json.loads(line) for line in self.out.split("\n") if line]


class Process:
    """A command in a process of its own. Its output goes to files, so it never waits for a reader."""

    def __init__(self, popen: subprocess.Popen[bytes], out: Path, err: Path) -> None:
        self.popen, self._out, self._err = popen, out, err

    @property
    def out(self) -> str:
        return self._out.read_text()

    @property
    def err(self) -> str:
        return self._err.read_text()

    def wait(self) -> Finished:
        return Finished(self.popen.wait(PATIENCE), self.out, self.err)

    def wait_log(self, event: str) -> dict[str, Any]:
        def logged() -> dict[str, Any] | None:
            ended = self.popen.poll() is not None
            lines = [line for line in self.err.split("\n")[:-1] if f'"{event}"' in line]
            assert lines or not ended, f"it ended without {event}:\n{self.err}"
            return json.loads(lines[-1]) if lines else None

        return until_blocking(logged)


class Terminal:
    """The far end of a command's pseudo-terminal. `screen` is all that the command has written."""

    def __init__(self, popen: subprocess.Popen[bytes], descriptor: int) -> None:
        self.popen, self._descriptor, self._written = popen, descriptor, b""

    @property
    def screen(self) -> str:
        with contextlib.suppress(OSError):
            while select.select([self._descriptor], [], [], 0)[0] and (data := os.read(self._descriptor, 65536)):
                self._written += data
        return self._written.decode(errors="replace")

    def type(self, keys: str) -> None:
        os.write(self._descriptor, keys.encode())

    def wait_for(self, text: str, times: int = 1) -> None:
        until_blocking(lambda: self.screen.count(text) >= times)

    def wait(self) -> int:
        until_blocking(lambda: self.screen is not None and self.popen.poll() is not None)
        return self.popen.returncode


class Project:
    """A user's folder, with a beamtree.toml whose state folder is inside it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = folder / "beamtree.toml"
        self.state_dir = folder / "state"
        self.configure()

    def configure(
        self, service: Faultline | None = None, more: str = "", *, api: str = "openai-chat", **provider: object
    ) -> None:
        """With a `service`, that is the provider "main" and the default model. `more` is further TOML."""
        lines = ["[runtime]", 'state_dir = "state"']
        if service:
            keys = service.provider(api, **provider).items()
            lines += ['model = "main/m"', "[providers.main]", *(f"{key} = {json.dumps(value)}" for key, value in keys)]
        self.config.write_text("\n".join([*lines, more]))

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name

    def run(self, *arguments: object) -> Finished:
        with tempfile.TemporaryFile("w+", encoding="utf-8") as out, io.StringIO() as err, _logging_restored():
            with contextlib.chdir(self.folder), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                status = main([str(argument) for argument in arguments])
            gc.freeze()  # as conftest.py had it: a command that hosts a runtime unfreezes everything at its end
            out.seek(0)
            return Finished(status, out.read(), err.getvalue())

    @contextlib.contextmanager
    def start(self, *arguments: object, **popen: Any) -> Iterator[Process]:
        """Killed at the end of the block, if it is still running."""
        output = Path(tempfile.mkdtemp(dir=self.folder))
        with (output / "out").open("wb") as out, (output / "err").open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            with self._process(arguments, **streams | popen) as process:
                yield Process(process, output / "out", output / "err")

    @contextlib.contextmanager
    def daemon(self, *options: object, **popen: Any) -> Iterator[Process]:
        with self.start(*options, **popen) as daemon:
            daemon.wait_log("daemon.ready")
            yield daemon

    @contextlib.contextmanager
    def terminal(self, *arguments: object) -> Iterator[Terminal]:
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 200, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
        try:
            with self._process(arguments, env=environment, **streams) as process:
                yield Terminal(process, ours)
        finally:
            os.close(ours)
            os.close(theirs)

    @contextlib.contextmanager
    def _process(
        self, arguments: tuple[object, ...], program: Sequence[str] = ("-m", "runtime"), **popen: Any
    ) -> Iterator[subprocess.Popen[bytes]]:
        speaks_anthropic = self.config.exists() and "anthropic" in self.config.read_text()
        popen.setdefault("imports", WITH_BOTH_SDKS if speaks_anthropic else WITH_OPENAI)
        with python(*program, *arguments, cwd=self.folder, **popen) as process:
            try:
                yield process
            finally:
                process.kill()


@contextlib.contextmanager
def _logging_restored() -> Iterator[None]:
    """A command that hosts a runtime sets up logging for the whole process."""
    root = logging.getLogger()
    handlers, level, earlier = root.handlers[:], root.level, structlog.is_configured() and structlog.get_config()
    root.handlers.clear()
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
        logging.captureWarnings(False)
        structlog.configure(**earlier) if earlier else structlog.reset_defaults()
