"""The policies that can end a round early. Each is fed answers as they come, and says when the outcome is settled."""

from __future__ import annotations

import json
import math
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from runtime.agents import OutputFormat, folded
from runtime.coordination._json_replies import FRACTION, Confidence, ModelWritten, read, read_strictly, record, text
from runtime.coordination._outcome import MemberResult, TeamOutcome, answered, failed, why_absent
from runtime.coordination._team import Team
from runtime.errors import BeamtreeError

VOTE_PROMPT = 'Reply with only a JSON object: {"answer": your short answer, "confidence": a number from 0 to 1}.'

_ROUNDING = 1e-9  # 0.7 + 0.1 is a little under 0.8


class Vote(ModelWritten):
    answer: str
    confidence: Confidence = 0.8


VOTE_FORMAT = OutputFormat(record(answer=text(1000), confidence=FRACTION), partial(read_strictly, Vote))


class Tally(Protocol):
    """A policy's count of the answers in one fan-out."""

    def count(self, seat: int, member: MemberResult, *, is_earlier: bool) -> None:
        """Take in a completed member. If `is_earlier`, it gave no answer in this round, and this one stands."""

    def verdict(self, pending: int) -> TeamOutcome | None:
        """The outcome, if the members still at work cannot change it."""


def new_tally(team: Team, *, is_json: bool = False) -> Tally:
    if callable(team.policy):
        return UserPolicy(team.policy)
    if team.policy == "first":
        return First()
    return Quorum(team, is_json=is_json) if team.policy == "quorum" else Everyone()


def missing_required(team: Team, members: Sequence[MemberResult]) -> TeamOutcome | None:
    """The team's failure, if a required member has no answer."""
    missing = [each for member, each in zip(team.roles, members, strict=True) if member.required and not each.output]
    named = "; ".join(
        f"{each.name} is required, and gave no answer ({each.error.message if each.error else why_absent(each)})"
        for each in missing
    )
    return failed("incomplete", named) if missing else None


class Everyone:
    """The tally that waits for all."""

    def count(self, seat: int, member: MemberResult, *, is_earlier: bool) -> None:
        pass

    def verdict(self, pending: int) -> None:
        return None


class First:
    """The tally that takes the first answer."""

    def __init__(self) -> None:
        self._answer = ""

    def count(self, seat: int, member: MemberResult, *, is_earlier: bool) -> None:
        if not (is_earlier or self._answer.strip()):
            self._answer = member.output or ""

    def verdict(self, pending: int) -> TeamOutcome | None:
        return answered(self._answer) if self._answer.strip() else None


@dataclass(slots=True)
class _VoteGroup:
    answer: str
    votes: float = 0.0


class Quorum:
    """The tally that waits for enough votes. With `is_json`, the order of an answer's keys counts for nothing."""

    def __init__(self, team: Team, *, is_json: bool = False) -> None:
        self._is_json = is_json
        majority = len(team.roles) / 2 + 2 * _ROUNDING if team.weighted else len(team.roles) // 2 + 1
        self._needed = team.quorum or majority
        self._weighted = team.weighted
        self._agree = team.agree
        self._groups: dict[str, _VoteGroup] = {}
        self._leader = _VoteGroup("")
        self._required = {seat for seat, member in enumerate(team.roles) if member.required}
        self._required_votes: dict[str, _VoteGroup] = {}

    def count(self, seat: int, member: MemberResult, *, is_earlier: bool) -> None:
        reply = member.output or ""
        vote = read(Vote, reply) if self._weighted else Vote(answer=reply, confidence=1)
        if vote.answer.strip():
            group = self._group_of(vote.answer)
            group.votes += vote.confidence
            self._leader = max(self._leader, group, key=lambda group: group.votes)
            if seat in self._required:
                self._required_votes[member.name] = group

    def verdict(self, pending: int) -> TeamOutcome | None:
        required = ", ".join(sorted(self._required_votes))
        leader = next(iter(self._required_votes.values()), self._leader)
        if len(self._required_votes) < len(self._required) or any(
            x is not leader for x in self._required_votes.values()
        ):
            return failed("no_quorum", "a quorum must include every required member, and they do not all agree")
        if leader.votes + _ROUNDING >= self._needed:
            return answered(leader.answer)
        if leader.votes + pending + _ROUNDING >= self._needed:
            return None
        answer = f"the answer of {required}, which a quorum must include, cannot" if required else "no answer can"
        most = "it has" if required else "the most that one has is"
        return failed("no_quorum", f"{answer} get {self._needed:g} votes; {most} {leader.votes:g}")

    def _group_of(self, answer: str) -> _VoteGroup:
        if not callable(self._agree):
            plain = json.dumps(json.loads(answer), sort_keys=True, ensure_ascii=False) if self._is_json else answer
            return self._groups.setdefault(folded(plain), _VoteGroup(answer))
        for group in self._groups.values():
            if _call_user("agree", self._agree, group.answer, answer):
                return group
        return self._groups.setdefault(answer, _VoteGroup(answer))


class UserPolicy:
    """The tally of the user's function, which gets the answers in the team's order, whoever was faster."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        self._policy = policy
        self._seats: list[int] = []
        self._answers: list[MemberResult] = []

    def count(self, seat: int, member: MemberResult, *, is_earlier: bool) -> None:
        place = bisect(self._seats, seat)
        self._seats.insert(place, seat)
        self._answers.insert(place, member)

    def verdict(self, pending: int) -> TeamOutcome | None:
        if not self._answers:
            return None
        answer = _call_user("policy", self._policy, self._answers.copy(), pending)
        if answer is None:
            return None if pending else failed("undecided", "the team's policy function chose no answer")
        if not isinstance(answer, str):
            raise _faulty("policy", f"returned {type(answer).__name__}; it must return a str or None")
        return answered(answer)


def best_scored(answers: Sequence[MemberResult], score: Callable[..., Any]) -> MemberResult:
    """The answer with the highest score. A tie goes to the member listed first."""

    def points(member: MemberResult) -> float:
        given: float = _call_user("score", lambda: float(score(member.output)))
        if math.isnan(given):
            raise _faulty("score", "returned NaN; it must return a number")
        return given

    return max(answers, key=points)


def _call_user(option: str, function: Callable[..., Any], *args: object) -> Any:
    """Call the user's function. A fault in it fails the round; crashing the coordinator would only repeat it."""
    try:
        return function(*args)
    except Exception as error:
        raise _faulty(option, f"raised {type(error).__name__}: {error}") from error


class PolicyError(BeamtreeError):
    """The user's own function raised, or returned something of the wrong type."""


def _faulty(option: str, problem: str) -> PolicyError:
    return PolicyError("policy_failed", f"the team's {option} function {problem}")
