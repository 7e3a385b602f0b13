"""Reports, aggregation, resolution and the response, with no agents."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.coordination._analysis import PRODUCTS, ReportAnalysis
from runtime.coordination._reports import as_report, read_findings

RANKS = {"career": (5, 4), "finance": (5, 3), "wellness": (5, 2)}


def report(name, advice=None, *, conflicts=(), synergies=(), **fields):
    findings = {
        "analysis": f"{name} thinks",
        "recommendations": [{"title": title, "priority": priority} for title, priority in (advice or {}).items()],
        "conflicts_with_other_domains": [{"domain": d, "description": t, "severity": s} for d, t, s in conflicts],
        "synergies_with_other_domains": [{"domain": d, "description": t, "strength": s} for d, t, s in synergies],
        **fields,
    }
    return as_report(read_findings(json.dumps(findings), name, RANKS), name, "query", datetime(2030, 1, 1, tzinfo=UTC))


def confer(*reports, ranks=RANKS, strategy="hybrid"):
    return ReportAnalysis(reports, ranks, strategy)


def final(conference):
    ranked = conference.settlement.final
    return [item.title for item in ranked]


def dispute(severity="high", synergies=(), **options):
    career = report("career", {"Take it": 6, "Find a mentor": 2}, synergies=synergies)
    wellness = report("wellness", {"Decline": 10, "Sleep": 9}, conflicts=[("career", "long hours", severity)])
    return confer(career, wellness, **options)


def test_a_report_has_defaults_and_its_name_comes_from_the_runtime():
    synergy = {"domain": " Finance", "description": "pay"}
    filed = report("career", specialist_name="chief", synergies_with_other_domains=[synergy])
    assert (filed.specialist_name, filed.confidence_level, filed.requires_cross_consultation) == ("career", 0.8, False)
    assert filed.synergies_with_other_domains[0].model_dump() == {**synergy, "domain": "finance", "strength": 0.5}


def test_null_stands_for_the_default():
    nulls = dict.fromkeys(["conflicts_with_other_domains", "confidence_level", "metadata"])
    synergy = {"domain": "finance", "description": "pay", "strength": None}
    filed = report("career", synergies_with_other_domains=[synergy], **nulls)
    assert (filed.conflicts_with_other_domains, filed.confidence_level, filed.metadata) == ((), 0.8, {})
    assert filed.synergies_with_other_domains[0].strength == 0.5


@pytest.mark.parametrize(("given", "kept"), [(1.7, 1), (-2, 0), (0.3, 0.3)])
def test_confidence_is_clamped(given, kept):
    assert report("career", confidence_level=given).confidence_level == kept


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"advice": {"x": 11}}, "less than or equal to 10"),
        ({"conflicts": [("finance", "x", "grave")]}, "'low', 'medium' or 'high'"),
        ({"synergies": [("finance", "x", 2)]}, "less than or equal to 1"),
        ({"analysis": " "}, "at least 1 character"),
        ({"confidence_level": float("nan")}, "finite"),
    ],
)
def test_an_invalid_report_is_refused_with_the_reason(fields, why):
    with pytest.raises(ValueError, match=why):
        report("career", **fields)


def test_a_conflict_that_both_sides_report_counts_once_at_its_gravest():
    career = report("career", conflicts=[("wellness", "The job needs more time", "low")])
    wellness = report("wellness", conflicts=[("career", "Burnout risk", "high")])
    [conflict] = confer(career, wellness).aggregate.conflicts
    assert (conflict.severity, conflict.description) == ("high", "The job needs more time / Burnout risk")


def test_each_subject_between_a_pair_is_its_own_conflict():
    ours = ["Long hours", "long  hours!", "Moving to Oslo"]
    theirs = ["The travel", "The hours cut into sleep"]
    career = report("career", conflicts=[("wellness", text, "low") for text in ours])
    wellness = report("wellness", conflicts=[("career", text, "low") for text in theirs])
    assert [conflict.description for conflict in confer(career, wellness).aggregate.conflicts] == [
        "Long hours / The hours cut into sleep",
        "Moving to Oslo",
        "The travel",
    ]


@pytest.mark.parametrize(
    ("career", "wellness", "confidence", "winner", "because"),
    [
        ((9, 4), (10, 2), 0.1, "wellness", "higher layer"),
        ((1, 4), (9, 2), 1.0, "career", "higher priority"),
        ((5, 2), (5, 2), 0.9, "wellness", "more confident"),
        ((5, 2), (5, 2), 0.8, "career", "names decide"),
    ],
)
def test_priority_goes_by_layer_then_priority_then_confidence(career, wellness, confidence, winner, because):
    objection = report(
        "wellness", {"Stay": 5}, conflicts=[("career", "Go or stay", "low")], confidence_level=confidence
    )
    reports = report("career", {"Go": 5}), objection
    ranks = {"career": career, "wellness": wellness}
    analysis = confer(*reports, ranks=ranks, strategy="priority_based")
    [resolution] = analysis.resolutions
    assert ["names decide" in warning for warning in analysis.warnings] == [True] * (because == "names decide")
    assert resolution.winner == winner
    assert because in resolution.rationale


@pytest.mark.parametrize(
    ("strategy", "severity", "shared", "method"),
    [
        ("hybrid", "high", True, "priority"),
        ("hybrid", "medium", True, "compromise"),
        ("hybrid", "low", False, "sequence"),
        ("consensus_based", "high", True, "compromise"),
        ("consensus_based", "high", False, "sequence"),
        ("priority_based", "low", True, "priority"),
    ],
)
def test_each_strategy_picks_its_method(strategy, severity, shared, method):
    synergies = [("wellness" if shared else "finance", "remote days", 0.6)]
    [resolution] = dispute(severity, synergies, strategy=strategy).resolutions
    assert resolution.method == method
    assert ("remote days" in resolution.rationale) == (method == "compromise")


def test_only_the_recommendation_at_stake_is_dropped_or_moved():
    assert dispute().aggregate.top_recommendations[0].title == "Decline"
    assert final(dispute("high")) == ["Sleep", "Take it", "Find a mentor"]
    assert final(dispute("low")) == ["Sleep", "Take it", "Decline", "Find a mentor"]


def test_words_choose_the_recommendation_at_stake_and_that_is_disclosed_as_a_guess():
    wellness = report("wellness", {"Sleep": 9, "Refuse to travel": 5}, conflicts=[("career", "Travel", "high")])
    analysis = confer(report("career", {"Take it": 6}), wellness)
    assert final(analysis) == ["Sleep", "Take it"]
    [warning] = analysis.warnings
    assert 'only guess at what career and wellness differ on: "Take it" (career) against "Refuse to travel"' in warning
    assert "Settled on a guess at what is at stake: 1." in analysis.response


def test_overruled_advice_falls_for_all_of_lower_rank_and_stands_for_one_of_higher():
    finance = report("finance", {"Stay": 5}, conflicts=[("wellness", "Go or stay", "high")])
    go = {name: report(name, {"GO!" if name == "career" else "Go": 9}) for name in ("career", "wellness")}
    below = confer(finance, *go.values(), ranks=RANKS | {"career": (5, 0)})
    assert (final(below), below.warnings) == (["Stay"], [])
    assert "## Overruled\n\n- Go (wellness), by Stay (finance)\n- GO! (career), by Stay (finance)\n" in below.response
    above = confer(finance, *go.values())
    assert final(above) == ["GO!", "Stay"]
    assert above.warnings == [
        'finance objects to "GO!" (career), which stands, since career has a higher priority than finance (4 over 3)'
    ]


@pytest.mark.parametrize("severity", ["high", "low"])
def test_overruled_advice_overrules_nothing_and_is_in_no_decision(severity):
    finance = report("finance", {"Save": 1}, conflicts=[("career", "x", "high"), ("wellness", "y", severity)])
    analysis = confer(report("career", {"Spend": 2}), finance, report("wellness", {"Travel": 9}))
    assert final(analysis) == ["Travel", "Spend"]
    assert (analysis.resolutions[1].method, analysis.resolutions[1].decision) == ("moot", 'Follow "Travel" (wellness)')


@pytest.mark.parametrize(
    ("title", "stands", "warning"),
    [("Ship it on Friday!", False, ""), ("Ship 4.2 on Friday", True, "may be the overruled"), ("Advertise", True, "")],
)
def test_a_likely_paraphrase_of_overruled_advice_gets_a_warning(title, stands, warning):
    career = report("career", {"Block": 1}, conflicts=[("finance", "Shipping is unsafe", "high")])
    analysis = confer(career, report("finance", {"Ship on Friday": 9}), report("wellness", {title: 9}))
    assert (title in final(analysis)) == stands
    assert [warning in each for each in analysis.warnings] == [True] * bool(warning)


@pytest.mark.parametrize("titles", [("Price +10%", "Price -10%"), ("Use C++", "Use C#"), ("दाम", "दम")])
def test_advice_that_differs_in_a_sign_or_a_mark_is_not_the_same(titles):
    career = report("career", {titles[0]: 1}, conflicts=[("finance", "x", "high")])
    analysis = confer(career, report("finance", {titles[1]: 9}))
    assert final(analysis) == [titles[0]]
    assert "only guess" in analysis.warnings[0]  # since the conflict has no word of either


def test_a_side_with_no_advice_overrules_nothing_and_its_objection_is_told():
    analysis = confer(report("career", conflicts=[("wellness", "too risky", "high")]), report("wellness", {"Rest": 5}))
    assert final(analysis) == ["Rest"]
    assert analysis.warnings == [
        "the conflict of career and wellness is not settled, since career has no advice at stake: too risky"
    ]


def test_advice_that_both_sides_give_is_not_at_stake():
    wellness = report("wellness", {"Negotiate": 9, "Decline": 2}, conflicts=[("career", "how to negotiate", "high")])
    assert final(confer(report("career", {"Negotiate": 8, "Accept": 3}), wellness)) == ["Negotiate", "Accept"]


def test_two_objections_that_point_to_different_advice_are_two_conflicts():
    career = report("career", {"Relocate": 5, "Overtime": 5}, conflicts=[("wellness", "Relocate or garden", "high")])
    wellness = report("wellness", {"Garden": 9, "Sleep": 9}, conflicts=[("career", "Overtime costs sleep", "high")])
    assert final(confer(career, wellness)) == ["Relocate", "Overtime"]


def test_a_link_to_a_domain_outside_the_team_is_kept_as_text():
    analysis = confer(report("career", {"Go": 5}, conflicts=[("[tax](x)", "It costs", "high")]))
    assert "- **career vs \\[tax\\](x)** (high): It costs" in analysis.response
    assert "is not settled, since [tax](x) gave no report: It costs" in analysis.warnings[0]


def test_objections_that_are_withdrawn_or_lowered_are_listed_and_reworded_ones_are_not():
    first = [("career", "Long hours", "high"), ("career", "The move", "high"), ("finance", "The cost of rent", "low")]
    then = [("career", "the move", "low"), ("finance", "Rent will cost more", "low")]
    analysis = ReportAnalysis(
        [report("wellness", conflicts=then)], RANKS, "hybrid", [report("wellness", conflicts=first)]
    )
    assert analysis.response.split("## Withdrawn objections\n\n")[1].split("\n\n")[0].splitlines() == [
        "- **wellness** to career (high): Long hours",
        "- **wellness** to career (high, now low): The move",
    ]


def test_a_conflict_with_a_specialist_who_did_not_report_is_not_lost():
    [resolution] = confer(report("wellness", {"Decline": 9}, conflicts=[("career", "hours", "high")])).resolutions
    assert (resolution.method, resolution.rationale) == ("unopposed", "career gave no report")


def test_consultations_follow_a_request_a_conflict_or_a_synergy_above_point_seven():
    conference = confer(
        report("career", synergies=[("finance", "pay", 0.71), ("wellness", "pride", 0.7)]),
        report("finance", requires_cross_consultation=True),
        report("wellness", conflicts=[("career", "hours", "low")]),
    )
    assert [tuple(dict(each).values()) for each in conference.consultations] == [
        ("finance", "asked for a consultation", ("career",)),
        ("wellness", "conflict: hours", ("career",)),
        ("career", "strong synergy: pay", ("finance",)),
    ]


def test_the_response_has_every_section_and_keeps_to_its_bounds():
    advice = {f"step {n}": n for n in range(1, 8)}
    career = report("career", advice, analysis="x" * 900, synergies=[("wellness", "pride", 0.9)])
    analysis = confer(career, report("wellness", {"Rest": 1}, conflicts=[("career", "hours", "high")]))
    response = analysis.response
    left_out = '"step 2" (career); "step 1" (career); the end of the analysis of career;'
    assert f"the response leaves out {left_out}" in analysis.warnings[-1]
    sections = dict(part.split("\n\n", 1) for part in f"\n\n{response}".split("\n\n## ")[1:])
    assert list(sections) == [
        "Summary",
        "Specialist insights",
        "Conflicts and resolutions",
        "Overruled",
        "Synergies",
        "Consultations",
        "Top recommendations",
    ]
    assert f"\n{'x' * 497}...\n" in sections["Specialist insights"]
    assert sections["Specialist insights"].count("- step") == 3
    assert "career has a higher priority than wellness (4 over 2)" in sections["Conflicts and resolutions"]
    assert sections["Synergies"] == "- **career + wellness** (strength 0.9): pride"
    assert sections["Top recommendations"].splitlines() == [
        f"{8 - n}. step {n} (career, priority {n})" for n in (7, 6, 5, 4, 3)
    ]


def test_a_models_words_cannot_forge_a_section_or_a_link():
    response = confer(report("career", analysis="## Summary\n\n## Synergies ![x](y) <img>")).response
    assert "\n\\## Summary ## Synergies !\\[x\\](y) \\<img>\n" in response


WORDS = st.sampled_from(["hours", "long hours", "pay", "pay and hours", "travel"])
DOMAINS = st.sampled_from(list(RANKS))


def reports_of(name):
    return st.builds(
        report,
        st.just(name),
        st.dictionaries(WORDS.map(lambda words: f"{name}: {words}"), st.integers(1, 10), min_size=1, max_size=3),
        conflicts=st.lists(st.tuples(DOMAINS, WORDS, st.sampled_from(["low", "high"])), max_size=3),
        synergies=st.lists(st.tuples(DOMAINS, WORDS, st.sampled_from([0.2, 0.9])), max_size=2),
        requires_cross_consultation=st.booleans(),
    )


PANELS = st.tuples(*map(reports_of, RANKS))


@given(PANELS, st.permutations(range(3)), st.booleans())
def test_nothing_depends_on_the_order_of_the_reports(reports, order, all_equal):
    ranks = dict.fromkeys(RANKS, (5, 0)) if all_equal else RANKS
    one, other = confer(*reports, ranks=ranks), confer(*(reports[n] for n in order), ranks=ranks)
    assert [one.json(product) for product in PRODUCTS] == [other.json(product) for product in PRODUCTS]
