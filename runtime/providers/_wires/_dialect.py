"""What the three protocols share: the shape of a codec, and the rules that let a history move between them."""

from __future__ import annotations

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import jiter

from runtime.model import Attachment, Message, Reasoning, Reply, Request, ToolCall, Usage
from runtime.providers._model_limits import CAP_FIELDS
from runtime.providers._settings import ModelSettings
from runtime.providers._tokens import CHARACTERS_PER_TOKEN
from runtime.providers._wire import MEND_JSON
from runtime.providers._wires._schemas import closed_schema

Json = dict[str, Any]
Stop = Literal["end", "length", "refused"]

_UNPORTABLE = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True, slots=True)
class Target:
    """The model that a request is for. `name` is "provider/model"; `vendors` is false for a compatible server.

    `closed_schemas`: it enforces only an output schema whose objects are closed.
    """

    name: str
    model: str
    settings: ModelSettings
    vendors: bool
    prompt_cache: bool
    closed_schemas: bool = False


class Decoder(ABC):
    """Assembles one reply from its events. A malformed event raises ValueError, LookupError or the like."""

    def __init__(self, target: Target, request_body: Json) -> None:
        self.target = target
        self.request_body = request_body
        self.ended = False  # by the protocol's last event
        self.saw_done = False  # the "[DONE]" that ends the stream, whether or not the reply is whole

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Return the text that the event adds. An error event raises Fault."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """None unless the protocol's proof of completion has arrived."""

    @abstractmethod
    def text(self) -> str:
        """The text so far."""

    @abstractmethod
    def unspoken(self) -> tuple[int, int]:
        """The characters so far of tool calls, and of reasoning."""

    def cut_off(self) -> Reply:
        """The reply, if reading stops here. What was written is billed, so it is estimated."""
        text = self.text()
        usage = Usage(output_tokens=(len(text) + sum(self.unspoken())) // CHARACTERS_PER_TOKEN)
        return self._reply(text, (), (), "length", usage)

    @property
    def is_paused(self) -> bool:
        return False

    def continuation(self) -> Json | None:
        """The request that carries on a turn which the server paused."""
        return None

    def _reply(self, text: str, calls: Iterable[ToolCall], blocks: Iterable[Json], stop: Stop, usage: Usage) -> Reply:
        # A call cut off by the output cap can still parse, as plausible but wrong arguments.
        whole_calls = tuple(
            call.model_copy(update={"written_id": call.id or None, "written_by": self.target.name})
            for call in (calls if stop == "end" else ())
        )
        reasoning = tuple(Reasoning(model=self.target.name, block=block) for block in blocks)
        message = Message(role="assistant", text=text, tool_calls=whole_calls, reasoning=reasoning)
        return Reply(message=message, stop="tool_calls" if whole_calls else stop, usage=usage, model=self.target.name)


@dataclass(frozen=True, slots=True)
class Dialect:
    """One protocol: how a request is written, and how its reply is read.

    `optional` maps each parameter that a server may not know to its other name, or to None if it can be dropped.

    `fillers` are for fields that a server may demand of turns which another model wrote. Each puts a placeholder where
    a body lacks its field, and says whether it had to.
    """

    sdk: Literal["openai", "anthropic"]
    path: str
    encode: Callable[[Request, Target], Json]
    decoder: Callable[[Target, Json], Decoder]
    optional: dict[str, str | None]
    fillers: dict[str, Callable[[Json], bool]] = field(default_factory=dict)


def portable_name(name: str) -> str:
    """A model may call a tool by a name that its API then refuses in the history."""
    return _UNPORTABLE.sub("_", name)[:64] or "unnamed"


def arguments_object(call: ToolCall) -> Json:
    return _parse_object(call.arguments) or ({} if _is_empty(call) else {"invalid_json": call.arguments})


def arguments_text(call: ToolCall) -> str:
    """The arguments as written, unless they are no JSON object: servers parse the history, and would refuse it."""
    return call.arguments if is_an_object(call.arguments) else json.dumps(arguments_object(call))


def is_image(attachment: Attachment) -> bool:
    return attachment.media_type.startswith("image/")


def base64_of(attachment: Attachment) -> str:
    return base64.b64encode(attachment.data).decode()


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{base64_of(attachment)}"


def inline_file(attachment: Attachment) -> Json:
    """OpenAI's form of a PDF. A server may go by the name's ending."""
    name = attachment.name or "document"
    return {"filename": name if name.endswith(".pdf") else f"{name}.pdf", "file_data": data_url(attachment)}


def own_blocks(message: Message, target: Target, *types: str) -> list[Json]:
    return [each.block for each in message.reasoning if each.model == target.name and each.block.get("type") in types]


def output_cap(request: Request, target: Target) -> int | None:
    return min(filter(None, (request.max_output_tokens, target.settings.max_output_tokens)), default=None)


def cap_in(body: Json) -> int:
    """The output cap that a request was sent with, or 0."""
    return max(count(body, name) for name in CAP_FIELDS)


def schema_in_words(request: Request) -> Request:
    """For a server that cannot enforce the output schema. An agent's prompt has it already."""
    schema, system = json.dumps(request.output_schema), request.system
    if schema not in system:
        system = f"{system}\n\nAnswer with only JSON that fits this schema: {schema}".lstrip()
    return request.model_copy(update={"system": system, "output_schema": None})


def schema_format(schema: Json, target: Target) -> Json:
    """OpenAI's form of an output schema. Without `strict`, it is only a hint."""
    closed = closed_schema(schema)
    sent = closed if closed and (target.vendors or target.closed_schemas) else schema
    return {"name": "output", "schema": sent, "strict": closed is not None}


def with_tools_usable(request: Request, target: Target) -> Request:
    """Compatible servers hold the whole reply to an output schema, so that no tool call can be written.

    It is therefore enforced only once the model has given an answer, and is asked to mend it.
    """
    if request.output_schema is None or not request.tools or target.vendors:
        return request
    mending = any(last.role == "user" and last.text.endswith(MEND_JSON) for last in request.messages[-1:])
    return request if mending else schema_in_words(request)


def cache_premium(target: Target, usage: Any, *path: str) -> float:
    """What writing to the cache cost above the ordinary price, which is added for every protocol alike."""
    if (price := target.settings.cache_write_price) is None:
        return 0.0
    return count(usage, *path) * (price - target.settings.input_price) / 1e6


def count(usage: Any, *path: str) -> int:
    """A token count, or 0 where the server sent none, null or nonsense."""
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    return int(usage) if isinstance(usage, int | float) and 0 < usage < 1e12 else 0


def is_an_object(text: str) -> bool:
    return _parse_object(text) is not None


def _is_empty(call: ToolCall) -> bool:
    return "".join(call.arguments.split()) in ("", "{}")


def _parse_object(text: str) -> Json | None:
    try:
        value = jiter.from_json(text.encode(errors="replace"), allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
