"""What a `previous_response_id` stands for in a tool or a step. A body's conversations are in the journal."""

from __future__ import annotations

from runtime.foreign._protocols import Json, input_of, updated
from runtime.providers import parse_json, serialise

MOST_BYTES = 8 << 20  # for each agent


class StoredResponses:
    """The conversations that an agent's latest Responses replies ended, by the reply's id."""

    def __init__(self) -> None:
        self._known: dict[str, bytes] = {}
        self._size = 0

    def add(self, body: Json, reply: Json) -> None:
        """`body` is what `whole_body` gave."""
        if body.get("store") is False or not isinstance(id := reply.get("id"), str):
            return
        data = serialise({"input": [*input_of(body), *reply["output"]], "before": body.get("previous_response_id")})
        self._size += len(data) - len(self._known.pop(id, b""))
        self._known[id] = data
        while self._size > MOST_BYTES:
            self._size -= len(self._known.pop(next(iter(self._known))))

    def whole_body(self, body: Json) -> Json:
        """With as much of the conversation that it names as is known here."""
        if (data := self._known.get(str(body.get("previous_response_id")))) is None:
            return body
        known = parse_json(data)
        return updated(body, input=[*known["input"], *input_of(body)], previous_response_id=known["before"])
