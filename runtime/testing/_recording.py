"""An exported run, as a regression test."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

from runtime.errors import UsageError
from runtime.model import Reply, Request
from runtime.testing._scripted import ScriptedModel
from runtime.tools import ToolResult

if TYPE_CHECKING:
    from runtime._result import Result
    from runtime._runtime import Runtime
    from runtime.coordination import Team
    from runtime.steps import Steps


class Recording:
    """What `beamtree export` wrote. Its model replies and tool results stand in for the real ones.

        result = await Recording.load("refund.json").replay(Runtime("beamtree.toml"))

    `document` is the parsed JSON, such as the `Export` operation's answer. Raises UsageError, "bad_recording".
    """

    def __init__(self, document: Mapping[str, object], source: str = "the document") -> None:
        from runtime.testing._recorded_run import RecordedRun

        self._original = RecordedRun(document, source)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """In UTF-8 or UTF-16, with or without a byte order mark, as editors and shells save it."""
        try:
            return cls(json.loads(Path(path).read_bytes()), str(path))
        except OSError as error:
            why = f"cannot read {path}: {error.strerror}; check the path"
        except (ValueError, RecursionError) as error:
            why = f"{path} is not JSON ({error}); make it again with `beamtree export ID --output FILE`"
        raise UsageError("bad_recording", why)

    @property
    def steps(self) -> Steps:
        return self._original.steps

    @property
    def result(self) -> Result | None:
        """None if the run had not finished."""
        return self._original.result

    @property
    def tool_results(self) -> dict[str, ToolResult]:
        """By call id, whole."""
        steps = (each for each in self.steps if each.kind == "tool" and each.result is not None)
        return {step.call_id or "": self._original.result_of(step) for step in steps}

    def model(self, *, ignore: Collection[str] = ()) -> ScriptedModel:
        """A model that gives each recorded request its reply, once, for a runtime whose tools really run.

        Any other request fails its agent with "not_recorded", and says how it differs from the nearest.
        """
        from runtime.testing._differences import Comparison

        original, comparison = self._original, Comparison(ignore)
        unused = sorted((step for calls in original.calls.values() for step in calls), key=lambda step: step.seq)

        def respond(request: Request) -> Reply | Exception:
            answer = original.answer_by_content(request, unused, comparison)
            return answer.model_copy(update={"usage": _unpriced(answer)}) if isinstance(answer, Reply) else answer

        return ScriptedModel(respond)

    async def replay(self, runtime: Runtime, *, team: Team | None = None, ignore: Collection[str] = ()) -> Result:
        """Do the run again with the roles of a runtime that is not yet entered, on virtual time, with no effect.

        Models, tools, steps, prompt functions and people answer as they did, when they did. Raises AssertionError at
        the first thing that the code does differently. `ignore` names fields of a `Request` that may differ.
        `team` takes the place of one that was given to `submit` in full.
        """
        from runtime.testing._differences import Comparison
        from runtime.testing._replay import replay

        __tracebackhide__ = True
        outcome = await replay(self._original, runtime, Comparison(ignore), team)
        if isinstance(outcome, str):
            raise AssertionError(f"The code no longer does what {self._original.source} recorded.\n{outcome}")
        return outcome


def _unpriced(reply: Reply) -> object:
    """The provider adds the cost again."""
    return reply.usage.model_copy(update={"cost": 0.0})
