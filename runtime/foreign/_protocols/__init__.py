"""The server's side of the three protocols. The client's side is in `runtime.providers`, and is used where it fits."""

from runtime.foreign._protocols._chat import Chat
from runtime.foreign._protocols._messages import Messages
from runtime.foreign._protocols._protocol import MALFORMED, Json, Protocol, Reading
from runtime.foreign._protocols._responses import Responses

PROTOCOLS: dict[str, Protocol] = {each.path: each for each in (Chat(), Responses(), Messages())}

__all__ = ["MALFORMED", "PROTOCOLS", "Json", "Protocol", "Reading"]
