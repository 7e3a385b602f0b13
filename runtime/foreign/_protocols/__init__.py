"""The server's side of the three protocols. The client's side is in `runtime.providers`, and is used where it fits."""

from runtime.foreign._protocols._chat import Chat
from runtime.foreign._protocols._messages import Messages
from runtime.foreign._protocols._protocol import MALFORMED, OVERFLOW, Json, Protocol, Reading, updated
from runtime.foreign._protocols._responses import Responses, input_of

PROTOCOLS: dict[str, Protocol] = {each.path: each for each in (Chat(), Responses(), Messages())}

__all__ = ["MALFORMED", "OVERFLOW", "PROTOCOLS", "Json", "Protocol", "Reading", "input_of", "updated"]
