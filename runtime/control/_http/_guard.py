"""Who may use the API over TCP: whoever has the token, under a name of ours, and not from another site's page."""

from __future__ import annotations

import fcntl
import hmac
import ipaddress
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from runtime.errors import UsageError

TOKEN_FILE = "http-token"


class AccessGuard:
    """The checks of a request's Host, Origin and token."""

    def __init__(self, token: str, hosts: Iterable[str]) -> None:
        self._token = _bytes(token)
        self._hosts = {_hostname(host) for host in hosts} - {""}

    def check_site(self, host: str, origin: str | None) -> None:
        """A page can point a DNS name of its own at us, but never an IP address, so any address will do as Host."""
        name = _hostname(host)
        if not (name == "localhost" or name in self._hosts or _is_address(name)):
            raise UsageError("forbidden", "this server does not answer to that Host; add it to http.allowed_hosts")
        if origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            raise UsageError("forbidden", "requests from another origin are refused; a proxy must pass Host on")

    def check_token(self, authorization: str) -> None:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_bytes(token.strip()), self._token):
            raise UsageError(
                "unauthorized",
                "the token is missing or wrong; send `Authorization: Bearer TOKEN` with the value of "
                f"http.token_env's variable, or else of {TOKEN_FILE} in the state folder",
            )


def load_token(variable: str | None, state_dir: Path | None) -> str:
    """The configured token, else the one in the state folder, which is made on first use."""
    if variable is not None:
        if token := os.environ.get(variable, "").strip():
            return token
        raise UsageError("missing_token", f"http.token_env names {variable}, which is not set; set it, or drop the key")
    if state_dir is None:
        raise UsageError("missing_token", "HTTP needs a token; set http.token_env, or give the runtime a state folder")
    path = state_dir / TOKEN_FILE
    try:
        return _stored_token(path)
    except (OSError, UnicodeError) as error:
        raise UsageError("missing_token", f"cannot use {path}: {error}; delete it, or set http.token_env") from None


def _stored_token(path: Path) -> str:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # replicas that start together must get the same
        os.fchmod(file.fileno(), 0o600)
        if not (token := file.read().decode("utf-8-sig").strip()):
            token = secrets.token_urlsafe(32)
            file.seek(0)
            file.truncate()
            file.write(f"{token}\n".encode())
            file.flush()
        fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may have a copy of the descriptor
    return token


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _hostname(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
