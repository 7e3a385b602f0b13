"""Test your agents with no network, no key and no bill.

model = ScriptedModel([tool_call("lookup", city="Lima"), fault("server_error"), "It is 09:00 in Lima."])
async with Runtime(model=model) as rt:
    ...
"""

from runtime.testing._crash import crash
from runtime.testing._scripted import ScriptedModel, fault, hang, tool_call

__all__ = ["ScriptedModel", "crash", "fault", "hang", "tool_call"]
