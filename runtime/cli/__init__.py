"""The command line. Each command talks to an `Operations`, and does not know what stands behind it."""

from runtime.cli._main import main

__all__ = ["main"]
