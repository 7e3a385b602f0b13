"""A throw-away PostgreSQL server that listens on a Unix socket of its own."""

from __future__ import annotations

import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "sw0rdfish"


class PostgresServer:
    """Its methods block; call them through `asyncio.to_thread` while a loop has work to do."""

    def __init__(self, folder: Path, clients: str | None = None) -> None:
        self._folder = folder
        self._data = folder / "data"
        self._programs = _find_programs()
        self._databases = itertools.count()
        self._as_user = _unprivileged()
        (folder / "password").write_text(PASSWORD)
        if self._as_user:
            shutil.chown(folder, self._as_user["user"], self._as_user["group"])
        options = ["-U", "beamtree", "-E", "UTF8", "--no-locale", "--no-sync", "-A", "password", "--pwfile=password"]
        self._run("initdb", "-D", self._data, *options)
        with (self._data / "postgresql.conf").open("a") as config:
            config.write(f"listen_addresses = ''\nunix_socket_directories = '{folder}'\nshared_buffers = 32MB\n")
            if "PYTEST_VERSION" in os.environ:  # no test cuts the power, but benchmarks must wait for the disk
                config.write("fsync = off\n")
            if clients:
                config.write("listen_addresses = '0.0.0.0'\n")
                (self._data / "pg_hba.conf").write_text(f"local all all password\nhost all all {clients} password\n")

    @property
    def pid(self) -> int:
        return int((self._data / "postmaster.pid").read_text().split()[0])

    def start(self) -> None:
        """Does nothing if it is running."""
        if not (self._data / "postmaster.pid").exists():
            self._run("pg_ctl", "-D", self._data, "-l", self._folder / "log", "-w", "start")

    def stop(self, mode: str = "fast") -> None:
        """Mode "immediate" is a crash: the next start has to recover."""
        if (self._data / "postmaster.pid").exists():
            self._run("pg_ctl", "-D", self._data, "-m", mode, "-w", "stop")

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://beamtree:{PASSWORD}@/{database}?host={self._folder}"

    def new_database(self) -> str:
        """The URL of a database that is empty."""
        import psycopg

        name = f"test_{next(self._databases)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _run(self, program: str, *arguments: object) -> None:
        command = [self._programs / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._as_user)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")


@contextmanager
def postgres_server(clients: str | None = None) -> Iterator[PostgresServer]:
    """`clients` is a network that may also connect over TCP. That is for use within a network namespace."""
    # Not pytest's folder: the server's user could not enter it, and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="pg-") as folder:
        server = PostgresServer(Path(folder), clients)
        try:
            server.start()
            yield server
        finally:
            server.stop("immediate")


def server_programs() -> Path | None:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), key=lambda path: float(path.parts[-3]))
    found = shutil.which("pg_ctl") or (debian and debian[-1])
    return Path(found).resolve().parent if found else None


def _find_programs() -> Path:
    if programs := server_programs():
        return programs
    raise RuntimeError("PostgreSQL's server programs are missing; on Debian, apt-get install postgresql")


def _unprivileged() -> dict:
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
