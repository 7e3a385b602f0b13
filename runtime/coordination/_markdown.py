"""The one response, in Markdown, that a team of specialists gives."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from runtime.coordination._aggregate import Aggregate, Ranked, plain, ranked_of
from runtime.coordination._consultation import Consultation, Withdrawal
from runtime.coordination._outcome import clip
from runtime.coordination._reports import SpecialistReport
from runtime.coordination._resolution import Settlement

INSIGHT_CHARACTERS = 500
TOP_OF_EACH = 3

_ONLY_IF_ANY = ("Overruled", "Withdrawn objections")
_MARKUP = re.compile(r"[\\`*\[\]<]|^[#>~+=|_-]")


def unified_response(
    reports: Sequence[SpecialistReport],
    summary: Aggregate,
    settlement: Settlement,
    consultations: Sequence[Consultation],
    withdrawals: Sequence[Withdrawal],
) -> str:
    by_name = {report.specialist_name: report for report in reports}
    final, guesses = settlement.final, sum(each.guessed for each in settlement.resolutions)
    overview = [
        f"Specialists: {', '.join(standing.name for standing in summary.specialists)}.",
        f"No report from: {', '.join(summary.absent)}." if summary.absent else "",
        f"Conflicts: {len(summary.conflicts)}.",
        f"Settled on a guess at what is at stake: {guesses}." if guesses else "",
        f"Synergies: {len(summary.synergies)}.",
        f"Top recommendation: {_text(final[0].title)}" if final else "",
    ]
    sections = {
        "Summary": [" ".join(filter(None, overview))],
        "Specialist insights": ["\n\n".join(_insight(by_name[each.name], settlement) for each in summary.specialists)],
        "Conflicts and resolutions": [
            f"- **{' vs '.join(map(_text, each.conflict.between))}** ({each.conflict.severity}): "
            f"{_text(each.conflict.description)}\n"
            f"  - Resolution ({each.method}{', on a guess' if each.guessed else ''}): {_text(each.decision)}\n"
            f"  - Rationale: {_text(each.rationale)}"
            for each in settlement.resolutions
        ],
        "Overruled": [f"- {_given(item)}, by {_given(by)}" for item, by in settlement.overruled.items()],
        "Withdrawn objections": [
            f"- **{each.specialist}** to {_text(each.objection.domain)} ({each.objection.severity}"
            f"{f', now {each.lowered_to}' if each.lowered_to else ''}): {_text(each.objection.description)}"
            for each in withdrawals
        ],
        "Synergies": [
            f"- **{' + '.join(map(_text, each.between))}** (strength {each.strength:g}): {_text(each.description)}"
            for each in summary.synergies
        ],
        "Consultations": [
            f"- **{each.trigger_specialist}** with {_text(', '.join(each.recommended_consultants)) or 'no one'}: "
            f"{_text(each.reason)}"
            for each in consultations
        ],
        "Top recommendations": [
            f"{place}. {_text(item.title)} ({item.specialist}, priority {item.priority})"
            for place, item in enumerate(final, 1)
        ],
    }
    shown = ((title, lines) for title, lines in sections.items() if lines or title not in _ONLY_IF_ANY)
    return "\n\n".join(f"## {title}\n\n" + ("\n".join(lines) or "None.") for title, lines in shown)


def left_out(reports: Sequence[SpecialistReport], settlement: Settlement) -> Iterator[str]:
    """A warning that names what the response has no room for, if there is any such thing."""
    listed = [*settlement.final, *settlement.overruled, *(x for each in reports for x in ranked_of(each)[:TOP_OF_EACH])]
    listed += (item for each in settlement.resolutions for item in (each.preferred, each.yielded) if item)
    shown = {plain(item.title) for item in listed}
    lost = [
        f'"{item.title}" ({item.specialist})'
        for each in reports
        for item in ranked_of(each)
        if plain(item.title) not in shown
    ]
    if long := [report.specialist_name for report in reports if len(report.analysis) > INSIGHT_CHARACTERS]:
        lost.append(f"the end of the analysis of {', '.join(long)}")
    if lost:
        yield f"the response leaves out {'; '.join(lost)}; `beamtree show --markdown` has the reports whole"


def _given(item: Ranked) -> str:
    return f"{_text(item.title)} ({item.specialist})"


def _insight(report: SpecialistReport, settlement: Settlement) -> str:
    advice = "\n".join(
        f"- {_text(item.title)} (priority {item.priority}{', overruled' if item in settlement.overruled else ''})"
        for item in ranked_of(report)[:TOP_OF_EACH]
    )
    heading = f"### {report.specialist_name} (confidence {report.confidence_level:g})"
    return f"{heading}\n\n{_text(clip(report.analysis, INSIGHT_CHARACTERS))}\n\n{advice}".rstrip()


def _text(words: str) -> str:
    """A model's words on one line, unable to open a heading, a link, an image or HTML."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(words.split()))
