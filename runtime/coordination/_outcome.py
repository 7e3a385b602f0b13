"""What came of each member, and of the team."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from runtime._values import Value
from runtime.agents import FinalStatus
from runtime.model import Failure, Usage

_MAX_NAMED = 10


class MemberResult(Value):
    """`name` is the role, or "role/index" where a role repeats. Only a completed member has an output."""

    id: str
    name: str
    role: str
    status: FinalStatus
    output: str | None = None
    error: Failure | None = None
    usage: Usage = Usage()


class TeamOutcome(Value):
    """`members` are those of the round that `output` comes from. `warnings` say what the output lacks."""

    status: FinalStatus
    output: str | None = None
    error: Failure | None = None
    members: tuple[MemberResult, ...] = ()
    warnings: tuple[str, ...] = ()


def answered(output: str, *warnings: str) -> TeamOutcome:
    return TeamOutcome(status="completed", output=output, warnings=warnings)


def failed(kind: str, message: str, output: str | None = None) -> TeamOutcome:
    return TeamOutcome(status="failed", output=output, error=Failure(kind=kind, message=message))


def no_answer(members: Sequence[MemberResult]) -> TeamOutcome:
    """Nobody answered. If that has one cause, such as a bad key, the team's error is of that kind."""
    kinds = {member.error.kind if member.error else "no_answer" for member in members}
    cause = next((f"; {member.name}: {member.error.message}" for member in members if member.error), "")
    outcome = failed(kinds.pop() if len(kinds) == 1 else "no_answer", f"no member of the team answered{cause}")
    if all(member.status == "suppressed" for member in members):
        return outcome.model_copy(update={"status": "suppressed"})
    return outcome


def absences(members: Sequence[MemberResult]) -> list[str]:
    """A warning that names those who did not complete, if any did not."""
    absent = [member for member in members if member.status != "completed"]
    if not absent:
        return []
    named = ", ".join(f"{member.name} ({why_absent(member)})" for member in absent[:_MAX_NAMED])
    more = f" and {len(absent) - _MAX_NAMED} more" if len(absent) > _MAX_NAMED else ""
    return [f"{len(absent)} of {len(members)} gave no answer: {named}{more}"]


def why_absent(member: MemberResult) -> str:
    return f"failed: {member.error.kind}" if member.status == "failed" and member.error else member.status


def joined(members: Iterable[MemberResult]) -> str:
    return "\n\n".join(f"## {member.name}\n\n{member.output}" for member in members if member.output)


def disclosed(outcome: TeamOutcome) -> TeamOutcome:
    """The warnings go into the output too, so that whoever reads only that does not take a part for the whole."""
    if outcome.output is None or not outcome.warnings:
        return outcome
    notes = "\n".join(f"Note: {warning}." for warning in outcome.warnings)
    return outcome.model_copy(update={"output": f"{outcome.output}\n\n{notes}" if outcome.output else notes})


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
