"""The seeded model. A job's script says which tools it calls, and its answer ends in a mark that no part of it has.

It also checks what it is sent: that each conversation is valid, and that what it is told of a tool is true.
"""

import asyncio
import json
import re
from collections import Counter, defaultdict

from runtime.model import Message, Reply, Usage
from runtime.testing import ScriptedModel, fault, hang, tool_call

WHOLE = "[whole]"
LONG = "long"  # a job with such a name has a window of `_WINDOW` messages
_WINDOW = 6
_JOB = re.compile(r"\bjob ([\w.]*\w)")
_FAULTS = ["server_error", "broken_stream", "unreachable", "rate_limited", "bad_reply", "hang", "cut"]


class Model(ScriptedModel):
    """
    Attributes:
        scripts: The kinds of a job's tool rounds, by its name. A subagent's name begins with its parent's.
        billed: By job, the requests that met no fault.
        answers: By job, each whole answer that was sent.
        heard: By answer, the user messages of its request.
    """

    def __init__(self, world):
        super().__init__(self._reply)
        self.world = world
        self.share_of_faults = 0.0
        self.suppressors = set()
        self.scripts, self.billed, self.answers, self.heard = {}, Counter(), defaultdict(list), {}

    async def _reply(self, request):
        world, messages = self.world, request.messages
        self.requests.clear()
        if request.system.startswith("Summarise"):
            return self._summary(messages)
        starts = (n for n, each in enumerate(messages) if each.role == "user" and _JOB.search(each.text))
        start = max(starts, default=0)
        names = _JOB.findall(messages[start].text) or ["steer"]
        job = max(reversed(names), key=len)  # a member is also shown its team's task, and a turn may follow another
        self._check(messages)
        if job.startswith(LONG) and len(messages) > _WINDOW:
            return fault("context_overflow")
        if world.random.random() < self.share_of_faults:
            return self._fault(job)
        self.billed[job] += 1
        world.note(f"asks the model about {job}")
        world.running_process.reach("model call")
        await asyncio.sleep(world.random.choice([0.001, 0.02, 0.3, 1]))
        script = self.scripts.get(job, ())
        rounds = sum(bool(each.tool_calls) for each in messages[start:])
        if job.startswith(LONG):
            rounds = 1 + max(map(int, re.findall(rf"{job}\.(\d)", repr(messages))), default=-1)
        if "Write a plan" in request.system + messages[start].text:
            return self._plan(job)
        if request.tools and (rounds < len(script) or "forever" in script):
            return self._round(script[min(rounds, len(script) - 1)], f"{job}.{rounds}")
        return self._answer(job, messages, job in self.suppressors)

    def _round(self, kind, token):
        match kind:
            case "both":
                return [tool_call("pay", token=f"{token}-a"), tool_call("pay", token=f"{token}-b")]
            case "delegate":
                tasks = [{"description": f"job {token}.{n}", "subagent_type": "clerk"} for n in "ab"]
                return tool_call("parallel_tasks", tasks=tasks)
            case "append":
                return tool_call("append_file", path="log", content=f"{token}\n")
            case "forever":
                return tool_call("look", token=token)
            case "refuse":
                return _cut("I will not", "refused")
        return tool_call(kind, token=token)

    def _summary(self, messages):
        """The tokens, from which the next round follows."""
        self.world.count("summaries")
        self.world.running_process.reach("model call")
        return " ".join(["Done:", *re.findall(rf"{LONG}\w+\.\d", messages[-1].text)])

    def _plan(self, job):
        """A clerk can delegate, so its step is planned in turn."""
        steps = [(1, "worker" if "." in job else "clerk", []), (2, "worker", []), (3, "worker", [1, 2])]
        return {"steps": [{"id": n, "role": x, "task": f"job {job}.step{n}", "needs": needs} for n, x, needs in steps]}

    def _answer(self, job, messages, suppresses):
        answer = f"{self.world.new_name('answer')} {WHOLE}"
        self.answers[job].append(answer)
        self.heard[answer] = [part for each in messages if each.role == "user" for part in each.text.split("\n\n")]
        return f"[[SUPPRESS:@clerk:not now]] {answer}" if suppresses else answer

    def _fault(self, job):
        kind = self.world.random.choice(_FAULTS)
        self.world.fault("provider", f"the model meets {job} with {kind}")
        if kind == "cut":
            self.world.count("cut replies")
            return _cut("part of an", "length")
        if kind == "hang":
            return hang(after="part of an")
        return fault(kind, after="part of an" * (kind == "broken_stream"), retry_after=self.world.random.choice([0, 1]))

    def _check(self, messages):
        world, unanswered = self.world, {}
        for message in messages:
            if message.role != "tool":
                world.require(not unanswered, "conversation", f"the model was sent no result for {unanswered}")
                unanswered = {call.id: call for call in message.tool_calls}
            elif (call := unanswered.pop(message.call_id, None)) is None:
                world.fail("conversation", f"the model was sent a result for no call: {message.text}")
            elif call.name in ("pay", "refund"):
                token = json.loads(call.arguments)["token"]
                if token.partition(".")[0] in world.forked:
                    continue  # a fork's denied call has the token of the original's
                if "outcome unknown" in message.text:
                    world.count("told of an unknown outcome")
                else:
                    is_true = world.effects[token] == (message.text == f"did {token}")
                    world.require(is_true, "truth", f"the model was wrongly told {message.text!r} of {token}")
        world.require(not unanswered, "conversation", f"the model was sent no result for {unanswered}")


def _cut(text, stop):
    return Reply(message=Message(role="assistant", text=text), stop=stop, usage=Usage(output_tokens=3), model="cut")
