"""The name of an actor."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, order=True)
class Key:
    """The name of an actor, written `session/role/index`. A session may hold "/"; a role may not."""

    session: str
    role: str
    index: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.session, str) or not self.session:
            raise ValueError(f"a key's session must be non-empty text, not {self.session!r}")
        if not isinstance(self.role, str) or not self.role or "/" in self.role:
            raise ValueError(f"a key's role must be non-empty text without '/', not {self.role!r}")
        if type(self.index) is not int or self.index < 0:
            raise ValueError(f"a key's index must be a whole number from 0, not {self.index!r}")

    def __str__(self) -> str:
        return f"{self.session}/{self.role}/{self.index}"

    @classmethod
    def parse(cls, text: str) -> Key:
        """The inverse of `str(key)`. Raises ValueError."""
        match text.rsplit("/", 2):
            case [session, role, index] if index.isascii() and index.isdigit():
                return cls(session, role, int(index))
        raise ValueError(f"{text!r} is not a key; write session/role/index, such as s1/researcher/0")
