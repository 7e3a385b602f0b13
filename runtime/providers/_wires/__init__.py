"""The wire protocols. Each is a `Dialect`, which does no I/O; `HttpWire` sends it through the vendor's SDK."""

from runtime.providers._wires._http import HttpWire
from runtime.providers._wires._local import LocalWire

__all__ = ["HttpWire", "LocalWire"]
