"""Where a provider is, and which key goes there."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from runtime.errors import UsageError
from runtime.providers._settings import ProviderSettings, is_http_url

_VENDOR_URLS = {"OPENAI": "https://api.openai.com/v1", "ANTHROPIC": "https://api.anthropic.com"}
_VENDOR_HOSTS = ("api.openai.com", ".openai.azure.com", "api.anthropic.com")
_KEY_SHAPED = re.compile(r"\bsk-[\w*.-]{8,}|(?<=Bearer )[^\s\"']{8,}")
_SHORTEST_SECRET = 4  # hiding a placeholder such as "x" would only garble the message


@dataclass(frozen=True)
class Endpoint:
    """`ambient`: the SDK's usual variables chose it, so its other variables (organisation, headers) apply too."""

    url: str = field(repr=False)
    key: str = field(default="", repr=False)
    key_variable: str | None = None
    ambient: bool = False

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

    def redact(self, text: str) -> str:
        """Servers echo keys, whole or in part."""
        if len(self.key) >= _SHORTEST_SECRET:
            text = text.replace(self.key, "[key]").replace(quote(self.key, safe=""), "[key]")
        return _KEY_SHAPED.sub("[key]", text)


def account_of(name: str, settings: ProviderSettings) -> tuple[str, str]:
    """Equal for providers that use one key at one address, and so share its limits."""
    if settings.wire or settings.api == "local":
        return "", name
    return Endpoint(settings.base_url or _VENDOR_URLS[_vendor(settings)]).address, _key_variable(settings) or ""


def find_endpoint(name: str, settings: ProviderSettings) -> Endpoint:
    """Read the environment. Raises UsageError if it lacks the key."""
    vendor, variable = _vendor(settings), _key_variable(settings)
    url = settings.base_url or os.environ.get(f"{vendor}_BASE_URL", "").strip() or _VENDOR_URLS[vendor]
    if not is_http_url(url):
        raise UsageError("bad_config", f"{vendor}_BASE_URL is not an http:// or https:// address; mend or unset it")
    key = _read_key(name, variable) if variable else ""
    return Endpoint(url, key, variable, ambient=not settings.base_url and variable == f"{vendor}_API_KEY")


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
    return settings.api_key_env or (None if settings.base_url else f"{_vendor(settings)}_API_KEY")


def _read_key(provider: str, variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key:
        shown = variable if len(variable) < 32 or variable.isupper() else "the variable in api_key_env"
        raise UsageError("missing_key", f"provider {provider!r} needs a key, but {shown} is not set; export it")
    if not (key.isascii() and key.isprintable()):
        raise UsageError("bad_key", f"{variable} holds characters that no API key has; copy the key again")
    return key
