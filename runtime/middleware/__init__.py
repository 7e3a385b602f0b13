"""The user's own links in the chains of a model call and a tool call. Only a runtime that has some imports this."""

from runtime.middleware._api import Middleware, MiddlewareContext, PendingCall
from runtime.middleware._stacks import Stacks, find_middleware

__all__ = ["Middleware", "MiddlewareContext", "PendingCall", "Stacks", "find_middleware"]
