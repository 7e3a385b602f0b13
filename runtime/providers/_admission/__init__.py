"""When a request may go: the fair queue, configured and learned limits, pauses and the circuit breaker."""

from runtime.providers._admission._dispatcher import Dispatchers
from runtime.providers._admission._protocol import Admission, Denial, Permit, ProviderSnapshot, Ticket, TicketOutcome
from runtime.providers._admission._share import Share

__all__ = ["Admission", "Denial", "Dispatchers", "Permit", "ProviderSnapshot", "Share", "Ticket", "TicketOutcome"]
