"""The rules for resuming a foreign program. They do no I/O, and take the time as an argument.

An *exchange* is one request of the program's, and its reply. The *record* is all that the journal has of them. A
*round* is a reply with what the next request added to it, usually its tools' results. The program *hears* a reply that
is passed on to it, and then runs the tools that it calls. To *splice* is to put recorded rounds into a request, so that
the model sees them although the program has not heard them. Begin with `_splicer`.
"""

from runtime.foreign._splicing._differences import Difference
from runtime.foreign._splicing._formats import FORMATS, Json
from runtime.foreign._splicing._record import blobs_of
from runtime.foreign._splicing._splicer import AskModel, Splicer, UseRecord

__all__ = ["FORMATS", "AskModel", "Difference", "Json", "Splicer", "UseRecord", "blobs_of"]
