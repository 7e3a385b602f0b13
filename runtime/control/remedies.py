"""The commands that move on a run which waits for a person. Only the standard library is imported."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any


def remedies(run: str, waiting: Mapping[str, Any]) -> list[tuple[str, str]]:
    """For one entry of a run's `waiting_for`: each thing that a person can do, and its command."""
    if waiting["kind"] == "question":
        return [("To answer", f"beamtree send {_option('run', run)} {_option('question', waiting['id'])} ANSWER")]
    step = _option("step", waiting["id"])
    if waiting["kind"] == "outcome_unknown":
        choices = [("If it took effect", "--result JSON"), ("If it did not", "--retry")]
    elif waiting["id"].startswith("conversation.changed."):  # a foreign program's, as are the next two
        choices = [("To go on without running it", "--reuse"), ("To run it again", "--retry")]
    elif waiting["id"].startswith("conversation.rewritten"):
        choices = [("If it is the same conversation", "--reuse"), ("If it is another", "--retry")]
    elif waiting["id"].startswith("conversation."):
        choices = [("If it is the same conversation", "--reuse"), ("To begin anew, which may repeat tools", "--retry")]
    else:
        choices = [("To give the new call the recorded result", "--reuse")] * bool(waiting.get("instead"))
        choices += [("To give it another result", "--result JSON")] * (waiting.get("result_schema") is not None)
        choices.append(("To forget the recorded call and go on", "--retry"))
    return [
        *((when, command_on_run("resolve", run, step, choice)) for when, choice in choices),
        ("To give up", command_on_run("cancel", run)),
    ]


def approval_command(run: str, call: str) -> str:
    return command_on_run("approve", run, _option("call", call))


def command_on_run(command: str, run: str, *options: str) -> str:
    words = (*options, "--", shlex.quote(run)) if run.startswith("-") else (shlex.quote(run), *options)
    return " ".join(("beamtree", command, *words))


def _option(name: str, value: str) -> str:
    return f"--{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
