"""Named groups of actors, which an actor leaves when it ends."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from actors import Reason
from actors.lowlevel import Process


@dataclass(frozen=True, slots=True)
class Membership:
    """One actor's place in one group. It watches the actor, to take it out at its end."""

    groups: Groups
    group: Hashable
    process: Process

    def notify(self, reason: Reason) -> None:
        self.groups.leave(self.group, self.process)


class Groups:
    """The members of each group, each with a value. A group exists for as long as it has a member."""

    def __init__(self) -> None:
        self._members: dict[Hashable, dict[Process, object]] = {}

    def join(self, group: Hashable, process: Process, value: object) -> None:
        self._members.setdefault(group, {})[process] = value
        process.watch(Membership(self, group, process))

    def leave(self, group: Hashable, process: Process) -> bool:
        members = self._members.get(group, {})
        if process not in members:
            return False
        del members[process]
        if not members:
            del self._members[group]
        process.unwatch(Membership(self, group, process))
        return True

    def members(self, group: Hashable) -> dict[Process, object]:
        return {process: value for process, value in self._members.get(group, {}).copy().items() if process.alive}

    def names(self) -> list[Hashable]:
        return [group for group, members in self._members.copy().items() if any(each.alive for each in list(members))]
