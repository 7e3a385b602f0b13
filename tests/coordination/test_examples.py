import re

import pytest

from examples import incident, life_coach
from runtime.testing import ScriptedModel

INCIDENT = """\
Turn 1: Checkout errors are rising after today's changes.
  executive: Keep me posted.
  strategist: Nobody changes anything.
  deployer: suppressed by strategist/0: change freeze
  migrator: suppressed by strategist/0: change freeze
  * suppression_created: deployer
  * suppression_created: migrator
Turn 2: Our largest customer cannot pay.
  executive: I am taking command.
  strategist: suppressed by executive/0: a customer is affected
  deployer: suppressed by strategist/0: change freeze
  migrator: suppressed by strategist/0: change freeze
  * suppression_created: strategist
Turn 3: The customer has been called, and errors are falling.
  executive: Back to you.
  strategist: Watching the error rate.
  deployer: suppressed by strategist/0: change freeze
  migrator: suppressed by strategist/0: change freeze
  * suppression_released: strategist
  * suppression_expired: deployer
  * suppression_expired: migrator
Turn 4: The service is healthy again. What is your next step?
  executive: Keep me posted.
  strategist: Watching the error rate.
"""


async def test_the_incident_pauses_overrides_releases_and_expires(capsys):
    model = ScriptedModel(lambda request: "Back to work.")
    await incident.main(model)
    assert capsys.readouterr().out == f"{INCIDENT}  deployer: Back to work.\n  migrator: Back to work.\n"
    assert len(model.requests) == 2


def coach(request):
    name = re.search(r"the specialist (\w+)", request.system)[1]
    title, priority, links = {
        "career": ("Take the promotion", 8, {"synergies": {"domain": "finance", "strength": 0.9}}),
        "finance": ("Save the raise", 6, {}),
        "wellness": ("Turn it down", 10, {"conflicts": {"domain": "career", "severity": "high"}}),
        "relationship": ("Talk to your partner", 9, {"conflicts": {"domain": "career", "severity": "medium"}}),
    }[name]
    report = {f"{kind}_with_other_domains": [{**link, "description": "the new job"}] for kind, link in links.items()}
    return {"analysis": f"The view of {name}.", "recommendations": [{"title": title, "priority": priority}], **report}


async def test_the_life_coach_weighs_a_promotion(capsys):
    model = ScriptedModel(coach)
    await life_coach.main(model)
    response = capsys.readouterr().out
    assert "career has a higher priority than wellness (4 over 2)" in response
    assert response.endswith(
        "1. Take the promotion (career, priority 8)\n"
        "2. Talk to your partner (relationship, priority 9)\n"
        "3. Save the raise (finance, priority 6)\n"
    )
    assert len(model.requests) == 4


@pytest.mark.local_model
@pytest.mark.timeout(900)
async def test_the_incident_runs_on_the_local_model(capsys):
    await incident.main()
    story, _, workers = capsys.readouterr().out.partition(INCIDENT)
    assert (story, workers[:12]) == ("", "  deployer: ")
    assert "suppressed by" not in workers


@pytest.mark.local_model
@pytest.mark.timeout(1800)
async def test_the_life_coach_runs_on_the_local_model(capsys, monkeypatch):
    coaches = life_coach.COACHES  # each takes about 40 s, and two are enough for a conflict
    monkeypatch.setattr(life_coach, "COACHES", coaches.model_copy(update={"roles": coaches.roles[::2]}))
    await life_coach.main()
    response = capsys.readouterr().out
    assert re.search(r"## Top recommendations\n\n1\. .+ \((career|finance|wellness|relationship), priority", response)
