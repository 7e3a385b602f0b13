"""What came of each member, and of the team."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Self

from runtime import agents
from runtime._values import FinalStatus, Value
from runtime.agents import Outcome
from runtime.model import Failure, Usage

_NOTE_CHARACTERS = 2_000
SETTLED_WITHOUT_IT = "the outcome was settled without it"


class MemberResult(Value):
    """How a team's member, or a plan's step, ended. `name` is the role, or "role/index" where a role repeats.

    Only a completed member has an `output`. What there was of another's, with its subagents' results, is `partial`.
    """

    id: str
    name: str
    role: str
    status: FinalStatus
    output: str | None = None
    error: Failure | None = None
    usage: Usage = Usage()
    partial: str | None = None


class TeamOutcome(Value):
    """What came of a task that a team, a plan or a lone agent was given.

    Attributes:
        output: The answer, or what there was of one if it did not complete.
        members: Those of the round that `output` comes from.
        notes: What the output lacks. `with_notes_shown` writes them under it.
        warnings: These are only listed.
    """

    status: FinalStatus
    output: str | None = None
    error: Failure | None = None
    members: tuple[MemberResult, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def with_notes(self, *notes: str) -> Self:
        return self.model_copy(update={"notes": (*self.notes, *notes)})

    def with_warnings(self, *warnings: str) -> Self:
        return self.model_copy(update={"warnings": (*self.warnings, *warnings)})


def as_member(name: str, outcome: Outcome) -> MemberResult:
    return MemberResult(name=name, **vars(outcome))


def as_team(outcome: Outcome | MemberResult) -> TeamOutcome:
    """One agent's outcome as that of the whole task."""
    return TeamOutcome(status=outcome.status, output=outcome.output or outcome.partial, error=outcome.error)


def answered(output: str, *notes: str) -> TeamOutcome:
    return TeamOutcome(status="completed", output=output, notes=notes)


def failed(kind: str, message: str, output: str | None = None) -> TeamOutcome:
    return TeamOutcome(
        status="failed", output=output, error=Failure(kind=kind, message=clip(message, _NOTE_CHARACTERS))
    )


def no_answer(members: Sequence[MemberResult]) -> TeamOutcome:
    """The outcome if nobody answered. If that has one cause, such as a bad key, its error is of that kind."""
    kinds = {member.error.kind if member.error else "no_answer" for member in members}
    cause = next((f"; {member.name}: {member.error.message}" for member in members if member.error), "")
    outcome = failed(kinds.pop() if len(kinds) == 1 else "no_answer", f"no member of the team answered{cause}")
    if all(member.status == "suppressed" for member in members):
        return outcome.model_copy(update={"status": "suppressed"})
    return outcome


def absences(members: Sequence[MemberResult]) -> list[str]:
    """A warning that names those who did not complete, if any did not."""
    absent = [member for member in members if member.status != "completed"]
    named = ", ".join(f"{member.name} ({why_absent(member)})" for member in absent)
    return [f"{len(absent)} of {len(members)} gave no answer: {named}"] if absent else []


def empty_answers(members: Sequence[MemberResult]) -> list[str]:
    """A warning that names those who completed with nothing to say, as when a reply is nothing but tokens."""
    silent = [member.name for member in members if member.status == "completed" and not member.output]
    return [f"{len(silent)} of {len(members)} gave an empty answer: {', '.join(silent)}"] if silent else []


def why_absent(member: MemberResult) -> str:
    is_unneeded = member.error is not None and member.error.message == SETTLED_WITHOUT_IT
    return "not waited for" if is_unneeded else agents.why_absent(member.status, member.error)


def joined(members: Iterable[MemberResult]) -> str:
    return "\n\n".join(f"## {member.name}\n\n{member.output}" for member in members if member.output)


def finished_work(members: Iterable[MemberResult]) -> str:
    """The answers, and what there was of the others."""
    return "\n\n".join(
        f"## {member.name}{'' if member.output else ', unfinished'}\n\n{text}"
        for member in members
        if (text := member.output or member.partial)
    )


def with_notes_shown(outcome: TeamOutcome, *, is_json: bool = False) -> TeamOutcome:
    """The outcome with its notes under its output, so that whoever reads only that takes no part for the whole.

    An answer that `is_json` has no room for them.
    """
    output = outcome.output
    if output is not None and outcome.notes and not (is_json and outcome.status == "completed"):
        notes = "\n".join(f"Note: {clip(note, _NOTE_CHARACTERS)}." for note in outcome.notes)
        output = f"{output}\n\n{notes}" if output else notes
    return outcome.model_copy(update={"output": output, "notes": (), "warnings": (*outcome.notes, *outcome.warnings)})


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
