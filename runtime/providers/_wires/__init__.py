"""The wire protocols. Each is a `Dialect`, which does no I/O; `HttpWire` sends it through the vendor's SDK."""

from runtime.providers._wires._http import HttpWire, encode, serialise
from runtime.providers._wires._local import LocalWire
from runtime.providers._wires._sdk import import_alone
from runtime.providers._wires._sse import parse_json

__all__ = ["HttpWire", "LocalWire", "encode", "import_alone", "parse_json", "serialise"]
