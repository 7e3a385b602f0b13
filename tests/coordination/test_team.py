import pytest
from pydantic import ValidationError

from runtime.agents import BUILT_IN_ROLES
from runtime.coordination import DEFAULT_TEAM, Member, Team
from runtime.errors import UsageError


def test_roles_are_names_tables_or_members():
    team = Team(roles=["a", {"role": "b", "model": "p/m"}, Member(role="a", subtask="x")], deadline="2m", policy="ALL")
    assert [member.role for member in team.roles] == ["a", "b", "a"]
    assert (team.models, team.deadline, team.policy) == (("p/m",), 120, "all")


def test_a_team_goes_through_json_with_its_functions_as_import_paths():
    team = Team(roles=["a", Member(role="b", prompt="Be brief.")], policy="best_of", score=len)
    assert Team.model_validate_json(team.to_json()) == team.model_copy(update={"score": "builtins:len"})


@pytest.mark.parametrize("function", [lambda answer: 0, {}.get])
def test_a_function_with_no_import_path_cannot_be_journalled(function):
    with pytest.raises(UsageError, match="define it at the top of a module"):
        Team(roles=["a"], policy="best_of", score=function).to_json()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"roles": []}, "at least one role"),
        ({"policy": "qourum"}, "did you mean 'quorum'"),
        ({"policy": "quorum", "quorum": 3}, "cannot be reached by 2"),
        ({"judge": "a"}, 'set policy = "best_of"'),
        ({"policy": "best_of", "judge": "a", "score": len}, "not both"),
        ({"policy": "best_of", "score": "len"}, "module:function"),
        ({"policy": "resolve", "strategy": "priority"}, "did you mean 'priority_based'"),
        ({"policy": "resolve", "roles": ["a"] * 65}, "at most 64"),
        ({"deadline": 0}, "greater than 0"),
    ],
)
def test_a_team_that_makes_no_sense_is_refused_with_the_remedy(settings, message):
    with pytest.raises(ValidationError, match=message):
        Team(**{"roles": ["a", "b"], **settings})


@pytest.mark.parametrize(
    ("team", "message"),
    [
        (Team(roles=["critik"]), "did you mean 'critic'"),
        (Team(roles=["critic"], synthesizer="nobody"), "unknown role 'nobody'"),
        (Team(roles=["critic"], policy="no_such_module:f"), "no module"),
        (Team(roles=["critic"], policy="math:pi"), "must be a function"),
        (Team(roles=["critic"], policy="quorum", agree="asyncio:sleep"), "not async"),
    ],
)
def test_check_finds_unknown_roles_and_functions(team, message):
    with pytest.raises(UsageError, match=message):
        team.check(BUILT_IN_ROLES)


def test_the_default_team_needs_no_config():
    DEFAULT_TEAM.check(BUILT_IN_ROLES)
    assert [member.role for member in DEFAULT_TEAM.roles] == ["researcher", "analyzer", "critic"]
