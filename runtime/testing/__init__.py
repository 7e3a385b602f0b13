"""Test your agents with no network, no key and no bill.

model = ScriptedModel([tool_call("lookup", city="Lima"), fault("server_error"), "It is 09:00 in Lima."])
async with Runtime(model=model) as rt:
    ...
"""

from runtime.testing._crash import crash
from runtime.testing._crash_points import CrashPoint, crash_points
from runtime.testing._recording import Recording
from runtime.testing._scripted import ScriptedModel, fault, hang, tool_call
from runtime.testing._virtual_time import virtual_time

__all__ = [
    "CrashPoint",
    "Recording",
    "ScriptedModel",
    "crash",
    "crash_points",
    "fault",
    "hang",
    "tool_call",
    "virtual_time",
]
