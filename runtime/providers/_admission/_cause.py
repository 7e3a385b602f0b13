"""Why a provider is closed, for each call that this holds up."""

from __future__ import annotations

import re
from dataclasses import dataclass

from runtime.providers._admission._protocol import Ticket, TicketOutcome

_WITHOUT_A_REPLY = ("unreachable", "stalled")
_STATUS = re.compile(r"HTTP \d{3}")


@dataclass(slots=True)
class Cause:
    """The reason for a pause or an open circuit.

    A server's error may quote the request. So only that request's session gets its `words`, and others the gist.
    """

    gist: str = ""
    words: str = ""
    asker: tuple[str, str | None] | None = None  # a session and its account

    @classmethod
    def of(cls, ticket: Ticket, outcome: TicketOutcome) -> Cause:
        if outcome.kind in _WITHOUT_A_REPLY:
            return cls(outcome.message)
        what = status[0] if (status := _STATUS.match(outcome.message)) else outcome.kind
        gist = f"{what} for another session, whose error is in the log as provider.fault"
        return cls(gist, outcome.message, (ticket.session, ticket.account))

    def told_to(self, ticket: Ticket) -> str:
        return self.words if self.asker == (ticket.session, ticket.account) else self.gist

    def forget(self, session: str) -> None:
        if self.asker and self.asker[0] == session:
            self.words, self.asker = "", None
