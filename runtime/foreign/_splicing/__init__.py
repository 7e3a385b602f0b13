"""The rules for resuming a foreign program. They do no I/O, and take the time as an argument."""

from runtime.foreign._splicing._differences import Difference
from runtime.foreign._splicing._formats import Json
from runtime.foreign._splicing._record import blobs_of, request_body
from runtime.foreign._splicing._splicer import Hear, Send, Splicer

__all__ = ["Difference", "Hear", "Json", "Send", "Splicer", "blobs_of", "request_body"]
