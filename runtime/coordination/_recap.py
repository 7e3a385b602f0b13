"""What members are shown of the round before. Every member is sent it, so it is summarised once if it is long."""

from __future__ import annotations

from runtime.agents import is_code
from runtime.coordination._context import CoordinatorContext
from runtime.coordination._gather import AskRole
from runtime.coordination._outcome import TeamOutcome, clip, why_absent, with_notes_shown
from runtime.coordination._team import Team
from runtime.model import Message, Request
from runtime.providers import estimate_tokens

_SUMMARISER = "synthesizer"
_SURELY_FITS = 20_000  # characters, for a window that is not known
_MOST_IN_ALL = 20_000_000  # characters of all members' copies, which would grow with the square of the team
_USABLE_SHARE = 0.8


async def recap_of(
    context: CoordinatorContext, team: Team, ask: AskRole, id: str, outcome: TeamOutcome
) -> tuple[str, list[str]]:
    """The recap, and a warning if it had to be cut."""
    text, roles = with_notes_shown(outcome).output or "", context.run.roles
    readers = {
        (member.role, member.model or roles[member.role].model or context.run.settings.model): None
        for member in team.roles
        if not is_code(roles[member.role])
    }
    chars_per_token = len(text) / estimate_tokens(Request(messages=(Message(role="user", text=text),)))
    rooms = (context.run.room_for_input(models[0], roles[role]) for role, models in readers)
    fits = min(
        (int(room * _USABLE_SHARE * chars_per_token) if room else _SURELY_FITS for room in rooms), default=len(text)
    )
    if len(text) <= (most := min(fits, max(_SURELY_FITS, _MOST_IN_ALL // len(team.roles)))):
        return text, []
    prompt = (
        "Do not do the task. Summarise what the team has come to, for its next round. Keep every distinct fact and "
        f"result with who gave it, and every objection. Use at most {min(most, _SURELY_FITS) // 8} words."
    )
    role, model = next(iter(readers), ("", ()))
    role = role if is_code(roles[_SUMMARISER]) else _SUMMARISER
    summary = await ask(role, id, prompt=prompt, context=text, model=model, only_tools=()) if readers else None
    if summary and summary.output:
        return summary.output, []
    shown = clip(text, most)
    cut = [each.name for each in outcome.members if each.output and f"## {each.name}\n\n{each.output}" not in shown]
    why = f"the {role} gave no summary ({why_absent(summary)})" if summary else "no member has a model"
    lost = f"the answers of {', '.join(cut)}" if cut and text.startswith("## ") else "its end"
    return shown, [
        f"a round was shown {most:,} of the {len(text):,} characters of the one before, without {lost}: {why}"
    ]
