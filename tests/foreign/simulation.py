"""A foreign program, a model and a journal with no I/O between them, so that a test can kill the program anywhere.

A program is a generator. It yields a request, None where a kill may come, or a list of generators to run side by side.
"""

import json
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count

from runtime.agents import Exchanges, Warned, parse_entry
from runtime.foreign._splicing import Difference, Splicer, UseRecord, blobs_of
from runtime.model import Message, Reply, Usage
from tests.support.faultline._apis import ROUTES
from tests.support.faultline._conversation import validate

CHAT, RESPONSES, MESSAGES = PROTOCOLS = "chat", "responses", "messages"
_APIS = {CHAT: ROUTES["/v1/chat/completions"], RESPONSES: ROUTES["/v1/responses"], MESSAGES: ROUTES["/v1/messages"]}
REPLY = Reply(message=Message(role="assistant"), stop="end", usage=Usage(), model="m")
TOOLS = {"front": ["work", "ask", "transfer_to_back", "final_result"], "back": ["work", "ask", "final_result"]}


@dataclass(frozen=True)
class Habits:
    """Of a program and its model. `window` is how many rounds it keeps, and it `summarises` the rest."""

    protocol: str = CHAT
    by_reference: bool = False
    marks: bool = False
    thinks: bool = False
    window: int = 0
    tells_time: bool = False
    reminds: bool = False
    same_ids: bool = False
    asks_again: bool = False
    summarises: bool = False


class Killed(Exception):
    pass


class Diverged(Exception):
    pass


class Model:
    """Follows the script of each task: a list of steps, each the names of the tools to call, or none for words."""

    def __init__(self, habits, scripts):
        self.habits, self.scripts = habits, scripts
        self.stored, self.results, self._serials = {}, {}, count()

    def reply(self, body):
        """The reply, and which step of which task it is."""
        protocol, habits = self.habits.protocol, self.habits
        items = [*self.stored.get(body.get("previous_response_id"), ()), *items_of(body)]
        if not habits.same_ids:
            validate(list(_APIS[protocol].steps({**body, "input": items, "messages": items})))
        assert json.dumps(body).count("cache_control") <= 2
        task = next(text_of(each) for each in items if each.get("role") == "user")
        calls, results, steps = self._read(items)
        assert len(calls) == len(results)
        assert steps == (sorted(steps) if habits.window else list(range(len(steps))))
        step, serial, script = steps[-1] + 1 if steps else 0, next(self._serials), self.scripts[task]
        told = list(zip(calls, results, strict=True)) if habits.same_ids else [
            (call, next(x for x in results if x[0] == call[0])) for call in calls
        ]  # fmt: skip
        self.results |= {call[2]["nonce"]: result[1] for call, result in told}
        last = [x for x in told if x[0][2]["step"] == step - 1 and x[0][2]["reply"] == calls[-1][2]["reply"]]
        lost = [call[2]["of"] for call, result in last if call[1] == "ask" and "outcome unknown" in result[1]]
        if habits.asks_again and lost:
            step, names = step - 1, lost
        else:
            names = script[step]
        made = [
            (f"call_{n}" if habits.same_ids else f"call_{serial}_{n}", name.partition(" ")[0],
             {"of": name, "task": name.partition(" ")[2], "step": step, "reply": serial, "nonce": f"{serial}.{n}"})
            for n, name in enumerate(names)
        ]  # fmt: skip
        whole = _whole(protocol, serial, "" if made else f"step {step} of {task} by {serial}.", made, habits.thinks)
        self.stored[whole["id"]] = items + whole.get("output", [])
        return whole, None if names is lost else (task, step)

    def _read(self, items):
        calls, results, steps, thought = [], [], [], False
        for item in items:
            blocks = item["content"] if isinstance(item.get("content"), list) else []
            thought |= "signed" in json.dumps(item)
            if made := calls_in([item]):
                assert thought or not self.habits.thinks, "a reply came back without its reasoning"
                calls += made
                steps += [made[0][2]["step"]]
            elif item.get("role") == "assistant":
                steps += [int(text_of(item).split()[1])]
            found = [(x["tool_use_id"], x["content"]) for x in blocks if x["type"] == "tool_result"]
            found += [(item["call_id"], item["output"])] if "output" in item else []
            found += [(item["tool_call_id"], item["content"])] if "tool_call_id" in item else []
            results += found
            thought &= not found
        return calls, results, list(dict.fromkeys(steps))


def items_of(body):
    items = body.get("messages", body.get("input"))
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def text_of(item):
    content = item.get("content") or ""
    return content if isinstance(content, str) else "".join(each.get("text", "") for each in content)


def calls_in(items):
    calls = []
    for item in items:
        calls += [(x["id"], x["function"]["name"], x["function"]["arguments"]) for x in item.get("tool_calls") or ()]
        calls += [(item["call_id"], item["name"], item["arguments"])] if "arguments" in item else []
        blocks = item["content"] if isinstance(item.get("content"), list) else []
        calls += [(x["id"], x["name"], json.dumps(x["input"])) for x in blocks if x["type"] == "tool_use"]
    return [(id, name, json.loads(arguments)) for id, name, arguments in calls]


def _whole(protocol, serial, text, calls, thinks):
    if protocol == CHAT:
        made = [
            {"id": id, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}} for id, n, a in calls
        ]
        message = {"role": "assistant", "content": text or None, "tool_calls": made or None, "refusal": None}
        return {
            "id": f"r{serial}",
            "choices": [{"message": message | {"reasoning_content": "signed"} if thinks else message}],
        }
    if protocol == RESPONSES:
        output = [{"type": "reasoning", "summary": [], "encrypted_content": "signed"}] * thinks
        output += [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}] * (
            not calls
        )
        output += [
            {"type": "function_call", "call_id": id, "name": n, "arguments": json.dumps(a)} for id, n, a in calls
        ]
        return {"id": f"r{serial}", "output": output}
    content = [{"type": "thinking", "thinking": "hm", "signature": "signed"}] * thinks
    content += [{"type": "text", "text": text, "citations": None}] * (not calls)
    return {
        "id": f"r{serial}",
        "content": content + [{"type": "tool_use", "id": id, "name": n, "input": a} for id, n, a in calls],
    }


class World:
    """What outlives a kill. `effects` counts each tool call that began, and `paid` each reply that was committed."""

    def __init__(self, habits, scripts, random, **options):
        self.habits, self.random, self.options = habits, random, {"replay": False, **options}
        self.model = Model(habits, scripts)
        self.exchanges, self.blobs, self.warnings, self.size = Exchanges(), {}, [], 0
        self.effects, self.paid, self.nonces, self.delivered = Counter(), Counter(), Counter(), {}
        self.sent, self.now, self.moves = [], 1_800_000_000.0, 0

    def run(self, program, kill_after=None):
        """One run of the program. Raises Killed after so many moves, or Diverged."""
        self.now += 4000
        stored = {digest: self.blobs[digest] for digest in blobs_of(self.exchanges)}
        self.splicer, self.moves = Splicer(self.exchanges, stored, **self.options), 0
        self._held = {}
        steps = self._drive(program)
        try:
            while self.moves != kill_after:
                if next(steps) == "held":
                    self._idle += 1
                    if self._idle > 300:
                        raise Diverged(min(self._held.values()))
                else:
                    self._idle = 0
                    self.moves += 1
                    self.now += 1
        except StopIteration as end:
            return end.value
        raise Killed

    _idle = 0

    def _drive(self, program):
        given = None
        while True:
            try:
                wanted = program.send(given)
            except StopIteration as end:
                return end.value
            if isinstance(wanted, list):
                given = yield from self._side_by_side([self._drive(each) for each in wanted])
            else:
                given = yield from self._request(wanted) if wanted else iter([None])

    def _side_by_side(self, branches):
        values, left = [None] * len(branches), list(range(len(branches)))
        while left:
            n = self.random.choice(left)
            try:
                yield next(branches[n])
            except StopIteration as end:
                values[n] = end.value
                left.remove(n)
        return values

    def _request(self, body):
        untouched = deepcopy(body)
        while isinstance(plan := self.splicer.plan(self.habits.protocol, body, self.now), Difference):
            self._held[id(body)] = plan
            yield "held"
        self._held.pop(id(body), None)
        assert body == untouched
        if isinstance(plan, UseRecord):
            self.commit(plan.entries)
            yield
            return deepcopy(plan.reply)
        self.commit(plan.entries, plan.blobs)
        self.sent.append(plan.body)
        whole, step = self.model.reply(plan.body)
        yield
        answered, called, blobs = self.splicer.answered(plan, whole, REPLY)
        self.commit([answered, *called], blobs)
        self.paid.update(filter(None, [step]))
        yield
        return deepcopy(whole)

    def commit(self, entries, blobs=None):
        for entry in entries:
            self.size += len(data := entry.model_dump_json())
            if isinstance(entry, Warned):
                self.warnings.append(entry.text)
            else:
                self.exchanges.apply(parse_entry(data), self.now)
        self.blobs |= blobs or {}
        self.size += sum(map(len, (blobs or {}).values()))

    # The program

    def agents(self, tasks):
        return (yield [self.agent(task) for task in tasks])

    def in_turn(self, tasks):
        answers = []
        for task in tasks:
            answers.append((yield from self.agent(task)))
        return answers

    def agent(self, task, prompt=""):
        """The usual loop. Words that are not the script's last step get a further message."""
        habits, role, rounds, previous = self.habits, "front", [], None
        opening = {"role": "user", "content": task}
        while True:
            dropped = len(rounds[: -habits.window]) if habits.window and habits.summarises else 0
            summary = [{"role": "user", "content": "Some rounds went well."}] * bool(dropped)
            kept = [opening, *summary, *(item for each in rounds[-habits.window :] for item in each[0] + each[1])]
            body = self._body(role, prompt, rounds[-1][1] if previous else kept)
            whole = yield body | {"previous_response_id": previous} if previous else body
            previous = habits.by_reference and whole["id"]
            said = whole.get("output") or [
                whole["choices"][0]["message"]
                if "choices" in whole
                else {"role": "assistant", "content": whole["content"]}
            ]
            if not (calls := calls_in(said)):
                if int((text := text_of(said[-1])).split()[1]) == len(self.model.scripts[task]) - 1:
                    return text
                rounds.append((said, [{"role": "user", "content": "go on"}]))
                continue
            if calls[0][1] == "final_result":
                return f"step {calls[0][2]['step']} of {task} by {calls[0][2]['nonce']}."
            results = yield [self._tool(task, role, name, arguments) for _, name, arguments in calls]
            role = "back" if any(name == "transfer_to_back" for _, name, _ in calls) else role
            rounds.append((said, self._results([id for id, _, _ in calls], results)))
            self.delivered |= {call[2]["nonce"]: result for call, result in zip(calls, results, strict=True)}

    def _tool(self, task, role, name, arguments):
        if name == "transfer_to_back":
            return "transferred"
        self.nonces[arguments["nonce"]] += 1
        if name == "ask":
            return (yield from self.agent(arguments["task"]))
        self.effects[task, role, arguments["step"]] += 1
        yield
        return f"did {arguments['nonce']} at {self.now}"

    def _results(self, ids, results):
        pairs, reminder = (
            list(zip(ids, results, strict=True)),
            [{"type": "text", "text": "Be brief."}] * self.habits.reminds,
        )
        if self.habits.protocol == MESSAGES:
            blocks = [{"type": "tool_result", "tool_use_id": id, "content": result} for id, result in pairs]
            return [{"role": "user", "content": blocks + reminder}]
        if self.habits.protocol == CHAT:
            items = [{"role": "tool", "tool_call_id": id, "content": result} for id, result in pairs]
        else:
            items = [{"type": "function_call_output", "call_id": id, "output": result} for id, result in pairs]
        return items + [{"role": "user", "content": [each]} for each in reminder]

    def _body(self, role, prompt, items):
        habits, items = self.habits, deepcopy(items)
        prompt = f"You are the {role} desk. {prompt}"
        prompt += f"{datetime.fromtimestamp(self.now, UTC):%A %Y-%m-%d %H:%M:%S}." * habits.tells_time
        tools = [{"name": name, "description": "Handoff to back" * name.startswith("transfer")} for name in TOOLS[role]]
        if habits.marks:
            if isinstance(text := items[-1]["content"], str):
                items[-1]["content"] = [{"type": "text", "text": text}]
            items[-1]["content"][-1]["cache_control"] = tools[-1]["cache_control"] = {"type": "ephemeral"}
        if habits.protocol == CHAT:
            tools = [{"type": "function", "function": each} for each in tools]
            return {"messages": [{"role": "system", "content": prompt}, *items], "tools": tools}
        if habits.protocol == RESPONSES:
            return {"instructions": prompt, "input": items, "tools": tools}
        return {"system": prompt, "messages": items, "tools": tools, "max_tokens": 99}
