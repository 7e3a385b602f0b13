"""Where a provider is, and which key goes there."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

from runtime.errors import UsageError
from runtime.providers._settings import ProviderSettings, has_account_keys, is_http_url, renews_key

_VENDOR_URLS = {"OPENAI": "https://api.openai.com/v1", "ANTHROPIC": "https://api.anthropic.com"}
_VENDOR_HOSTS = ("api.openai.com", ".openai.azure.com", "api.anthropic.com")
_KEY_SHAPED = re.compile(r"\bsk-[\w*.-]{8,}|(?<=Bearer )[^\s\"']{8,}")
_SHORTEST_SECRET = 4  # hiding a placeholder such as "x" would only garble the message
_SHORTEST_OTHER_SECRET = 12  # a header or a query may hold a key, but also a team's name or a date
_LONGEST_KEY = 1 << 16


@dataclass(frozen=True)
class ProviderEndpoint:
    """A provider's URL, key and headers.

    `ambient`: the SDK's usual variables chose it, so its other variables (organisation, headers) apply too.
    """

    url: str = field(repr=False)
    key: str = field(default="", repr=False)
    key_variable: str | None = None
    ambient: bool = False
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    other_secrets: tuple[str, ...] = field(default=(), repr=False)

    @property
    def address(self) -> str:
        """Host and port: the rest of a URL may hold a secret."""
        return urlsplit(self.url).netloc

    @property
    def is_vendors(self) -> bool:
        return (urlsplit(self.url).hostname or "").endswith(_VENDOR_HOSTS)

    @property
    def is_loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def redact(self, text: str, keys: Iterable[str] = ()) -> str:
        """Servers echo keys, whole or in part."""
        others = (*self.headers.values(), *(value for _, value in parse_qsl(urlsplit(self.url).query)))
        secrets = [
            self.key,
            *keys,
            *self.other_secrets,
            *(each for each in others if len(each) >= _SHORTEST_OTHER_SECRET),
        ]
        secrets += [each.partition(" ")[2] for each in secrets]  # without a scheme, such as "Basic"
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[key]").replace(quote(secret, safe=""), "[key]")
        return _KEY_SHAPED.sub("[key]", text)


def key_identity(name: str, settings: ProviderSettings) -> tuple[str, str]:
    """Equal for providers that use one key at one address, and so share its limits."""
    if settings.wire or settings.api == "local" or settings.client is not None or settings.api_key_function:
        return "", name
    sources = (settings.api_key_file or _key_variable(settings) or "", *sorted(settings.headers_env.values()))
    return ProviderEndpoint(settings.base_url or _VENDOR_URLS[_vendor(settings)]).address, " ".join(map(str, sources))


def find_endpoint(name: str, settings: ProviderSettings) -> ProviderEndpoint:
    """Read the environment. Raises UsageError if it lacks the key."""
    if settings.client is not None:
        return ProviderEndpoint("")  # known once the client is made
    vendor, variable = _vendor(settings), _key_variable(settings)
    url = settings.base_url or os.environ.get(f"{vendor}_BASE_URL", "").strip() or _VENDOR_URLS[vendor]
    if not is_http_url(url):
        raise UsageError("bad_config", f"{vendor}_BASE_URL is not an http:// or https:// address; mend or unset it")
    ambient = not settings.base_url and variable == f"{vendor}_API_KEY" and not has_account_keys(settings)
    if variable == "ANTHROPIC_API_KEY" and not (settings.api_key_env or os.environ.get(variable, "").strip()):
        variable = "ANTHROPIC_AUTH_TOKEN" if os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip() else variable
    if settings.api_key_file:
        read_key_file(settings.api_key_file)
    key = read_key(name, variable) if variable else ""
    secret = {header: read_key(name, each) for header, each in settings.headers_env.items()}
    plain = {header: value.strip() for header, value in settings.headers.items()}
    return ProviderEndpoint(url, key, variable, ambient, plain | secret, tuple(secret.values()))


def read_key_file(path: Path) -> str:
    """Raises UsageError."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return checked_key(file.read(_LONGEST_KEY + 1), "the file in api_key_file")
    except OSError as error:  # the path is left out, in case it is the key
        raise UsageError(
            "missing_key", f"the file in api_key_file cannot be read ({error.strerror}); mend it"
        ) from None


def checked_key(key: object, source: str) -> str:
    """Raises UsageError."""
    if not (isinstance(key, str) and (key := key.strip())):
        raise UsageError("missing_key", f"{source} holds no key; it must be the key, as text")
    if not (key.isascii() and key.isprintable() and len(key) <= _LONGEST_KEY):
        raise UsageError("bad_key", f"{source} holds characters that no API key has; copy the key again")
    return key


def ollama_url() -> str:
    """OLLAMA_HOST, as ollama reads it: the scheme and the port are optional."""
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "127.0.0.1"
    if "://" not in host:
        host = f"http://{host}" if re.search(r":\d+$", host) else f"http://{host}:11434"
    if not is_http_url(host := host.replace("://:", "://127.0.0.1:").replace("://0.0.0.0", "://127.0.0.1")):
        raise UsageError("bad_config", 'OLLAMA_HOST is not an address such as "127.0.0.1:11434"; mend or unset it')
    return f"{host}/v1"


def _vendor(settings: ProviderSettings) -> str:
    return "ANTHROPIC" if settings.api == "anthropic" else "OPENAI"


def _key_variable(settings: ProviderSettings) -> str | None:
    # The vendor's key never goes to an address in the config unless the config says so.
    is_chosen = settings.base_url or renews_key(settings) or has_account_keys(settings)
    return settings.api_key_env or (None if is_chosen else f"{_vendor(settings)}_API_KEY")


def read_key(provider: str, variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key:
        shown = variable if len(variable) < 32 or variable.isupper() else "the variable in api_key_env or headers_env"
        raise UsageError("missing_key", f"provider {provider!r} needs a key, but {shown} is not set; export it")
    return checked_key(key, variable)
