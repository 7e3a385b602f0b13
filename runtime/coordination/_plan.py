"""A plan as a model writes it, and what makes one valid."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from pydantic import AliasChoices, Field

from runtime._settings import suggest
from runtime._values import Value
from runtime.coordination._json_replies import ModelWritten, Schema, one_of, read, read_strictly, record, several, text
from runtime.coordination._reports import Text


class PlanStep(ModelWritten):
    id: Text
    role: Text
    task: Text
    needs: tuple[Text, ...] = Field(default=(), validation_alias=AliasChoices("needs", "depends_on"))


class Plan(Value):
    steps: tuple[PlanStep, ...]


def read_plan(reply: str, roles: Collection[str], most: int, *, strictly: bool = False) -> tuple[PlanStep, ...]:
    """The steps in a planner's reply. Raises ValueError in words for the model."""
    steps = (read_strictly if strictly else read)(Plan, reply).steps
    if not 1 <= len(steps) <= most:
        raise ValueError(f"a plan has from 1 to {most} steps, not {len(steps)}")
    ids = Counter(step.id for step in steps)
    for step in steps:
        if ids[step.id] > 1:
            raise ValueError(f"{ids[step.id]} steps have the id {step.id}; give each its own")
        if step.role not in roles:
            raise ValueError(f"step {step.id} has the unknown role {step.role!r}; {suggest(step.role, roles)}")
        if unknown := [need for need in step.needs if need not in ids]:
            raise ValueError(f"step {step.id} needs step {unknown[0]}, which is not in the plan")
    try:
        TopologicalSorter({step.id: step.needs for step in steps}).prepare()
    except CycleError as error:
        cycle = " needs ".join(reversed(error.args[1]))
        raise ValueError(f"the plan has a cycle: {cycle}; let each step need only earlier steps") from None
    return steps


def plan_schema(roles: Collection[str], most: int) -> Schema:
    number = {"type": "integer", "minimum": 1, "maximum": most}
    step = record(id=number, role=one_of(roles), task=text(1000), needs=several(number, most=most - 1))
    return record(steps=several(step, least=1, most=most))


def plan_prompt(descriptions: Mapping[str, str], most: int) -> str:
    roles = "\n".join(f"- {role}: {about}" if about else f"- {role}" for role, about in descriptions.items())
    return (
        f"Do not do the task. Write a plan for it, of as few steps as it needs and at most {most}. "
        "A step's agent sees only that step's task and the results of the steps it needs. "
        f"The roles are:\n{roles}\n"
        'Reply with only a JSON object: {"steps": [{"id": 1, "role": ..., "task": ..., "needs": []}, '
        '{"id": 2, "role": ..., "task": ..., "needs": [1]}]}.'
    )
