"""Where a program sends its own model calls."""

from __future__ import annotations


class Endpoint:
    """A loopback address, and the token that it takes as an API key. Both end when their agent ends or restarts.

    It is no dataclass, so that nothing writes the token down unasked.
    """

    __slots__ = ("anthropic_base_url", "openai_base_url", "token")

    def __init__(self, url: str, token: str) -> None:
        self.openai_base_url = f"{url}/v1"
        self.anthropic_base_url = url
        self.token = token

    @property
    def env(self) -> dict[str, str]:
        """The variables that lead the official SDKs here, for a child process."""
        return {
            "OPENAI_BASE_URL": self.openai_base_url,
            "OPENAI_API_KEY": self.token,
            "ANTHROPIC_BASE_URL": self.anthropic_base_url,
            "ANTHROPIC_API_KEY": self.token,
        }

    def __repr__(self) -> str:
        return "<Endpoint>"  # a step is known by its arguments, and the port differs in each replay
