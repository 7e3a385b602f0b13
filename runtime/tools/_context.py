"""What a tool may know about the call it serves."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, cast

from registry import Key
from runtime._attachment import Attachment
from runtime.errors import UsageError
from runtime.tools._endpoint import Endpoint

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

_NO_ENDPOINT = "a tool in another process has no endpoint; make its model calls in a tool that is not isolated"
_NO_ATTACHMENTS = "attachments stay in the runtime's process; give one to an isolated step as an argument"


@dataclass(frozen=True)
class ToolContext:
    """Given to a parameter annotated with this class, which the model never sees.

    `run` and `call_id` stay the same when a call is repeated after a crash, so they make an idempotency key. Only the
    ids are fields, so that `asdict` and `repr` show nothing else. A test may give `deps`, `data` and `account`.
    """

    session: str
    run: str
    key: Key
    call_id: str

    def __init__(
        self,
        session: str,
        run: str,
        key: Key,
        call_id: str,
        *,
        deps: object = None,
        data: dict[str, Any] | None = None,
        account: str | None = None,
    ) -> None:
        vars(self).update(session=session, run=run, key=key, call_id=call_id)
        if deps is not None:
            vars(self)["deps"] = deps
        if data:
            vars(self)["data"] = data
        if account is not None:
            vars(self)["account"] = account

    @cached_property
    def deps(self) -> Any:
        """The runtime's `deps`. Raises UsageError if it has none."""
        raise UsageError("isolated", "deps stay in the runtime's process; give this tool what it needs in `data`")

    @cached_property
    def data(self) -> dict[str, Any]:
        """The run's `data`. It is this context's own copy, so a change to it reaches nobody."""
        return {}

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """References to those of its agent's task, and of the messages that the agent has read."""
        raise UsageError("isolated", _NO_ATTACHMENTS)

    async def load(self, attachment: Attachment) -> Attachment:
        """A reference with its bytes. Raises UsageError unless this run or its session's conversation has them."""
        raise UsageError("isolated", _NO_ATTACHMENTS)

    @cached_property
    def account(self) -> str | None:
        """The run's account, if it has one."""
        return None

    async def send(self, to: Key | str, message: object, topic: str | None = None) -> None:
        """As `Runtime.send`, waiting for room. A call that is repeated after a crash does not send it again."""
        raise UsageError("isolated", "a tool in another process cannot send a message; return it to one that can")

    @property
    def endpoint(self) -> Endpoint:
        """The address and the token for a library's model calls, which then go the way of its agent's own."""
        raise UsageError("isolated", _NO_ENDPOINT)

    def openai_client(self) -> AsyncOpenAI:
        """The official client, set up for `endpoint`. It need not be closed."""
        return cast("AsyncOpenAI", self._client("openai"))

    def anthropic_client(self) -> AsyncAnthropic:
        """The official client, set up for `endpoint`. It need not be closed."""
        return cast("AsyncAnthropic", self._client("anthropic"))

    def _client(self, sdk: Literal["openai", "anthropic"]) -> Any:
        raise UsageError("isolated", _NO_ENDPOINT)


class DurableContext(ToolContext):
    """The base of `Context`. A function that takes one is durable code."""
