"""A request that somebody else wrote in a provider's protocol, and the reply as the provider sent it."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, SkipValidation

from runtime.model import Reply, Request

Api = Literal["openai-chat", "openai-responses", "anthropic"]


class VerbatimRequest(Request):
    """A request in a provider's protocol. A server is sent `body`, with only its model, cap and streaming changed.

    The fields of a Request say the same for whatever reads no protocol: estimates of tokens, and scripted models.

    Attributes:
        choices: How many replies it asks for. `max_output_tokens` is for all of them together.
    """

    api: Api
    body: SkipValidation[dict[str, Any]] = Field(repr=False)
    headers: dict[str, str] = Field(repr=False)
    choices: int = 1


class VerbatimReply(Reply):
    """A reply with `events`, the data of each event of its stream."""

    events: SkipValidation[list[bytes]] = Field(repr=False)
