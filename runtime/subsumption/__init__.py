"""Layers of authority among agents: a higher layer may pause a lower one for a few turns. All of it is pure.

>>> controller = SubsumptionController()
>>> controller.suppress_agent("lead", 25, "worker", 5, "the plan changed", turns=1)
(True, 'worker is suppressed for 1 turn')
>>> controller.tick_suppressions()
['worker']
"""

from runtime.subsumption._controller import SubsumptionController, SuppressionInfo
from runtime.subsumption._layers import SubsumptionLayer
from runtime.subsumption._session import Change, Suppressions
from runtime.subsumption._tokens import quotes_a_token, split_target, why_ignored

__all__ = [
    "Change", "SubsumptionController", "SubsumptionLayer", "SuppressionInfo", "Suppressions", "quotes_a_token",
    "split_target", "why_ignored",
]  # fmt: skip
