"""The one response that a panel of specialists gives."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from runtime.coordination._aggregate import Aggregate, ranked_of
from runtime.coordination._outcome import clip
from runtime.coordination._reports import SpecialistReport
from runtime.coordination._resolution import Consultation, Resolution, final_recommendations

INSIGHT_CHARACTERS = 500
TOP_OF_EACH = 3

_MARKUP = re.compile(r"[\\`*\[\]<]|^[#>~+=|_-]")


def unified_response(
    reports: Sequence[SpecialistReport],
    summary: Aggregate,
    resolutions: Sequence[Resolution],
    consultations: Sequence[Consultation],
) -> str:
    by_name = {report.specialist_name: report for report in reports}
    final = final_recommendations(reports, summary, resolutions)
    overview = (
        f"Specialists: {', '.join(standing.name for standing in summary.specialists)}. "
        f"Conflicts: {len(summary.conflicts)}. Synergies: {len(summary.synergies)}."
    )
    sections = {
        "Summary": [f"{overview} Top recommendation: {_text(final[0].title)}" if final else overview],
        "Specialist insights": ["\n\n".join(_insight(by_name[each.name], resolutions) for each in summary.specialists)],
        "Conflicts and resolutions": [
            f"- **{' vs '.join(each.conflict.between)}** ({each.conflict.severity}): "
            f"{_text(each.conflict.description)}\n"
            f"  - Resolution ({each.method}): {_text(each.decision)}\n"
            f"  - Rationale: {_text(each.rationale)}"
            for each in resolutions
        ],
        "Synergies": [
            f"- **{' + '.join(each.between)}** (strength {each.strength:g}): {_text(each.description)}"
            for each in summary.synergies
        ],
        "Consultations": [
            f"- **{each.trigger_specialist}** with {', '.join(each.recommended_consultants) or 'no one'}: "
            f"{_text(each.reason)}"
            for each in consultations
        ],
        "Top recommendations": [
            f"{place}. {_text(item.title)} ({item.specialist}, priority {item.priority})"
            for place, item in enumerate(final, 1)
        ],
    }
    return "\n\n".join(f"## {title}\n\n" + ("\n".join(lines) or "None.") for title, lines in sections.items())


def _insight(report: SpecialistReport, resolutions: Iterable[Resolution]) -> str:
    overruled = {resolution.yielded for resolution in resolutions if resolution.method == "priority"}
    advice = "\n".join(
        f"- {_text(item.title)} (priority {item.priority}{', overruled' if item in overruled else ''})"
        for item in ranked_of(report)[:TOP_OF_EACH]
    )
    heading = f"### {report.specialist_name} (confidence {report.confidence_level:g})"
    return f"{heading}\n\n{_text(clip(report.analysis, INSIGHT_CHARACTERS))}\n\n{advice}".rstrip()


def _text(words: str) -> str:
    """A model's words on one line, unable to open a heading, a link, an image or HTML."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(words.split()))
