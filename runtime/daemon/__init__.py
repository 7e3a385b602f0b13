"""A runtime that has a process to itself: signals, logs, systemd and reloading."""

from runtime.daemon._daemon import run_daemon
from runtime.daemon._host import host_for_command

__all__ = ["host_for_command", "run_daemon"]
