import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.subsumption import SubsumptionController, SubsumptionLayer

WORKER, TACTICAL, STRATEGIC, EXECUTIVE = 5, 10, 20, 40


@pytest.fixture
def controller():
    return SubsumptionController()


@pytest.mark.parametrize(
    ("layer", "value", "levels"),
    [
        ("SURVIVAL", 0, [0]),
        ("WORKER", 1, [1, 9]),
        ("TACTICAL", 2, [10, 19]),
        ("STRATEGIC", 3, [20, 39]),
        ("EXECUTIVE", 4, [40, 1000]),
    ],
)
def test_levels_fall_in_five_layers(controller, layer, value, levels):
    assert SubsumptionLayer[layer] == value
    assert {controller.get_layer_for_level(level) for level in levels} == {SubsumptionLayer[layer]}


def test_a_suppression_lasts_three_turns_by_default(controller):
    assert controller.suppress_agent("boss", STRATEGIC, "w", WORKER, "wait") == (True, "w is suppressed for 3 turns")
    assert controller.get_suppression_info("w") == {"suppressor_id": "boss", "turns_remaining": 3, "reason": "wait"}
    assert [controller.tick_suppressions() for _ in range(4)] == [[], [], ["w"], []]
    assert not controller.is_suppressed("w")
    assert controller.get_suppression_info("w") is None


@pytest.mark.parametrize(
    ("act", "why"),
    [
        (("a", 9, "b", 1, "r"), "only a strictly higher layer"),
        (("a", WORKER, "b", EXECUTIVE, "r"), "only a strictly higher layer"),
        (("b", EXECUTIVE, "b", WORKER, "r"), "cannot suppress itself"),
        (("a", EXECUTIVE, "b", WORKER, " "), "needs a reason"),
        (("a", EXECUTIVE, "b", WORKER, "r", 0), "a whole number from 1 to 10"),
        (("a", EXECUTIVE, "b", WORKER, "r", 2.5), "a whole number from 1 to 10"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(controller, act, why):
    success, message = controller.suppress_agent(*act)
    assert not success
    assert why in message
    assert not controller.is_suppressed("b")


def test_a_worker_can_suppress_an_agent_of_level_zero(controller):
    assert controller.suppress_agent("w", 1, "guard", 0, "r")[0]


@pytest.mark.parametrize("second", ["boss", "chief"])
def test_a_second_suppression_cannot_shorten_the_first(controller, second):
    controller.suppress_agent("boss", STRATEGIC, "w", WORKER, "long", turns=4)
    controller.suppress_agent(second, STRATEGIC, "w", WORKER, "short", turns=1)
    assert [controller.tick_suppressions() for _ in range(4)] == [[], [], [], ["w"]]


@pytest.mark.parametrize(
    ("releaser", "level", "may"),
    [("boss", STRATEGIC, True), ("chief", EXECUTIVE, True), ("peer", 39, False), ("w", WORKER, False)],
)
def test_only_the_suppressor_or_a_layer_above_it_releases(controller, releaser, level, may):
    controller.suppress_agent("boss", STRATEGIC, "w", WORKER, "r")
    assert controller.release_suppression(releaser, level, "w")[0] is may
    assert controller.is_suppressed("w") is not may


def test_a_release_leaves_a_higher_layers_suppression_standing(controller):
    controller.suppress_agent("lead", TACTICAL, "w", WORKER, "r", turns=5)
    controller.suppress_agent("chief", EXECUTIVE, "w", WORKER, "r", turns=2)
    success, message = controller.release_suppression("lead", TACTICAL, "w")
    assert success
    assert "still suppressed by chief" in message
    assert controller.get_suppression_info("w")["turns_remaining"] == 2


def test_releasing_a_free_agent_is_refused(controller):
    assert controller.release_suppression("chief", EXECUTIVE, "w") == (False, "w is not suppressed")


def test_execution_order_is_highest_layer_first_without_the_suppressed(controller):
    levels = {"w1": 1, "boss": 20, "w2": 9, "w3": 5, "chief": 40}
    agents = [{"id": id, "level": level, "mine": True} for id, level in levels.items()]
    controller.suppress_agent("boss", 20, "w3", 5, "r")
    assert controller.get_execution_order(agents) == [agents[4], agents[1], agents[0], agents[2]]


def test_the_prompt_gives_layer_duties_powers_and_status(controller):
    controller.suppress_agent("chief", EXECUTIVE, "lead", TACTICAL, "budget review")
    prompt = controller.format_for_prompt("lead", TACTICAL)
    assert "layer 2 (TACTICAL). Your duties: coordinating a team" in prompt
    assert "You can suppress: SURVIVAL, WORKER." in prompt
    assert "You can be suppressed by: STRATEGIC, EXECUTIVE, an operator." in prompt
    assert "suppressed by chief, 3 turns left (budget review)" in prompt
    assert "[[SUPPRESS" not in controller.format_for_prompt("guard", 0)


def layer_of(level):
    return sum(level >= lowest for lowest in (1, 10, 20, 40))


@given(st.integers(0, 60), st.integers(0, 60))
def test_no_agent_suppresses_its_own_or_a_higher_layer(own, other):
    controller = SubsumptionController()
    success, _ = controller.suppress_agent("a", own, "b", other, "r")
    assert success == controller.is_suppressed("b") == (layer_of(own) > layer_of(other))


@given(st.lists(st.none() | st.tuples(st.sampled_from("ab"), st.integers(-5, 1000)), max_size=40))
def test_nobody_is_suppressed_past_ten_turns_by_one_act(history):
    controller, left = SubsumptionController(), 0
    for act in [*history, *[None] * 10]:
        if act is None:
            controller.tick_suppressions()
            left = max(0, left - 1)
        else:
            controller.suppress_agent(act[0], EXECUTIVE, "w", WORKER, "r", turns=act[1])
            left = max(left, min(act[1], 10))
        assert (controller.get_suppression_info("w") or {"turns_remaining": 0})["turns_remaining"] == left
    assert not controller.is_suppressed("w")
