"""The actors that keep schedules going: `_runtime/_schedules/0`, and under it `_runtime/_schedule.NAME/0` for each."""

from __future__ import annotations

from collections.abc import Mapping

from actors import Actor
from runtime._keys import system_key
from runtime.schedules._firing import Firing
from supervisors import ChildSpec, Supervisor
from supervisors.lowlevel import SUPERVISOR_DEFAULTS

SCHEDULES = system_key("schedules")


class ScheduleActor(Actor):
    def __init__(self, firing: Firing) -> None:
        self._firing = firing

    async def init(self) -> None:
        self.start_task(self._firing.work())

    def describe(self) -> Mapping[str, object]:
        return self._firing.describe()


class ScheduleSupervisor(Supervisor):
    """Reads the list of schedules at each start, since a reload may have changed it."""

    def __init__(self, firings: Mapping[str, Firing]) -> None:
        super().__init__([schedule_spec(each) for each in firings.values()])


def supervisor_spec(firings: Mapping[str, Firing]) -> ChildSpec[ScheduleSupervisor]:
    return ChildSpec(ScheduleSupervisor, SCHEDULES, (firings,), **SUPERVISOR_DEFAULTS)


def schedule_spec(firing: Firing) -> ChildSpec[ScheduleActor]:
    return ChildSpec(ScheduleActor, system_key(f"schedule.{firing.rules.name}"), (firing,))
