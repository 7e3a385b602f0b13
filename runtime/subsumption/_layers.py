"""The five layers, and which levels fall in each."""

from __future__ import annotations

from bisect import bisect_right
from enum import IntEnum

_LOWEST_LEVELS = (1, 10, 20, 40)  # of the layers above SURVIVAL


class SubsumptionLayer(IntEnum):
    """A layer of authority. An agent may suppress only those on a lower one."""

    SURVIVAL = 0
    WORKER = 1
    TACTICAL = 2
    STRATEGIC = 3
    EXECUTIVE = 4

    @classmethod
    def of(cls, level: int) -> SubsumptionLayer:
        """The layer of a role's `level`: 0, 1-9, 10-19, 20-39, or 40 and more."""
        return cls(bisect_right(_LOWEST_LEVELS, level))


DUTIES = {
    SubsumptionLayer.SURVIVAL: "limits, safety and degradation",
    SubsumptionLayer.WORKER: "doing tasks",
    SubsumptionLayer.TACTICAL: "coordinating a team",
    SubsumptionLayer.STRATEGIC: "planning and resources",
    SubsumptionLayer.EXECUTIVE: "policy and oversight",
}
