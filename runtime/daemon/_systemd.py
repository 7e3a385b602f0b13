"""The sd_notify protocol: readiness and the watchdog. Outside systemd it does nothing."""

from __future__ import annotations

import asyncio
import os
import socket

import structlog

log = structlog.get_logger()


class Systemd:
    """The service manager's notification socket, as the environment names it."""

    def __init__(self) -> None:
        # Taken out of the environment, so that tools and MCP servers cannot speak for the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog = int(microseconds) / 1e6 if watched and microseconds.isdecimal() else 0.0

    def notify(self, *lines: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto("\n".join(lines).encode(), self._address)
        except OSError as error:
            log.warning("daemon.notify_failed", error=str(error))

    async def feed_watchdog(self) -> None:
        """Runs on the agents' loop on purpose: when that loop freezes, systemd restarts the service."""
        while self._watchdog:
            self.notify("WATCHDOG=1")
            await asyncio.sleep(self._watchdog / 3)
