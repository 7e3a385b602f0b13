"""The fair order of a provider's waiting calls.

Tickets wait in a lane per layer and model. Lanes share turns by weight (stride scheduling), so a higher layer goes
first and a lower one is never starved, and a model at its own limit holds up no other. Within a lane accounts take
turns, within an account its sessions do, and each session's tickets keep their order. Tickets with no account count as
one account's. A lane weighs as much again for each account in it, so no account gains by its choice of lane.

Tickets that go out with accounts' own keys have lanes of their own, so the provider's key holds up none of them. There,
an account whose key has no room is held aside until it may have.

A retry has stood in line once, so it goes to the front of its session. If the session has nothing else waiting, it goes
to the front of its account too; otherwise one with many failing calls would take every turn. It gains nothing on other
accounts.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

from runtime.providers._admission._protocol import Ticket

LAYER_ADVANTAGE = 4  # turns that a layer gets for each turn of the one below
_TOP_LAYER = 4

_Sessions = OrderedDict[str, OrderedDict[str, Ticket]]
_Group = tuple[str | None, str]  # an account, and the key that it uses


@dataclass(slots=True)
class _Lane:
    """The tickets of one layer and model. Its next turn is `due`, and each turn puts that off by its `stride`."""

    stride: int
    due: float
    accounts: OrderedDict[_Group, _Sessions] = field(default_factory=OrderedDict)
    held: dict[str, dict[_Group, _Sessions]] = field(default_factory=dict)  # by key

    def head(self) -> Ticket:
        return next(iter(next(iter(next(iter(self.accounts.values())).values())).values()))

    def place_of(self, group: _Group) -> dict[_Group, _Sessions]:
        return self.accounts if group in self.accounts else self.held.get(group[1], self.accounts)


class FairQueue:
    """Tickets, in the order of their turns. No operation's cost grows with the number of tickets or of accounts."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[int, str, bool], _Lane] = {}
        self._clock = 0.0

    def push(self, ticket: Ticket) -> None:
        lane = self._lanes.get(_lane_of(ticket))
        if lane is None:
            stride = LAYER_ADVANTAGE ** (_TOP_LAYER - min(max(ticket.layer, 0), _TOP_LAYER))
            lane = self._lanes[_lane_of(ticket)] = _Lane(stride, self._clock + stride)
        group = ticket.account, ticket.key
        sessions = lane.place_of(group).setdefault(group, OrderedDict())
        tickets = sessions.setdefault(ticket.session, OrderedDict())
        tickets[ticket.id] = ticket
        if ticket.retry:
            tickets.move_to_end(ticket.id, last=False)
            if len(tickets) == 1:
                sessions.move_to_end(ticket.session, last=False)

    def heads(self) -> list[Ticket]:
        """The next ticket of each lane, the most deserving first."""
        lanes = sorted(self._lanes.values(), key=lambda lane: (lane.due, lane.stride))
        return [lane.head() for lane in lanes if lane.accounts]

    def take(self, ticket: Ticket) -> None:
        """Remove a head that has had its turn."""
        lane, group = self._lanes[_lane_of(ticket)], (ticket.account, ticket.key)
        self._clock = max(self._clock, lane.due)
        lane.due = self._clock + lane.stride / len(lane.accounts)  # a lane that was held up saves no turns for later
        lane.accounts.move_to_end(group)
        lane.accounts[group].move_to_end(ticket.session)
        self.remove(ticket)

    def remove(self, ticket: Ticket) -> None:
        lane, group = self._lanes[_lane_of(ticket)], (ticket.account, ticket.key)
        accounts = lane.place_of(group)
        sessions = accounts[group]
        del sessions[ticket.session][ticket.id]
        if not sessions[ticket.session]:
            del sessions[ticket.session]
        if not sessions:
            del accounts[group]
        if not accounts and accounts is not lane.accounts:
            del lane.held[ticket.key]
        if not (lane.accounts or lane.held):
            del self._lanes[_lane_of(ticket)]

    def hold(self, head: Ticket) -> None:
        """Give its account no turn in its lane, until its key is resumed."""
        lane, group = self._lanes[_lane_of(head)], (head.account, head.key)
        lane.held.setdefault(head.key, {})[group] = lane.accounts.pop(group)

    def is_held(self, key: str, model: str) -> bool:
        return any(key in lane.held for (_, its_model, _), lane in self._lanes.items() if its_model == model)

    def resume(self, key: str) -> None:
        for lane in self._lanes.values():
            lane.accounts.update(lane.held.pop(key, {}))


def _lane_of(ticket: Ticket) -> tuple[int, str, bool]:
    return ticket.layer, ticket.model, bool(ticket.key)
