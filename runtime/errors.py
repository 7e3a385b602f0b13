"""The errors that the runtime raises. Each has a stable `kind`, and a one-line message with cause and remedy."""

from __future__ import annotations

from typing import Self

from actors import Refusal

__all__ = ["BeamtreeError", "OutcomeUnknown", "UsageError"]


class BeamtreeError(Refusal):
    """Work failed or was refused. Match on `kind`, such as "rate_limited"; `message` is for people."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.kind, self.message)


class UsageError(BeamtreeError):
    """The caller's own mistake, such as an unknown role or a bad config. Trying again will not help."""


class OutcomeUnknown(BeamtreeError):
    """A step began, and nobody saw it end. Unless durable code catches this, its run waits for an operator."""
