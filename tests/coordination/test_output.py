"""Teams and plans answer in the format that was asked for, or fail and keep their work."""

import json

import pytest
from pydantic import BaseModel

from runtime import Context, Member, Role, Runtime, Team, UsageError
from runtime.providers import ProviderSettings
from runtime.testing import ScriptedModel, crash_points, fault

pytestmark = pytest.mark.virtual_time


class Verdict(BaseModel):
    ship: bool
    day: str


VERDICT = Verdict(ship=True, day="Friday")
ROLES = {name: Role(prompt=f"You are {name}.") for name in ("ann", "bob", "cy")}
REPORT = {"analysis": "Fine.", "recommendations": [], "confidence_level": 0.5}


def wants_verdict(request):
    return (request.output_schema or {}).get("title") == "Verdict"


def answer(request):
    schema = json.dumps(request.output_schema)
    if wants_verdict(request):
        return '{"day": "Friday",  "ship": true}' if "You are bob" in request.system else VERDICT
    if "confidence_level" in schema:
        return REPORT
    if "confidence" in schema:
        return {"answer": "Friday", "confidence": 1}
    if "steps" in schema:
        return {"steps": [{"id": name, "role": name, "task": "Look.", "needs": []} for name in ("ann", "bob")]}
    return "Ship on Friday."


async def run(script=answer, **options):
    model = ScriptedModel(script)
    async with Runtime(model=model, roles=ROLES) as rt:
        return await rt.run("Ship?", output=Verdict, **options), model.requests


@pytest.mark.parametrize(
    ("options", "calls", "in_format"),
    [
        ({"synthesizer": "cy"}, 3, 1),
        ({"synthesizer": "cy", "rounds": 2}, 6, 2),
        ({}, 3, 1),
        ({"policy": "all"}, 3, 1),
        ({"policy": "resolve"}, 3, 1),
        ({"policy": "quorum", "weighted": True}, 3, 1),
        ({"policy": "quorum"}, 2, 2),  # the two write their keys in different orders
        ({"policy": "best_of", "score": len}, 2, 2),
        ({"policy": lambda answers, pending: None if pending else VERDICT.model_dump_json()}, 2, 0),
    ],
)
async def test_whoever_writes_the_teams_answer_is_given_the_format(options, calls, in_format):
    result, requests = await run(team=Team(roles=["ann", "bob"], **options))
    assert Verdict.model_validate_json(result.output) == VERDICT
    assert (len(requests), sum(map(wants_verdict, requests))) == (calls, in_format)


async def test_a_race_is_not_won_by_an_answer_that_does_not_fit():
    result, _ = await run(
        lambda request: "Yes!" if "You are ann" in request.system else VERDICT,
        team=Team(roles=["ann", "bob"], policy="first"),
    )
    assert Verdict.model_validate_json(result.output) == VERDICT


@pytest.mark.parametrize("synthesizer", ["cy", None])
async def test_an_absence_is_told_to_the_writer_and_in_the_warnings_and_leaves_the_json_whole(synthesizer):
    result, requests = await run(
        lambda request: fault("bad_request") if "You are bob" in request.system else answer(request),
        team=Team(roles=["ann", "bob"], synthesizer=synthesizer),
    )
    assert Verdict.model_validate_json(result.output) == VERDICT
    assert result.warnings[0].startswith("1 of 2 gave no answer: bob")
    assert "1 of 2 gave no answer: bob" in requests[-1].messages[0].text


@pytest.mark.parametrize("options", [{"team": Team(roles=["ann", "bob"], synthesizer="cy")}, {"plan": True}, {}])
async def test_text_is_never_passed_off_as_the_format(options):
    result, _ = await run(lambda request: "Just text." if wants_verdict(request) else answer(request), **options)
    assert (result.status, result.output, result.error.kind) == ("failed", None, "invalid_output")
    assert "Ship on Friday." in result.partial


@pytest.mark.parametrize(("steps", "depth", "calls"), [(2, 3, 4), (1, 3, 3), (0, 0, 1)])
async def test_a_plans_report_has_the_format(steps, depth, calls):
    def script(request):
        said = answer(request)
        return {"steps": said["steps"][:steps]} if isinstance(said, dict) else said

    result, requests = await run(script, plan=True, depth=depth)
    assert Verdict.model_validate_json(result.output) == VERDICT
    assert [wants_verdict(each) for each in requests] == [False] * (calls - 1) + [True]


async def test_the_writers_model_is_checked_at_the_door(monkeypatch):
    monkeypatch.delenv("MISSING_KEY", raising=False)
    providers = {
        "ours": ProviderSettings(wire=ScriptedModel(answer)),
        "theirs": ProviderSettings(api="openai-chat", base_url="http://127.0.0.1:1", api_key_env="MISSING_KEY"),
    }
    team = Team(roles=[Member(role="ann", model="ours/m")])
    async with Runtime(model="theirs/m", providers=providers, roles=ROLES) as rt:
        assert (await rt.run("Ship?", team=team)).status == "completed"
        with pytest.raises(UsageError, match="MISSING_KEY"):
            await rt.submit("Ship?", team=team, output=Verdict)


async def decide(task: str, ctx: Context) -> str:
    verdict = await ctx.ask(Team(roles=["ann", "bob"]), task, output=Verdict)
    return verdict.model_dump_json()


@pytest.mark.parametrize(
    "options",
    [{"team": Team(roles=["ann"]), "output": Verdict}, {"plan": True, "output": Verdict}, {"role": "workflow"}],
)
@pytest.mark.slow
async def test_the_format_survives_a_crash_at_every_write(options):
    for point in crash_points():
        result = await point.run(
            lambda: Runtime(model=ScriptedModel(answer), roles=ROLES | {"workflow": Role(body=decide)}),
            lambda rt: rt.run("Ship?", id="r", **options),
        )
        assert Verdict.model_validate_json(result.output) == VERDICT, point
