"""The control API: what an operator can ask of a runtime (`operations`), and the ways to ask it.

Importing this package loads only the standard library. The rest is loaded when it is first named.
"""

from __future__ import annotations


from runtime.control import answers, operations
from runtime.control._client import Client
from runtime.control.operations import Operation, Operations

__all__ = ["Client", "Operation", "Operations", "answers", "operations"]
