"""Model calls that get through: queued fairly, paced, retried, and moved to a fallback when a provider fails.

    reply = await providers.complete(["main/large", "spare/small"], Request(messages=(...,)), timeout=60)

`_admission` decides when a request may go, `_wires` sends it, and `_call` joins the two.
"""

from runtime.providers._admission import (
    Admission,
    Denial,
    Dispatchers,
    Permit,
    ProviderSnapshot,
    Share,
    Ticket,
    TicketOutcome,
)
from runtime.providers._attempt import CallObserver
from runtime.providers._providers import Providers
from runtime.providers._settings import ModelSettings, ProviderSettings
from runtime.providers._tokens import estimate_tokens
from runtime.providers._verbatim import Api, VerbatimReply, VerbatimRequest
from runtime.providers._wire import MEND_JSON, Fault, Listener, MessagesRefused, Quota, Wire
from runtime.providers._wires import encode, import_alone, parse_json, serialise

__all__ = [
    "MEND_JSON",
    "Admission",
    "Api",
    "CallObserver",
    "Denial",
    "Dispatchers",
    "Fault",
    "Listener",
    "MessagesRefused",
    "ModelSettings",
    "Permit",
    "ProviderSettings",
    "ProviderSnapshot",
    "Providers",
    "Quota",
    "Share",
    "Ticket",
    "TicketOutcome",
    "VerbatimReply",
    "VerbatimRequest",
    "Wire",
    "encode",
    "estimate_tokens",
    "import_alone",
    "parse_json",
    "serialise",
]
