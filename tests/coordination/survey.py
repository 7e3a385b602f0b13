"""Many agents find one fact each, on a model whose window holds 20 of their answers.

python -m tests.coordination.survey STATE_DIR HOW COUNT KILL_AT   # it dies by SIGKILL in that summary call, unless 0
"""

import asyncio
import json
import os
import re
import signal
import sys
from collections import Counter

from runtime import Limits, Member, ProviderSettings, Role, Runtime, Team
from runtime.testing import ScriptedModel, fault, tool_call

ANSWER_CHARS = 1_000
WINDOW_CHARS = 20 * ANSWER_CHARS


def facts_in(text):
    return sorted({int(number) for number in re.findall(r"\bF(\d+)\b", text or "")})


class Survey:
    """Its model repeats the facts that it is shown, within any limit on words. As a judge it picks the highest."""

    def __init__(self, count, *, window_known=False, answer_chars=ANSWER_CHARS):
        self.count, self.answer_chars = count, answer_chars
        self.calls, self.summarised = Counter(), []
        self.at_once = self.most_at_once = 0
        self.on_summary = lambda: None
        self.overflow = "context_overflow"
        self.model = ScriptedModel(self.respond)
        models = {"m": {"context_window": WINDOW_CHARS // 3} if window_known else {}}
        self.options = {
            "model": "p/m",
            "providers": {"p": ProviderSettings(wire=self.model, models=models)},
            "roles": {"scout": Role(prompt="Scout."), "lead": Role(can_delegate=True, delegates=["scout"])},
            "limits": Limits(agents_per_run=2 * count),
        }

    def how(self, name):
        scouts = [Member(role="scout", subtask=f"place {n}") for n in range(self.count)]
        return {
            "merge": {"team": Team(roles=scouts, synthesizer="synthesizer")},
            "judge": {"team": Team(roles=scouts, policy="best_of")},
            "rounds": {"team": Team(roles=scouts, rounds=2)},
            "plan": {"plan": True},
            "delegation": {"role": "lead"},
        }[name]

    async def respond(self, request):
        text = "\n".join([request.system, *(each.text for each in request.messages)])
        found, schema = " ".join(f"F{n}" for n in facts_in(text)), (request.output_schema or {}).get("properties", {})
        if len(text) > WINDOW_CHARS:
            self.calls["overflow"] += 1
            return fault(self.overflow)
        if request.system.startswith("Summarise"):
            await self._summarising(text)
            most = int(re.search(r"at most (\d+) words", request.system)[1])
            return " ".join(found.split()[:most]) or "Nothing."
        if request.system.startswith("Scout."):
            self.calls["scout"] += 1
            return found or f"F{request.messages[-1].text.split()[1]} ".ljust(self.answer_chars, "x")
        self.calls["other"] += 1
        if "best" in schema:
            shown = [int(number) for number in re.findall(r"\bF(\d+)", text)]
            return {"best": shown.index(max(shown)) + 1}
        if "steps" in schema:
            return {"steps": [{"id": n, "role": "scout", "task": f"place {n}"} for n in range(self.count)]}
        tasks = [{"description": f"place {n}", "subagent_type": "scout"} for n in range(self.count)]
        return found or tool_call("parallel_tasks", tasks=tasks)

    async def _summarising(self, text):
        self.calls["summary"] += 1
        self.on_summary()
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        await asyncio.sleep(0.01)
        self.at_once -= 1
        self.summarised.append(text)


async def main(state, how, count, kill_at):
    survey = Survey(int(count))

    def die():
        if survey.calls["summary"] == int(kill_at):
            print(json.dumps({"calls": survey.calls}), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    survey.on_summary = die
    async with Runtime(state_dir=state, **survey.options) as rt:
        result = await rt.run("Survey.", id="survey", **survey.how(how))
    print(json.dumps({"calls": survey.calls, "facts": facts_in(result.output), "warnings": result.warnings}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
