"""The `[providers.NAME]` tables of the config."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from runtime._settings import Duration, Settings
from runtime.model import Usage
from runtime.providers._wire import Wire
from runtime.providers.local import LocalSettings

_Count = Annotated[int, Field(ge=1)]
_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Timeout = Annotated[Duration, Field(gt=0)]
_KEY_HEADERS = ("authorization", "api-key", "x-api-key")


class RateSettings(Settings):
    """Limits on requests and tokens for each minute."""

    requests_per_minute: _Rate | None = None
    tokens_per_minute: _Rate | None = None


class ModelSettings(RateSettings):
    """What is known about one model. Prices are per million tokens; `extra_body` is added to each request."""

    max_concurrent: _Count | None = None
    context_window: _Count | None = None
    max_output_tokens: _Count | None = None
    attachments: bool = True
    input_price: _Price = 0.0
    output_price: _Price = 0.0
    cached_price: _Price | None = None
    cache_write_price: _Price | None = None
    extra_body: dict[str, Any] = Field(default_factory=dict)

    def cost(self, usage: Usage) -> float:
        cached_price = self.input_price if self.cached_price is None else self.cached_price
        fresh = usage.input_tokens - usage.cached_tokens
        read = fresh * self.input_price + usage.cached_tokens * cached_price
        return (read + usage.output_tokens * self.output_price) / 1e6


class ProviderSettings(RateSettings):
    """One endpoint. With `wire`, that object answers in place of a server.

    `client` is an SDK's async client, such as one for a cloud, or a function that makes one. It and
    `api_key_function` may be given as "module:name".

    An account's calls go out with the key in its variable in `account_keys_env`, or else with the one that
    `account_key_function` returns for its name. With neither they fail, unless `shared_key_fallback` is set.
    """

    model_config = ConfigDict(hide_input_in_errors=True)  # a key pasted into the wrong place must not be echoed

    api: Literal["openai-chat", "openai-responses", "anthropic", "local"] = "openai-chat"
    base_url: str | None = None
    api_key_env: str | None = None
    api_key_file: Path | None = None
    api_key_function: str | Callable[[], object] | None = Field(default=None, repr=False)
    account_keys_env: dict[str, str] = Field(default_factory=dict)
    account_key_function: str | Callable[[str], object] | None = Field(default=None, repr=False)
    shared_key_fallback: bool = False
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    headers_env: dict[str, str] = Field(default_factory=dict)
    client: Any = Field(default=None, repr=False)
    max_concurrent: _Count | None = None
    key_limits: RateSettings | None = None
    max_queue: Annotated[int, Field(ge=0)] = 100_000
    max_attempts: _Count = 10
    max_wait: Duration = 600.0
    first_byte: _Timeout = 300.0
    stream_idle: _Timeout = 120.0
    prompt_cache: bool = True
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    local: LocalSettings = Field(default_factory=LocalSettings)
    wire: Wire | None = Field(default=None, exclude=True)

    @field_validator("base_url")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not is_http_url(url := url.strip()):
            raise ValueError('must be an http:// or https:// address with no password, such as "http://localhost/v1"')
        return url

    @field_validator("api_key_env")
    @classmethod
    def _is_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError('must be the name of an environment variable, such as "LLM_KEY", and not the key itself')
        return name

    @field_validator("api_key_function", "account_key_function", "client")
    @classmethod
    def _names_an_object(cls, given: object) -> object:
        if isinstance(given, dict | list | int | float) or (
            isinstance(given, str) and not re.fullmatch(r"[\w.-]+:[\w.]+", given)
        ):
            raise ValueError('must be of the form "module:name", such as "my_cloud:token"')
        return given

    @field_validator("headers", "headers_env")
    @classmethod
    def _are_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) for name in headers):
            raise ValueError('must have names of headers as its keys, such as "X-Team"')
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ValueError("must have one line of ASCII text as each value")
        return headers

    @field_validator("headers_env", "account_keys_env")
    @classmethod
    def _are_variables(cls, headers: dict[str, str]) -> dict[str, str]:
        for name in headers.values():
            cls._is_a_variable(name)
        return headers

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        keys = [name for name in ("api_key_env", "api_key_file", "api_key_function") if getattr(self, name)]
        if len(keys) > 1:
            raise ValueError(f"`{keys[0]}` and `{keys[1]}` both give the key; keep one")
        unused = [name for name in (*keys, "base_url", "headers", "headers_env") if getattr(self, name)]
        if self.client is not None and unused:
            raise ValueError(f"`{unused[0]}` has no effect beside `client`; give it to the client")
        return self

    @model_validator(mode="after")
    def _can_use_account_keys(self) -> Self:
        if not has_account_keys(self):
            if self.shared_key_fallback:
                raise ValueError("`shared_key_fallback` needs `account_keys_env` or `account_key_function`")
        elif self.client is not None or self.api == "local":
            raise ValueError("accounts' keys cannot go with `client` or the local model; give the provider a base_url")
        elif header := next((x for x in (*self.headers, *self.headers_env) if x.lower() in _KEY_HEADERS), None):
            raise ValueError(f"the header {header} would go out beside each account's key; use api_key_env instead")
        elif self.shared_key_fallback and not has_own_key(self):
            raise ValueError("`shared_key_fallback` needs a key to fall back to; name its variable in api_key_env")
        return self


def has_account_keys(settings: ProviderSettings) -> bool:
    return bool(settings.account_keys_env or settings.account_key_function)


def has_own_key(settings: ProviderSettings) -> bool:
    return bool(settings.api_key_env) or renews_key(settings)


def renews_key(settings: ProviderSettings) -> bool:
    return bool(settings.api_key_file or settings.api_key_function)


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    return valid and url.isprintable() and " " not in url and "@" not in parts.netloc
