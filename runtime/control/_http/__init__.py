"""Any `Operations`, served by aiohttp on a thread and an event loop of its own."""

from runtime.control._http._server import HttpServer

__all__ = ["HttpServer"]
