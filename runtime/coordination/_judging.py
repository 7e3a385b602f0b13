"""A judge's choice among answers. Those that pass its window are judged in halves, side by side, then the winners."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from runtime._values import Value
from runtime.agents import OutputFormat
from runtime.coordination._context import CoordinatorContext
from runtime.coordination._gather import AskRole
from runtime.coordination._json_replies import read, record
from runtime.coordination._outcome import MemberResult, TeamOutcome, answered, why_absent

_PROMPT = 'Choose the best of these answers to the task. Reply with only a JSON object: {"best": its number}.'


class _Choice(Value):
    best: int


class Judging:
    """One choice among the distinct answers of a round."""

    def __init__(self, context: CoordinatorContext, ask: AskRole, answers: Sequence[MemberResult]) -> None:
        self._context = context
        self._ask = ask
        self._notes: list[str] = []
        distinct: dict[str | None, MemberResult] = {}
        for answer in answers:
            distinct.setdefault(answer.output, answer)
        self._candidates = list(distinct.values())

    async def run(self, id: str) -> TeamOutcome:
        winner = await self._best(id, self._candidates)
        return answered(winner.output or "", *sorted(self._notes))

    async def _best(self, id: str, candidates: Sequence[MemberResult]) -> MemberResult:
        if len(candidates) == 1:
            return candidates[0]
        judged, names = await self._judged(id, candidates, verbatim=True), ", ".join(x.name for x in candidates)
        if judged.error and judged.error.kind == "context_overflow":
            if len(candidates) > 2:
                halves = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
                winners = await self._context.gather(*(self._best(f"{id}.{n}", x) for n, x in enumerate(halves, 1)))
                return await self._best(f"{id}.final", winners)
            if (judged := await self._judged(f"{id}.summarised", candidates, verbatim=False)).output:
                self._notes.append(f"the answers of {names} were too long to judge whole, so summaries were judged")
        if judged.output:
            return _chosen(candidates, judged.output)
        taken = "this is" if candidates is self._candidates else f"among {names}, the one that went on is"
        why = f"the judge gave no answer ({why_absent(judged)})"
        self._notes.append(f"{taken} the answer of {candidates[0].name}, unjudged: {why}")
        return candidates[0]

    async def _judged(self, id: str, candidates: Sequence[MemberResult], *, verbatim: bool) -> MemberResult:
        schema = record(best={"type": "integer", "minimum": 1, "maximum": len(candidates)})
        shown = "\n\n".join(f"## Answer {number}\n\n{each.output}" for number, each in enumerate(candidates, 1))
        output = OutputFormat(schema, partial(_chosen, candidates))
        return await self._ask(id, prompt=_PROMPT, context=shown, verbatim=verbatim, output=output)


def _chosen(candidates: Sequence[MemberResult], reply: str) -> MemberResult:
    best = read(_Choice, reply).best
    if not 1 <= best <= len(candidates):
        raise ValueError(f"best must be from 1 to {len(candidates)}, not {best}")
    return candidates[best - 1]
