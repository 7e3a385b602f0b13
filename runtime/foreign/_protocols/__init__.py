"""The server's side of the three protocols. The client's side is in `runtime.providers`, and is used where it fits."""

from runtime.foreign._protocols._chat import ChatProtocol
from runtime.foreign._protocols._messages import MessagesProtocol
from runtime.foreign._protocols._protocol import MALFORMED, OVERFLOW, Json, ParsedBody, Protocol, updated
from runtime.foreign._protocols._responses import ResponsesProtocol, input_of

PROTOCOLS: dict[str, Protocol] = {each.path: each for each in (ChatProtocol(), ResponsesProtocol(), MessagesProtocol())}

__all__ = ["MALFORMED", "OVERFLOW", "PROTOCOLS", "Json", "ParsedBody", "Protocol", "input_of", "updated"]
