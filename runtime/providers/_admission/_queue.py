"""Whose turn it is.

Tickets wait in a lane per layer and model. Lanes share turns by weight (stride scheduling), so a higher layer goes
first and a lower one is never starved, and a model at its own limit holds up no other. Within a lane, sessions take
turns, and each session's tickets keep their order.

A retry has stood in line once, so it goes to the front of its session. If the session has nothing else waiting, it goes
to the front of the lane too; otherwise one with many failing calls would take every turn.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

from runtime.providers._admission._protocol import Ticket

LAYER_ADVANTAGE = 4  # turns that a layer gets for each turn of the one below
_TOP_LAYER = 4


@dataclass(slots=True)
class _Lane:
    stride: int
    due: int
    sessions: OrderedDict[str, OrderedDict[str, Ticket]] = field(default_factory=OrderedDict)

    def head(self) -> Ticket:
        return next(iter(next(iter(self.sessions.values())).values()))


class FairQueue:
    """No operation's cost grows with the number of tickets."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[int, str], _Lane] = {}
        self._clock = 0

    def push(self, ticket: Ticket) -> None:
        lane = self._lanes.get((ticket.layer, ticket.model))
        if lane is None:
            stride = LAYER_ADVANTAGE ** (_TOP_LAYER - min(max(ticket.layer, 0), _TOP_LAYER))
            lane = self._lanes[ticket.layer, ticket.model] = _Lane(stride, self._clock + stride)
        tickets = lane.sessions.setdefault(ticket.session, OrderedDict())
        tickets[ticket.id] = ticket
        if ticket.retry:
            tickets.move_to_end(ticket.id, last=False)
            if len(tickets) == 1:
                lane.sessions.move_to_end(ticket.session, last=False)

    def heads(self) -> list[Ticket]:
        """The next ticket of each lane, the most deserving first."""
        return [lane.head() for lane in sorted(self._lanes.values(), key=lambda lane: (lane.due, lane.stride))]

    def take(self, ticket: Ticket) -> None:
        """Remove a head that has had its turn."""
        lane = self._lanes[ticket.layer, ticket.model]
        self._clock = max(self._clock, lane.due)
        lane.due = self._clock + lane.stride  # a lane that was held up saves no turns for later
        lane.sessions.move_to_end(ticket.session)
        self.remove(ticket)

    def remove(self, ticket: Ticket) -> None:
        sessions = self._lanes[ticket.layer, ticket.model].sessions
        del sessions[ticket.session][ticket.id]
        if not sessions[ticket.session]:
            del sessions[ticket.session]
        if not sessions:
            del self._lanes[ticket.layer, ticket.model]
