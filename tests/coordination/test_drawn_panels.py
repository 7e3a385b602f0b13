"""Panels of up to 30 specialists are drawn from a seed, run as real teams, and compared with a plain fixed point."""

import asyncio
import random
import re
from dataclasses import dataclass, field

import pytest

from runtime import Member, Role, Team
from runtime.testing import ScriptedModel, fault, hang
from tests.support.faults import virtual_runtime

ABSENCES = {"fails": fault("bad_request"), "hangs": hang(), "rambles": "I would rather not say."}


@dataclass
class Specialist:
    name: str
    level: int
    priority: int
    confidence: float
    absence: str | None
    required: bool
    advice: dict[str, int]
    objections: list = field(default_factory=list)  # each is the other, our title, theirs, and the severity

    @property
    def rank(self):
        return -(self.level // 10), -self.priority, -self.confidence, self.name

    def reply(self):
        return ABSENCES.get(self.absence) or {
            "analysis": f"said by {self.name}",
            "recommendations": [{"title": title, "priority": priority} for title, priority in self.advice.items()],
            "conflicts_with_other_domains": [
                {"domain": other.name, "description": f"{ours} excludes {theirs}", "severity": severity}
                for other, ours, theirs, severity in self.objections
            ],
            "confidence_level": self.confidence,
        }


def draw(seed):
    chance = random.Random(seed)
    size = chance.choice([2, 3, 5, 8, 15, 30])
    titles = [f"do{n:02}" for n in range(max(4, size))]  # few, so that several give the same advice
    panel = [
        Specialist(
            name=f"s{n:02}",
            level=chance.choice([5, 5, 5, 10, 20]),
            priority=chance.randrange(3),
            confidence=chance.choice([0.5, 0.8]),
            absence=chance.choice([*ABSENCES, *[None] * 15]),
            required=chance.random() < 0.5 / size,
            advice={title: chance.randint(1, 10) for title in chance.sample(titles, chance.choice([0, 1, 1, 2, 3]))},
        )
        for n in range(size)
    ]
    for one in panel:
        for other in chance.choices(panel, k=chance.randrange(4)):
            ours, theirs = ([x for x in a.advice if x not in b.advice] for a, b in ((one, other), (other, one)))
            if one is not other and (ours or not one.advice) and (theirs or not other.advice):
                stake = chance.choice(ours or ["nothing"]), chance.choice(theirs or ["nothing"])
                one.objections.append((other, *stake, chance.choice(["low", "high", "high"])))
    return panel, chance


def expected(panel):
    """The recommendations that are overruled, and the urgency of the others, by iterating until nothing changes."""
    present = [each for each in panel if not each.absence]
    severities = {}
    for one in present:
        for other, ours, theirs, severity in one.objections:
            if not other.absence and one.advice and other.advice:
                (winner, title), (loser, lost) = sorted([(one, ours), (other, theirs)], key=lambda side: side[0].rank)
                severities.setdefault((winner.name, title, loser.name, lost), set()).add(severity)
    ranks = {each.name: each.rank for each in present}
    given = {(each.name, title): priority for each in present for title, priority in each.advice.items()}
    attacks = [
        ((winner, title), target, "high" in severity)
        for (winner, title, _, lost), severity in severities.items()
        for target in given
        if target[1] == lost and ranks[target[0]] > ranks[winner]
    ]
    overruled, urgency = set(), dict(given)
    for _ in panel:
        overruled = {target for source, target, drops in attacks if drops and source not in overruled}
    for _ in panel:
        for source, target, drops in attacks:
            if not drops and source not in overruled:
                urgency[target] = min(urgency[target], urgency[source])
    return overruled, {item: urgency[item] for item in given if item not in overruled}


async def run(panel, chance):
    delays = {each.name: chance.random() for each in panel}
    replies = {each.name: each.reply() for each in panel}

    async def respond(request):
        await asyncio.sleep(delays[name := request.system[:3]])
        return replies[name]

    roles = {each.name: Role(prompt=each.name, level=each.level, priority=each.priority) for each in panel}
    team = Team(roles=[Member(role=each.name, required=each.required) for each in panel], policy="resolve", deadline=30)
    async with virtual_runtime(model=ScriptedModel(respond), roles=roles) as rt:
        return await rt.run("What now?", team=team)


def section(result, title):
    return result.output.partition(f"## {title}\n\n")[2].split("\n\n")[0]


@pytest.mark.virtual_time
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 60), marks=pytest.mark.slow)], ids=str)
async def test_what_stands_is_the_grounded_extension_whoever_is_absent_and_whoever_answers_first(seeds):
    for seed in seeds:
        panel, chance = draw(seed)
        result, again = await run(panel, chance), await run(panel, chance)
        assert (result.output, result.partial, result.warnings) == (again.output, again.partial, again.warnings), seed

        present = [each for each in panel if not each.absence]
        named = set(re.findall(r"s\d\d", next((each for each in result.warnings if "gave no answer" in each), "")))
        assert named == {each.name for each in panel if each.absence}, seed
        if any(each.required and each.absence for each in panel):
            assert (result.status, result.error.kind, result.output) == ("failed", "incomplete", None), seed
            assert all(f"said by {each.name}" in result.partial for each in present), seed
        elif not present:
            assert result.output is None, seed
        else:
            check_settlement(panel, result, seed)


def check_settlement(panel, result, seed):
    overruled, urgency = expected(panel)
    listed = re.findall(r"(?m)^- (\w+) \((\w+)\), by", section(result, "Overruled"))
    assert {(name, title) for title, name in listed} == overruled, seed
    top = [(name, title) for title, name in re.findall(r"\. (\w+) \((\w+),", section(result, "Top recommendations"))]
    most_urgent = {title: points for (_, title), points in sorted(urgency.items(), key=lambda each: each[1])}
    assert [urgency[item] for item in top] == sorted(most_urgent.values(), reverse=True)[:5], seed
    assert len({title for _, title in top}) == len(top), seed
