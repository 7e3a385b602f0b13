"""The rules for resuming a foreign program. They do no I/O, and take the time as an argument."""

from runtime.foreign._splicing._differences import Difference
from runtime.foreign._splicing._formats import FORMATS, Json
from runtime.foreign._splicing._record import blobs_of
from runtime.foreign._splicing._splicer import Hear, Send, Splicer

__all__ = ["FORMATS", "Difference", "Hear", "Json", "Send", "Splicer", "blobs_of"]
