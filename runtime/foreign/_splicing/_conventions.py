"""The calls by which libraries end a conversation or hand it on. These run no tool, and the program must hear them."""

from __future__ import annotations

from runtime.foreign._splicing._formats import ItemCall, Json
from runtime.foreign._splicing._requests import FramedRequest, name_in


def is_output(call: ItemCall, request: FramedRequest) -> bool:
    """Whether its arguments are the structured answer."""
    if call.name.startswith(("final_result", "final_answer")):
        return True
    if not forces_a_call(request.frame):
        return False
    names = list(request.tools)
    if len(names) == 1 and name_in(request.frame["tool_choice"]):
        return True
    classes = [name for name in names if name[:1].isupper()]  # LangChain names them so, and lists them last
    return call.name in classes and names[-len(classes) :] == classes and (len(names) == 1 or classes != names)


def is_hand_off(call: ItemCall, request: FramedRequest) -> bool:
    """The name alone would not do: `transfer_to_savings` may move money."""
    tool = request.tools.get(call.name, {})
    if str(tool.get("function", tool).get("description")).startswith("Handoff to "):
        return True
    is_named_so = call.name.startswith(("transfer_to_", "transfer_back_to_", "handoff", "hand_off"))
    is_to_a_person = "human" in call.name  # which opens a ticket, or pages somebody
    return call.name == "transfer_to_agent" or (is_named_so and call.arguments == "{}" and not is_to_a_person)


def forces_a_call(frame: Json) -> bool:
    choice = frame.get("tool_choice")
    return bool(name_in(choice)) or (choice.get("type") if isinstance(choice, dict) else choice) in ("required", "any")
