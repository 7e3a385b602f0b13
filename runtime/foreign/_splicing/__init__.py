"""The rules for resuming a foreign program. They do no I/O, and take the time as an argument."""

from runtime.foreign._splicing._differences import Difference
from runtime.foreign._splicing._formats import FORMATS, Json
from runtime.foreign._splicing._record import blobs_of
from runtime.foreign._splicing._splicer import AskModel, Splicer, UseRecord

__all__ = ["FORMATS", "AskModel", "Difference", "Json", "Splicer", "UseRecord", "blobs_of"]
