"""The `[journal]` section of the config."""

from __future__ import annotations

import os
from typing import Annotated, Self

from pydantic import ByteSize, ConfigDict, Field, SecretStr, field_validator, model_validator

from runtime._settings import Duration, Settings
from runtime.errors import UsageError

_SMALLEST_SIZE = 1_000_000


class JournalSettings(Settings):
    """Where the journal is, and how much it keeps."""

    model_config = ConfigDict(hide_input_in_errors=True)  # a URL may hold a password

    url: SecretStr | None = None
    """A PostgreSQL URL. Without one, the journal is SQLite: in the state folder, or else in memory."""
    url_env: str | None = None
    """The name of an environment variable that holds the URL."""
    max_age: Annotated[Duration, Field(gt=0)] = 30 * 86400.0
    """How long finished runs and idle sessions are kept."""
    max_size: ByteSize | None = None
    """Past this size the oldest of them go sooner. By default 1 GB, or 64 MB in memory."""
    spending_max_age: Annotated[Duration, Field(ge=86400)] = 90 * 86400.0
    """How long after a day's end each account's spending on that day is kept."""
    lease: Annotated[Duration, Field(gt=0)] = 15.0
    """How long a silent owner keeps its sessions from other owners."""

    @field_validator("url")
    @classmethod
    def _is_postgres(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not _is_postgres_url(url.get_secret_value()):
            raise ValueError("must start with postgresql://; leave it out to use SQLite in the state folder")
        return url

    @field_validator("url_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError('must be the name of an environment variable, such as "DATABASE_URL"')
        return name

    @field_validator("max_size")
    @classmethod
    def _has_room(cls, size: ByteSize | None) -> ByteSize | None:
        if size is not None and size < _SMALLEST_SIZE:
            raise ValueError(f'{int(size)} bytes is under the least, 1 MB; write a number and a unit, such as "500MB"')
        return size

    @model_validator(mode="after")
    def _has_one_url(self) -> Self:
        if self.url is not None and self.url_env is not None:
            raise ValueError("url and url_env are both set; keep one")
        return self

    def postgres_url(self) -> str | None:
        """The URL, password and all, or None for SQLite. Raises UsageError if `url_env` leads to no such URL."""
        if self.url_env is None:
            return None if self.url is None else self.url.get_secret_value().strip()
        url = os.environ.get(self.url_env, "").strip()
        if not _is_postgres_url(url):
            state = "does not start with postgresql://" if url else "is not set"
            raise UsageError("bad_config", f"journal.url_env: ${self.url_env} {state}; set it to the database's URL")
        return url


def _is_postgres_url(url: str) -> bool:
    return url.strip().startswith(("postgresql://", "postgres://"))
